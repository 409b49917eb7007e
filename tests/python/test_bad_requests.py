"""Lengths, offsets and pages that only the device can see to be wrong, and some that look so."""

import math

import pytest
import torch
from attention_checks import assert_rows_near, randn
from serving_checks import Cache, assert_requests, attend, ints, offsets

import attnc.torch as at


def spoiled(out):
    """For each row, whether it is NaN. No row may be so in part."""
    nan = out.isnan().flatten(-2)
    assert nan.any(-1).equal(nan.all(-1))
    return nan.any(-1)


@pytest.mark.parametrize(
    ("page", "queries", "dtype"),
    [(1, 1, None), (16, 1, None), (16, 1, torch.int8), (48, 3, None), (16, 300, None)],
)
def test_a_page_that_does_not_exist_spoils_the_rows_that_see_it(device, page, queries, dtype):
    cache, q = Cache(device, [2500, 2500], page), randn(device, 2, queries, 4, 64)
    pools = [cache.pooled(x).to(dtype or x.dtype) for x in (cache.k, cache.v)]
    good = cache.run(q, *pools, causal=True)[0]
    for key, number in (0, -1), (1111, cache.table.numel()), (2400, -(2**31)), (2499, 2**31 - 1):
        table = cache.table.clone()
        table[1, key // page] = number
        out, lse = cache.run(q, *pools, causal=True, block_table=table)
        sees = torch.arange(2500 - queries, 2500, device=device) >= key // page * page
        assert spoiled(out[1]).equal(sees) and lse[1].isnan().equal(sees.expand(4, -1))
        assert out[0].equal(good[0]) and out[1, ~sees].equal(good[1, ~sees])


def test_a_missing_page_of_a_latent_cache(device):
    pool, q = randn(device, 6, 64, 1, 576), randn(device, 2, 1, 64, 576)
    pages = {"block_table": ints(device, [[0, 1, 9], [3, 6, 5]])}
    out = at.flash_attn_with_kvcache(
        q, pool, pool[..., :512], cache_seqlens=ints(device, [128, 129]), **pages
    )
    assert spoiled(out).flatten().tolist() == [False, True]


def test_a_missing_page_behind_a_left_pad_and_sinks(device):
    cache, q = Cache(device, [100, 100, 100]), randn(device, 3, 1, 4, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    cache.table[0, 1], cache.table[1, 2], cache.table[2, 6] = -1, -1, -1
    options = {"cache_leftpad": ints(device, [32, 47, 5]), "sinks": randn(device, 4)}
    out, lse, weights = cache.run(q, *pools, return_key_weights=True, **options)
    for result in out, lse, weights:
        assert result.isnan().flatten(1).any(1).tolist() == [False, True, True]


def streaming(b, h, i, j):
    return (j < 16) | (j >= 640)


@pytest.mark.parametrize(
    "options",
    [
        {"window_size": (350, 0)},
        {"mask_mod": streaming},
        {"score_mod": lambda s, b, h, i, j: torch.where(streaming(b, h, i, j), s, -math.inf)},
        {"score_mod": lambda s, b, h, i, j: s + streaming(b, h, i, j).float().log()},
    ],
)
def test_pages_that_no_row_sees_may_be_freed(device, options):
    cache, q = Cache(device, [1000, 0]), randn(device, 2, 2, 4, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    cache.table[0, 1:40], cache.table[1] = -1, -1
    cache.check(q, *pools, **options)


@pytest.mark.parametrize("page", [None, 16])
def test_a_wrong_length_slot_or_pad_spoils_its_request_alone(device, page):
    cache, q = Cache(device, [48, 30, 48], page), randn(device, 3, 1, 4, 64)
    new = randn(device, 2, 3, 1, 2, 64)
    for appended, field, values in [
        ((), "cache_seqlens", [49, 30, -1]),
        (new, "cache_seqlens", [48, 30, -5]),
        ((), "cache_batch_idx", [3, 1, -1]),
        ((), "cache_leftpad", [49, 0, -1]),
    ]:
        pools = cache.pooled(cache.k), cache.pooled(cache.v)
        out, lse = cache.run(q, *pools, *appended, **{field: ints(device, values)})
        assert spoiled(out).flatten().tolist() == [True, False, True], field
        k, v = (cache.unpooled(pool) for pool in pools)
        assert k[::2].equal(cache.k[::2])
        used = 31 if len(appended) else 30
        assert_requests(out[1:], lse[1:], q[1:2], k[1:2, :used], v[1:2, :used])


def test_an_empty_request_may_have_any_slot_and_pad(device):
    cache, q = Cache(device, [20, 0], None), randn(device, 2, 1, 4, 64)
    cache.check(q, cache_batch_idx=ints(device, [0, -1]), cache_leftpad=ints(device, [0, 7]))


@pytest.mark.parametrize(
    ("queries", "keys", "wrong"),
    [
        ([0, 20, 70], [0, 20, 60], range(20, 60)),
        ([0, 20, 60], [0, 20, 70], range(20, 60)),
        ([0, 20, 60], [0, 60, 70], range(20, 60)),
        ([0, 20, 60], [0, 20, 10], range(20, 60)),
        ([-5, 20, 60], [0, 20, 60], range(20)),
        ([0, 20, 40, 40, 60], [0, 20, 40, 40, 60], ()),
        ([0, 20, 60, 0, 0], [0, 20, 60, 0, 0], ()),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_wrong_offsets_spoil_their_request_and_its_gradients(device, queries, keys, wrong, causal):
    q, k, v = (randn(device, 60, 2, 64).requires_grad_() for _ in "qkv")
    starts = ints(device, queries), ints(device, keys)
    out = at.flash_attn_varlen_func(q, k, v, *starts, 60, 60, causal=causal)
    assert spoiled(out).nonzero().flatten().tolist() == list(wrong)
    assert torch.autograd.grad(out.sum(), q)[0].isnan().any() == bool(wrong)


def test_offsets_that_fall_spoil_the_request_that_starts_there(device):
    (q, k, v), starts = randn(device, 3, 60, 2, 64), ints(device, [0, 30, 20, 60])
    out = at.flash_attn_varlen_func(q, k, v, starts, starts, 60, 60)
    assert spoiled(out[30:]).all() and not spoiled(out[:20]).any()  # two requests write the rest


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(("first", "end", "rows"), [(0, 200, 256), (33, 1061, 1100), (0, 0, 5)])
def test_rows_that_belong_to_no_sequence_are_zero(device, sinks, first, end, rows):
    q, k, v = randn(device, 3, rows, 2, 64)
    middle = (first + end) // 2
    starts = ints(device, [first, middle, end])
    options = {"sinks": randn(device, 2)} if sinks else {}
    for _ in range(2):
        junk = [torch.full_like(q, 1234), *torch.full((4, 2, rows), 1234.0, device=device)]
        del junk  # for the results to reuse
        out, lse, _, weights = at.flash_attn_varlen_func(
            q, k, v, starts, starts, 600, 600, return_attn_probs=True, return_key_weights=True,
            **options,
        )  # fmt: skip
        for result in out, lse.T, weights.T:
            assert not result[:first].any() and not result[end:].any()
    own = slice(middle, end)
    assert_rows_near(out[own], attend(q[own], k[own], v[own], 1, **options)[0])


def test_spare_rows_beside_many_requests_over_a_cache(device):
    cache = Cache(device, [20] * 300, heads=1)
    q, starts = randn(device, 320, 2, 64), offsets(device, [1] * 300)
    out, lse = cache.run(q, cu_seqlens_q=starts, max_seqlen_q=1)
    assert out[:300].flatten(1).any(1).all() and not out[300:].any() and not lse[:, 300:].any()


def test_merging_flash_attentions_empty_part(device):
    out = randn(device, 1, 6, 2, 64).requires_grad_()
    lse = randn(device, 1, 2, 6, dtype=torch.float32)
    empty = torch.full_like(out, math.nan).requires_grad_()
    none = torch.full_like(lse, math.inf).requires_grad_()
    merged, joint = at.merge_attention([empty, out], [none, lse])
    assert merged.equal(out) and joint.equal(lse)
    gradients = torch.autograd.grad(merged.sum(), (out, empty, none))
    assert (gradients[0] == 1).all() and not gradients[1].any() and not gradients[2].any()
    nothing, joint = at.merge_attention([empty, empty], [none, -none])
    assert not nothing.any() and (joint == -math.inf).all()


def test_merging_parts_at_the_lowest_lse(device):
    parts = randn(device, 2, 1, 6, 2, 64)
    lse = torch.full((1, 2, 6), torch.finfo(torch.float32).min, device=device)
    assert_rows_near(at.merge_attention(parts, [lse, lse])[0], parts.double().mean(0))


@pytest.mark.parametrize(
    "sides", [(-1, -3), (40, -3), (-3, 40), (-2, -1), (-5, -5), (2, -9), (-1, -(2**40))]
)
@pytest.mark.parametrize("causal", [False, True])
def test_a_side_of_a_window_below_minus_one_counts_the_other_way(device, sides, causal):
    q, k, v = randn(device, 1, 150, 2, 64), *randn(device, 2, 1, 200, 2, 64)
    options = {"window_size": sides, "causal": causal}
    want = attend(q[0], k[0], v[0], **options)[0]
    assert_rows_near(at.flash_attn_func(q, k, v, **options)[0], want)
    assert_rows_near(at.flash_attn_with_kvcache(q[:, -4:], k, v, **options)[0], want[-4:])
