"""score_mod and mask_mod over caches, and merging attentions."""

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, assert_requests, ints, offsets

import attnc
import attnc.torch as at
from attnc import _handles


def tree_mask(ancestors, lengths):
    def mask_mod(b, h, i, j):
        draft = j - (lengths[b] - ancestors.shape[0])
        return (draft < 0) | ancestors[i, draft.clamp(min=0)]

    return mask_mod


def test_a_tree_over_fp8_pages_with_sinks_is_one_graph(device):
    for lengths, drafts in ([90, 300], 6), ([500, 8, 70], 7):
        cache, q = Cache(device, lengths), randn(device, len(lengths), drafts, 8, 64)
        (k, k_scale), (v, v_scale) = (
            at.quantize_cache(x, "e4m3", "head") for x in (cache.k, cache.v)
        )
        cache.k, cache.v = (
            at.dequantize_cache(x, "e4m3", s) for x, s in ((k, k_scale), (v, v_scale))
        )
        ancestors = (torch.rand(drafts, drafts, device=device) < 0.5).tril()
        cache.check(
            q,
            cache.pooled(k),
            cache.pooled(v),
            k_descale=k_scale,
            v_descale=v_scale,
            sinks=randn(device, 8),
            mask_mod=tree_mask(ancestors, cache.lengths),
        )
    assert _handles.compile_attention.cache_info().misses == 1


def test_mods_see_each_request_s_own_indices(device):
    queries, keys = [40, 1, 90], [60, 130, 90]
    q, (k, v) = randn(device, sum(queries), 4, 64), randn(device, 2, sum(keys), 2, 64)
    bias, strides = torch.randn(3, 4, 17, device=device), ints(device, [2, 3, 5])
    options = {
        "score_mod": lambda s, b, h, i, j: s * 0.5 + bias[b, h, (i - j) % 17],
        "mask_mod": lambda b, h, i, j: (i + j) % strides[b] != 1,
        "causal": True,
    }
    lengths = offsets(device, queries), offsets(device, keys), 90, 130
    out, lse, _, weights = at.flash_attn_varlen_func(
        q, k, v, *lengths, return_attn_probs=True, return_key_weights=True, **options
    )
    operands = q.split(queries), k.split(keys), v.split(keys), weights.split(keys, 1)
    assert_requests(out.split(queries), lse.split(queries, 1), *operands, **options)


def test_captured_tensors_and_numbers_are_read_at_each_call(device):
    cache, q = Cache(device, [70, 20], page=None), randn(device, 2, 2, 4, 64)
    for gain, first in (0.5, 3), (2.5, 11):
        scores, q_ = torch.randn(4, 3, device=device), q * gain

        def score_mod(s, b, h, i, j, scores=scores, gain=gain):
            return gain * torch.tanh(s) + scores[h].sum(-1) * (j % 2)

        cache.check(q_, score_mod=score_mod, mask_mod=lambda b, h, i, j, first=first: j >= first)
    assert _handles.compile_attention.cache_info().misses == 1


def test_a_mod_that_cannot_be_traced_is_refused_at_its_line():
    q, table = randn("cpu", 1, 4, 2, 64), torch.randn(4, 300)
    with pytest.raises(attnc.Error, match=r"test_serving_mods.py:\d+: mask_mod: must return bool"):
        at.flash_attn_func(q, q, q, mask_mod=lambda b, h, i, j: i - j)
    with pytest.raises(attnc.Error, match=r"test_serving_mods.py:\d+: .*too much work"):
        at.flash_attn_func(q, q, q, score_mod=lambda s, b, h, i, j: s + table[i].sum())


@pytest.mark.parametrize("cuts", [[50], [0, 20, 20], []])
def test_merging_gives_the_attention_to_all_keys(device, cuts):
    q, (k, v) = randn(device, 2, 5, 4, 64), randn(device, 2, 2, 90, 2, 64)
    parts = [
        at.flash_attn_func(q, *pair, return_attn_probs=True)[:2]
        for pair in zip(k.tensor_split(cuts, 1), v.tensor_split(cuts, 1), strict=True)
    ]
    assert_requests(*at.merge_attention(*zip(*parts, strict=True)), q, k, v)


def test_merging_ignores_a_part_that_saw_nothing(device):
    outs, lses = torch.randn(2, 3, 2, 40, device=device), torch.randn(2, 2, 3, device=device) + 500
    outs[0, :2], lses[0, :, :2] = torch.nan, -torch.inf
    outs[1, 0], lses[1, :, 0] = torch.nan, -torch.inf
    out, lse = at.merge_attention(outs, lses)
    assert not out[0].any() and torch.equal(out[1], outs[1, 1])
    torch.testing.assert_close(lse, lses.logsumexp(0))
    weights = lses[:, :, 2].softmax(0)[..., None]
    torch.testing.assert_close(out[2], (weights * outs[:, 2]).sum(0), rtol=1e-4, atol=1e-4)
