"""Reading a cache: its layouts, the decoding schedules, MLA and the keys' weights."""

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, assert_requests, ints, offsets

import attnc.torch as at
from attnc import _handles

LENGTHS = [33, 0, 300, 1, 128]


@pytest.mark.parametrize("page", [None, 1, 16, 48, 256])
def test_layouts(device, page):
    Cache(device, LENGTHS, page).check(randn(device, 5, 1, 14, 64))


@pytest.mark.parametrize(
    "queries, heads, size", [(4, 8, 128), (5, 2, 40), (17, 6, 64), (150, 4, 64)]
)
def test_queries_are_aligned_with_the_last_keys(device, queries, heads, size):
    cache = Cache(device, LENGTHS, size=size, dtype=torch.float16)
    cache.check(randn(device, 5, queries, heads, size, dtype=torch.float16), causal=True)


@pytest.mark.parametrize(
    ("length", "room", "queries"),
    [(0, 700, 1), (3, 5000, 2), (40, 0, 1), (2100, 9, 1), (900, 0, 50)],
)
def test_a_lone_request_is_cut_by_its_capacity(device, length, room, queries):
    cache = Cache(device, [length], room=room)
    q = randn(device, 1, queries, 8, 64)
    cache.check(q, causal=True)
    cache.check(q, window_size=(70, 0), schedule="blockM=32,bandRows=16")


@pytest.mark.parametrize("window", [-1, 2500])
@pytest.mark.parametrize(("page", "size"), [(8, 64), (16, 128), (48, 128), (256, 256)])
def test_a_prefill_goes_through_more_pages_than_a_warp_looks_up(cuda, page, size, window):
    cache = Cache(cuda, [4500, 2049, 0, 4096, 700], page, size=size)
    cache.check(randn(cuda, 5, 600, 8, size), causal=True, window_size=(window, 0))


def test_pools_may_have_any_strides(device):
    cache, q = Cache(device, LENGTHS), randn(device, 5, 2, 4, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    want = cache.check(q, *pools)
    head_major = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in pools)
    misaligned = (torch.cat([x[..., :1], x], -1)[..., 1:] for x in pools)
    for views in head_major, torch.stack(pools, 1).unbind(1), misaligned:
        assert torch.equal(cache.run(q, *views)[0], want)


@pytest.mark.parametrize("splits", [0, 1, 3, 16])
def test_variants_at_each_split_count(device, splits):
    options = {"window_size": (400, 1), "softcap": 4.0, "sinks": torch.randn(4, device=device)}
    slopes = torch.rand(3, 4, device=device) / 50
    cache = Cache(device, [1500, 2, 700])
    cache.check(randn(device, 3, 3, 4, 64), alibi_slopes=slopes, num_splits=splits, **options)


@pytest.mark.parametrize("length", [None, 0, 77])
def test_one_length_for_all(device, length):
    q, (k, v) = randn(device, 2, 2, 4, 64), randn(device, 2, 3, 100, 2, 64)
    results = at.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=length, causal=True, return_softmax_lse=True
    )
    assert_requests(*results, q, k[:2, :length], v[:2, :length], causal=True)


@pytest.mark.parametrize("page", [None, 16])
def test_slots_and_left_pads(device, page):
    cache, q = Cache(device, [90, 20, 200, 64], page), randn(device, 3, 2, 4, 64)
    slots, pads = [2, 0, 3], [37, 0, 64]
    cache.k[2, :37] = cache.v[2, :37] = torch.nan
    options = {"causal": True, "alibi_slopes": torch.rand(4, device=device)}
    results = cache.run(
        q,
        cache_seqlens=cache.lengths[slots],
        cache_batch_idx=ints(device, slots),
        cache_leftpad=ints(device, pads),
        **options,
    )
    keys, values = (
        [cache.used(x)[slot][pad:] for slot, pad in zip(slots, pads, strict=True)]
        for x in (cache.k, cache.v)
    )
    assert_requests(*results, q, keys, values, **options)


