"""What engines pass beyond FlashAttention-2's arguments."""

import math

import pytest
import torch
from attention_checks import assert_rows_near, randn
from serving_checks import Cache, assert_requests, attend, ints, offsets

import attnc
import attnc.torch as at

QUERIES, KEYS = [150, 9, 40, 3], [200, 70, 40, 5]
USED_QUERIES, USED_KEYS = [131, 9, 0, 2], [140, 1, 40, 0]


def in_use(tensor, spans, counts):
    return [rows[:n] for rows, n in zip(tensor.split(spans), counts, strict=True)]


def spare(tensor, spans, counts):
    return torch.cat([rows[n:] for rows, n in zip(tensor.split(spans), counts, strict=True)])


def partly_used(device, q, k, v, queries=USED_QUERIES, keys=USED_KEYS, **options):
    lengths = offsets(device, QUERIES), offsets(device, KEYS), max(QUERIES), max(KEYS)
    used = {"seqused_q": ints(device, queries), "seqused_k": ints(device, keys)}
    return at.flash_attn_varlen_func(q, k, v, *lengths, return_attn_probs=True, **used, **options)


def packed_inputs(device):
    return randn(device, sum(QUERIES), 4, 64), *randn(device, 2, sum(KEYS), 2, 64)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window_size": (50, None)}], ids=str)
def test_only_the_used_queries_and_keys_count(device, options):
    q, k, v = packed_inputs(device)
    for tensor, spans, counts in (
        (q, QUERIES, USED_QUERIES),
        *((x, KEYS, USED_KEYS) for x in (k, v)),
    ):
        for rows, n in zip(tensor.split(spans), counts, strict=True):
            rows[n:] = math.nan
    out, lse, _ = partly_used(device, q, k, v, check=True, **options)
    outs, lses, queries = (in_use(x, QUERIES, USED_QUERIES) for x in (out, lse.T, q))
    keys, values = (in_use(x, KEYS, USED_KEYS) for x in (k, v))
    reference = options and {"causal": True, "window_size": (50, -1)}
    assert_requests(outs, [x.T for x in lses], queries, keys, values, **reference)
    assert not spare(out, QUERIES, USED_QUERIES).any()


@pytest.mark.parametrize("with_sinks", [False, True])
def test_unused_rows_get_no_gradient(device, with_sinks):
    leaves = [x.clone().requires_grad_() for x in packed_inputs(device)]
    options = {"causal": True}
    if with_sinks:
        leaves.append(options.setdefault("sinks", torch.randn(4, device=device).requires_grad_()))
    keys = [140, 10, 40, 4]
    out = partly_used(device, *leaves[:3], keys=keys, **options)[0]
    upstream = torch.randn_like(out)
    own = in_use(leaves[0], QUERIES, USED_QUERIES), *(in_use(x, KEYS, keys) for x in leaves[1:3])
    want = torch.cat([attend(*x, **options)[0] for x in zip(*own, strict=True)])
    wanted = torch.autograd.grad(want, leaves, torch.cat(in_use(upstream, QUERIES, USED_QUERIES)))
    got = torch.autograd.grad(out, leaves, upstream)
    torch.testing.assert_close(got, wanted, rtol=0.03, atol=0.04)
    assert not spare(got[0], QUERIES, USED_QUERIES).any() and not spare(got[1], KEYS, keys).any()


@pytest.mark.parametrize("count", [-1, 71, 2**31 - 1])
@pytest.mark.parametrize("which", ["queries", "keys"])
def test_a_count_beyond_its_span_spoils_only_its_request(device, which, count):
    q, k, v = packed_inputs(device)
    counts = {"queries": list(QUERIES), "keys": list(KEYS)}
    good = partly_used(device, q, k, v, **counts, causal=True)[0].split(QUERIES)
    counts[which][1] = count
    got = partly_used(device, q, k, v, **counts, causal=True)[0].split(QUERIES)
    assert got[1].isnan().all() and all(got[n].equal(good[n]) for n in (0, 2, 3))
    with pytest.raises(ValueError, match=f"request 1: it uses {count} of its {which}"):
        partly_used(device, q, k, v, **counts, check=True)


def test_used_keys_are_the_lengths_of_a_paged_cache(device):
    cache, q = Cache(device, [100, 33]), randn(device, 21, 4, 64)
    args = q, cache.pooled(cache.k), cache.pooled(cache.v), offsets(device, [20, 1]), None, 20, 100
    tables = {"block_table": cache.table, "seqused_k": cache.lengths}
    out, lse, _ = at.flash_attn_varlen_func(*args, causal=True, return_attn_probs=True, **tables)
    results = out.split([20, 1]), lse.split([20, 1], 1), q.split([20, 1])
    assert_requests(*results, cache.used(cache.k), cache.used(cache.v), causal=True)


