"""FlashAttention's functions on whole sequences, dense and packed."""

import inspect

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, assert_requests, offsets

import attnc
import attnc.torch as at

QUERIES, KEYS = [70, 0, 1, 9, 140], [70, 5, 200, 0, 131]


def variants(device, batch, heads):
    slopes = torch.rand(batch, heads, device=device) / 4
    return {
        "plain": {},
        "causal": {"causal": True, "alibi_slopes": slopes[0]},
        "window": {"window_size": (20, 7), "softcap": 3.0, "alibi_slopes": slopes},
        "sinks": {"causal": True, "sinks": randn(device, heads), "softmax_scale": -0.2},
    }


@pytest.mark.parametrize("variant", ["causal", "window", "sinks"])
@pytest.mark.parametrize("queries, keys", [(130, 90), (3, 300)])
def test_dense(device, queries, keys, variant):
    q, k, v = (randn(device, 2, *x) for x in ((queries, 4, 64), (keys, 2, 64), (keys, 2, 32)))
    options = variants(device, 2, 4)[variant]
    out, lse, dropped = at.flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert out.is_contiguous() and lse.is_contiguous() and dropped.numel() == 0
    assert_requests(out, lse, q, k, v, **options)


@pytest.mark.parametrize("variant", ["plain", "causal", "window", "sinks"])
def test_packed(device, variant):
    q = randn(device, sum(QUERIES), 4, 64)
    k, v = randn(device, 2, sum(KEYS), 2, 64)
    options = variants(device, len(KEYS), 4)[variant]
    lengths = offsets(device, QUERIES), offsets(device, KEYS), max(QUERIES), max(KEYS)
    out, lse, _ = at.flash_attn_varlen_func(q, k, v, *lengths, return_attn_probs=True, **options)
    operands = q.split(QUERIES), k.split(KEYS), v.split(KEYS)
    assert_requests(out.split(QUERIES), lse.split(QUERIES, 1), *operands, **options)


def test_a_packed_request_reads_none_of_its_neighbours(device):
    q, k, v = randn(device, 3, 90, 2, 64)
    q[:20] = k[:20] = v[:20] = q[50:] = k[50:] = v[50:] = torch.nan
    starts = offsets(device, [20, 30, 40])
    out, lse, _ = at.flash_attn_varlen_func(q, k, v, starts, starts, 40, 40, return_attn_probs=True)
    assert_requests([out[20:50]], [lse[:, 20:50]], *([x[20:50]] for x in (q, k, v)))


@pytest.mark.parametrize("queries", [QUERIES, [1, 0, 4, 1, 3]])
def test_prefill_and_decoding_share_a_batch_over_pages(device, queries):
    cache, q = Cache(device, KEYS), randn(device, sum(queries), 6, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    lengths = offsets(device, queries), offsets(device, KEYS), max(queries), max(KEYS)
    out, lse, _ = at.flash_attn_varlen_func(
        q, *pools, *lengths, causal=True, return_attn_probs=True, block_table=cache.table
    )
    operands = q.split(queries), cache.used(cache.k), cache.used(cache.v)
    assert_requests(out.split(queries), lse.split(queries, 1), *operands, causal=True)


def test_stacked_tensors_give_the_same_bits(device):
    qkv = randn(device, 2, 70, 3, 2, 64, dtype=torch.float16)
    options = 0.0, 0.3, False, (9, 2), 5.0, torch.rand(2, device=device), True
    want = at.flash_attn_func(*qkv.unbind(2), *options)
    assert torch.equal(at.flash_attn_qkvpacked_func(qkv, *options), want)
    assert torch.equal(at.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options), want)

    qkv, starts = qkv.flatten(0, 1), offsets(device, [100, 40])
    lengths = starts, starts, 100, 100
    want = at.flash_attn_varlen_func(*qkv.unbind(1), *lengths, *options)
    assert torch.equal(at.flash_attn_varlen_qkvpacked_func(qkv, starts, 100, *options), want)
    got = at.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], *lengths, *options)
    assert torch.equal(got, want)


def test_nothing_to_attend(device):
    q, none = randn(device, 2, 3, 2, 64), randn(device, 2, 0, 2, 64)
    assert not at.flash_attn_func(q, none, none).any()
    assert not at.flash_attn_with_kvcache(q, none, none).any()
    assert at.flash_attn_with_kvcache(q[:0], q[:0], q[:0]).shape == (0, 3, 2, 64)
    lengths = offsets(device, [3]), offsets(device, [0]), 3, 0
    assert not at.flash_attn_varlen_func(q[0], none[0], none[0], *lengths).any()
    lengths = offsets(device, []), offsets(device, []), 0, 0
    assert at.flash_attn_varlen_func(*[none[0]] * 3, *lengths).shape == (0, 2, 64)


def test_positional_parameters_are_flash_attention_2s():
    tail = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
    tail += " return_attn_probs"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    for function, names in {
        at.flash_attn_func: f"q k v {tail}",
        at.flash_attn_qkvpacked_func: f"qkv {tail}",
        at.flash_attn_kvpacked_func: f"q kv {tail}",
        at.flash_attn_varlen_func: f"q k v {lengths} {tail} block_table",
        at.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {tail}",
        at.flash_attn_varlen_kvpacked_func: f"q kv {lengths} {tail}",
        at.flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
        "cache_batch_idx cache_leftpad block_table softmax_scale causal window_size softcap "
        "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    }.items():
        assert inspect.getfullargspec(function).args == names.split()


def test_a_fused_function_is_refused_by_name():
    q = torch.zeros(1, 20, 2, 32, dtype=torch.bfloat16)
    with pytest.raises(attnc.UnsupportedError, match="flash_attn_func: can't be traced"):
        at.fuse(lambda x: at.flash_attn_func(x, x, x))(q)