def test_pages_behind_the_window_may_be_freed(device):
    cache, q = Cache(device, [500, 40]), randn(device, 2, 3, 4, 64)
    k, v = cache.k.clone(), cache.v.clone()
    first = 500 - 3 - 100
    k[0, :first] = v[0, :first] = torch.nan
    pools = cache.pooled(k), cache.pooled(v)
    cache.table[0, : first // 16] = -1
    cache.check(q, *pools, window_size=(100, 0), check=True, return_key_weights=True)


@pytest.mark.parametrize("heads, queries", [(16, 1), (128, 1), (16, 2), (2, 80)])
def test_latent(device, heads, queries):
    cache = Cache(device, [200, 0, 67], page=64, heads=1, size=576)
    cache.v, pool = cache.k[..., :512], cache.pooled(cache.k)
    cache.check(randn(device, 3, queries, heads, 576), pool, pool[..., :512], causal=True)


@pytest.mark.parametrize("page, splits", [(None, 0), (16, 3)])
def test_key_weights(device, page, splits):
    options = {"sinks": torch.randn(4, device=device), "softcap": 5.0, "causal": True}
    options["alibi_slopes"] = torch.rand(4, device=device) / 20
    cache = Cache(device, LENGTHS, page)
    cache.check(randn(device, 5, 3, 4, 64), return_key_weights=True, num_splits=splits, **options)


def test_key_weights_of_a_latent_cache(device):
    cache = Cache(device, [100, 0, 67], page=64, heads=1, size=576)
    cache.v, pool = cache.k[..., :512], cache.pooled(cache.k)
    cache.check(randn(device, 3, 2, 4, 576), pool, pool[..., :512], return_key_weights=True)


def test_key_weights_of_whole_sequences(device):
    q, (k, v) = randn(device, 140, 4, 64), randn(device, 2, 140, 2, 64)
    options = {"causal": True, "return_attn_probs": True, "return_key_weights": True}
    out, lse, _, weights = at.flash_attn_func(q[None], k[None], v[None], **options)
    assert_requests(out, lse, [q], [k], [v], weights, causal=True)

    queries, keys = [30, 0, 110], [50, 20, 70]
    lengths = offsets(device, queries), offsets(device, keys), 110, 70
    out, lse, _, weights = at.flash_attn_varlen_func(q, k, v, *lengths, **options)
    operands = q.split(queries), k.split(keys), v.split(keys), weights.split(keys, 1)
    assert_requests(out.split(queries), lse.split(queries, 1), *operands, causal=True)


def test_bits_are_the_same_alone_and_in_a_batch(device):
    lengths = [2500, 70, 0, 900]
    cache, q = Cache(device, lengths), randn(device, 4, 2, 8, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    options = {"causal": True, "batch_invariant": True}
    cache.check(q, *pools, **options)
    together = cache.run(q, *pools, **options)
    for b, length in enumerate(lengths):
        own = {
            "cache_seqlens": cache.lengths[b, None],
            "block_table": cache.table[b, None, : length // 16 + 1],
        }
        alone = cache.run(q[b, None], *pools, **own, **options)
        assert all(torch.equal(x[0], y[b]) for x, y in zip(alone, together, strict=True))


def test_bits_are_the_same_beside_a_prefill(device):
    queries, keys = [1, 150, 3], [1200, 150, 300]
    cache, q = Cache(device, keys), randn(device, sum(queries), 4, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)

    def run(q, part):
        m, n = queries[part], keys[part]
        lengths = offsets(device, m), offsets(device, n), max(m), max(n)
        return at.flash_attn_varlen_func(
            q, *pools, *lengths, causal=True, block_table=cache.table[part], batch_invariant=True
        )

    alone = [run(rows, slice(b, b + 1)) for b, rows in enumerate(q.split(queries))]
    assert torch.equal(torch.cat(alone), run(q, slice(None)))


def test_one_compile_serves_a_class_of_lengths(device):
    for batch, queries, keys, window in (1, 3, 100, 9), (3, 4, 700, 50):
        options = {"window_size": (window, -1), "softcap": window / 3, "softmax_scale": 1 / window}
        Cache(device, [keys] * batch).check(randn(device, batch, queries, 4, 64), **options)
    assert _handles.compile_attention.cache_info().misses == 1


@pytest.mark.parametrize("length", [80, 192])
def test_key_weights_keep_their_bits_under_a_wider_table(device, length):
    q, pool = randn(device, 1, 1, 4, 32), randn(device, 30, 16, 1, 32)
    options = {"batch_invariant": True, "return_key_weights": True}
    tight, wide = (
        at.flash_attn_with_kvcache(
            *(q, pool, pool.flip(0)),
            cache_seqlens=ints(device, [length]),
            block_table=ints(device, [list(range(width))]),
            **options,
        )[1][..., :length]
        for width in (length // 16, 30)
    )
    assert torch.equal(tight, wide)


def test_an_empty_request_ignores_its_scales_and_a_hidden_sink(device):
    q, codes = randn(device, 2, 1, 2, 64), randn(device, 2, 32, 2, 64).to(torch.float8_e4m3fn)
    scales = torch.tensor([[torch.nan, torch.inf], [1, 1]], device=device)
    out, lse = at.flash_attn_with_kvcache(
        *(q, codes, codes.clone()),
        cache_seqlens=ints(device, [0, 9]),
        k_descale=scales,
        v_descale=scales,
        sinks=torch.full((2,), -torch.inf, device=device),
        return_softmax_lse=True,
    )
    assert not out[0].any() and lse[0].isneginf().all()
    assert out[1].isfinite().all() and lse[1].isfinite().all()


def test_a_scale_in_a_tensor_is_read_at_each_call():
    q, k, v = (randn("cpu", 1, n, 2, 16) for n in (1, 9, 9))
    scale = torch.tensor(0.25)
    for number in 0.25, 1.0:
        got = at.flash_attn_with_kvcache(q, k, v, softmax_scale=scale.fill_(number))
        assert torch.equal(got, at.flash_attn_with_kvcache(q, k, v, softmax_scale=number))