def test_an_option_of_another_function_is_refused():
    q, table = randn("cpu", 1, 4, 2, 32), ints("cpu", [1])
    for name in "seqused_q", "seqused_k", "cu_seqlens_k_new":
        with pytest.raises(TypeError, match=rf"flash_attn_func\(\) takes no {name}"):
            at.flash_attn_func(q, q, q, **{name: table})
    with pytest.raises(attnc.InvalidArgumentError, match="attention_chunk is -1"):
        at.flash_attn_func(q, q, q, attention_chunk=-1)


def test_a_wrong_window_or_length_is_named():
    q, starts = randn("cpu", 1, 4, 2, 32), ints("cpu", [0, 4])
    for window in 3, (1.5, 0):
        for function in at.flash_attn_func, at.flash_attn_with_kvcache:
            with pytest.raises(TypeError, match=r"window_size is .*; it must be \(left, right\)"):
                function(q, q, q, window_size=window)
    with pytest.raises(TypeError, match="max_seqlen_k must be an integer"):
        at.flash_attn_varlen_func(q[0], q[0], q[0], starts, starts, 4, None)


@pytest.mark.parametrize("window", [None, (None, None), (7, None), (None, 3), (None, -3)], ids=str)
def test_none_is_no_limit(window):
    q, k, v = randn("cpu", 3, 1, 30, 2, 32)
    numbers = tuple(-1 if side is None else side for side in window or (None, None))
    starts, table = offsets("cpu", [30]), torch.randn(30)
    for call in (
        lambda **x: at.flash_attn_func(q, k, v, **x),
        lambda **x: at.flash_attn_func(q, k, v, score_mod=lambda s, b, h, i, j: s + table[j], **x),
        lambda **x: at.flash_attn_with_kvcache(q, k, v, **x),
        lambda **x: at.flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 30, 30, **x),
    ):
        assert call(window_size=window).equal(call(window_size=numbers))


@pytest.mark.parametrize("causal", [False, True])
def test_a_query_sees_only_its_chunk(device, causal):
    q, (k, v) = randn(device, 1, 90, 2, 64), randn(device, 2, 1, 200, 2, 64)
    out = at.flash_attn_func(q, k, v, causal=causal, attention_chunk=48)
    options = {"causal": causal, "mask_mod": lambda b, h, i, j: (i + 110) // 48 == j // 48}
    assert_rows_near(out[0], attend(q[0], k[0], v[0], **options)[0])


@pytest.mark.parametrize("packs_queries", [False, True])
def test_new_keys_with_offsets_of_their_own(device, packs_queries):
    cache, added = Cache(device, [40, 3, 17], room=20), [5, 0, 20]
    q, new = randn(device, 3, 2, 4, 64), randn(device, 2, 25, 2, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    options = {"cu_seqlens_k_new": offsets(device, added), "causal": True}
    if packs_queries:
        options["cu_seqlens_q"] = offsets(device, [2, 2, 2])
    given = q.flatten(0, 1) if packs_queries else q
    out, _ = cache.run(given, *pools, *new, check=True, **options)
    for whole, rows, pool in zip((cache.k, cache.v), new, pools, strict=True):
        for b, own in enumerate(rows.split(added)):
            whole[b, cache.lengths[b] :][: len(own)] = own
        torch.testing.assert_close(cache.unpooled(pool), whole, rtol=0, atol=0, equal_nan=True)
    keys, values = (cache.used(x, ints(device, added)) for x in (cache.k, cache.v))
    want = [attend(*x, causal=True)[0] for x in zip(q, keys, values, strict=True)]
    assert_rows_near(out.view_as(q), torch.stack(want))

    options["cu_seqlens_k_new"][3] = 26
    spoiled = cache.run(given, *pools, *new, **options)[0].view_as(q)
    assert spoiled[2].isnan().all() and spoiled[:2].equal(out.view_as(q)[:2])
    with pytest.raises(ValueError, match="request 2: its new keys end at 26"):
        cache.run(given, *pools, *new, check=True, **options)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_new_keys_that_are_codes_are_appended_as_they_are(device, dtype):
    q, scales = randn(device, 2, 3, 4, 64), torch.rand(2, 2, device=device) + 0.5
    whole = randn(device, 2, 2, 43, 2, 64, dtype=dtype)
    caches = whole.clone()
    caches.view(torch.uint8)[:, :, 40:] = 0
    options = {"cache_seqlens": 40, "k_descale": scales, "v_descale": 0.3, "causal": True}
    for _ in "cold", "warm":
        out = at.flash_attn_with_kvcache(q, *caches, *whole[:, :, 40:], **options)
    assert caches.view(torch.uint8).equal(whole.view(torch.uint8))
    k, v = whole[0].double() * scales[:, None, :, None], whole[1].double() * 0.3
    want = [attend(*x, causal=True)[0] for x in zip(q, k, v, strict=True)]
    assert_rows_near(out, torch.stack(want))

    options["k_descale"] = torch.ones(2, 43, 2, 1, device=device)
    with pytest.raises(attnc.InvalidArgumentError, match="no scales by token or group"):
        at.flash_attn_with_kvcache(q, *caches, *whole[:, :, 40:], **options)
