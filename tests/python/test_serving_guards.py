"""Bad input to the serving functions, the checking mode, and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, assert_requests, ints, offsets

import attnc
import attnc.torch as at

HUGE = 2**31 - 1


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


Q, POOL, NEW = zeros(2, 1, 4, 64), zeros(6, 16, 2, 64), zeros(2, 1, 2, 64)
CODES, ANGLES = POOL.to(torch.int8), zeros(48, 16)
GOOD = {
    "q": Q,
    "k_cache": POOL,
    "v_cache": POOL.clone(),
    "cache_seqlens": ints("cpu", [20, 40]),
    "block_table": ints("cpu", [[0, 1, 2], [3, 4, 5]]),
}
APPEND = {"k": NEW, "v": NEW}
REFUSALS = {
    "queries are not supported": {"q": Q.float()},
    r"q is \[1, 4, 64\]; it must be \[batch, queries": {"q": Q[0]},
    "k_cache is torch.float16; it must be torch.bfloat16 or": {"k_cache": POOL.half()},
    r"v_cache is \[5, 16, 2, 64\]; it must be \[6, 16, 2, size\]": {"v_cache": POOL[1:]},
    "q has 3 heads and k_cache has 2": {"q": Q[:, :, :3]},
    "q has size 32, k_cache 64": {"q": Q[..., :32]},
    "page size is 0": {"k_cache": POOL[:, :0], "v_cache": POOL[:, :0]},
    "cache_seqlens is torch.int64; it must be torch.int32": {"cache_seqlens": torch.tensor([1, 2])},
    r"cache_seqlens is \[1\]; it must be \[2\]": {"cache_seqlens": ints("cpu", [1])},
    "a length of 49 don't lie within a cache that holds 48": {"cache_seqlens": 49},
    "1 new keys after a length of 48": APPEND | {"cache_seqlens": 48},
    r"block_table is \[3\]": {"block_table": ints("cpu", [0, 1, 2])},
    "block_table is on meta": {"block_table": GOOD["block_table"].to("meta")},
    "pass both k and v": {"k": NEW},
    "pass those too": APPEND | {"cache_seqlens": None},
    "overlaps itself": APPEND | {"k_cache": POOL[:1].expand_as(POOL)},
    "pass both of them, and k": {"rotary_cos": ANGLES, "rotary_sin": ANGLES},
    "a row for each of the 48": APPEND | {"rotary_cos": ANGLES[1:], "rotary_sin": ANGLES[1:]},
    "rotary size is 66": APPEND | {"rotary_cos": zeros(48, 33), "rotary_sin": zeros(48, 33)},
    "leave v out": {"v_cache": POOL[..., :32], "k": NEW, "v": zeros(2, 1, 2, 32)},
    "for 8 bits, use torch.int8": {"k_cache": POOL.to(torch.uint8)},
    r"must broadcast to \[2, 2\]": {"k_cache": CODES, "k_descale": torch.ones(4)},
    "k_descale is -1": {"k_cache": CODES, "k_descale": -1},
    "a number of groups that divides": {"k_cache": CODES, "k_descale": torch.ones(6, 16, 2, 3)},
    "a scale for each 8 codes": {"k_cache": CODES, "k_descale": torch.ones(6, 16, 2, 8)},
    "aren't quantized": {"k_descale": torch.ones(6, 16, 2)},
    r"alibi_slopes is \[2\]; it must be \[4\]": {"alibi_slopes": torch.ones(2)},
    r"sinks is \[2\]; it must be \[4\]": {"sinks": torch.ones(2)},
    "softmax_scale is nan": {"softmax_scale": float("nan")},
    "softcap is inf": {"softcap": float("inf")},
    r"must be \(left, right\)": {"window_size": (3,)},
    "k_cache is a negated view": {"k_cache": torch._neg_view(POOL)},
    "splits": {"num_splits": 1000},
}


def test_what_the_host_can_see_is_refused_and_the_next_call_works():
    for message, changes in REFUSALS.items():
        with pytest.raises(attnc.Error, match=message):
            at.flash_attn_with_kvcache(**GOOD | changes)
    for name, wrong in ("q", None), ("cache_seqlens", [1, 2]), ("sinks", 1.0), ("descale", 1.0):
        with pytest.raises(TypeError, match=name):
            at.flash_attn_with_kvcache(**GOOD | {name: wrong})
    assert not at.flash_attn_with_kvcache(**GOOD).any()


def test_the_other_functions_refuse_too():
    starts, lse = offsets("cpu", [1, 1]), torch.zeros(2, 4, 1)
    for message, call in {
        "from 0 to 1": lambda: at.flash_attn_func(Q, Q, Q, 1.1),
        r"\[batch, length, 3, heads, size\]": lambda: at.flash_attn_qkvpacked_func(Q),
        r"cu_seqlens_k is \[2\]; it must be \[3\]": lambda: at.flash_attn_varlen_func(
            *[Q[:, 0]] * 3, starts, starts[1:], 1, 1
        ),
        "2 outs and 1 lses": lambda: at.merge_attention([Q, Q], [lse]),
        r"lses\[1\] is .* it must be": lambda: at.merge_attention([Q, Q], [lse, lse.mT]),
        "a negated view": lambda: at.merge_attention([Q, torch._neg_view(Q)], [lse, lse]),
        r"lses\[40\] is": lambda: at.merge_attention([Q] * 41, [lse] * 40 + [lse.mT]),
        "codes is 'int3'": lambda: at.quantize_cache(POOL, "int3"),
        "by is 48": lambda: at.quantize_cache(POOL, "int4", 48),
    }.items():
        with pytest.raises(attnc.Error, match=message):
            call()


@pytest.mark.parametrize("page", [None, 16])
def test_wild_lengths_and_pages_harm_no_other_request(device, page):
    cache, q = Cache(device, [64, 64, 64, 40, 64], page), randn(device, 5, 1, 4, 64)
    guarded = randn(device, 2, 3, *cache.pooled(cache.k).shape)
    guarded[0, 1], guarded[1, 1] = cache.pooled(cache.k), cache.pooled(cache.v)
    before, new = guarded.clone(), randn(device, 2, 5, 1, 2, 64)
    wild = {"cache_seqlens": ints(device, [HUGE, 64, 65, 40, 30 if page else HUGE - 1])}
    if page:
        wild["block_table"] = cache.table.clone()
        wild["block_table"][4] = ints(device, [-HUGE, cache.table.numel(), HUGE, -1])
    out, lse = cache.run(q, *guarded[:, 1], *new, causal=True, **wild)

    cache.k[3, 40], cache.v[3, 40] = new[:, 3, 0]
    before[0, 1], before[1, 1] = cache.pooled(cache.k), cache.pooled(cache.v)
    torch.testing.assert_close(guarded, before, rtol=0, atol=0, equal_nan=True)
    assert_requests(out[3:], lse[3:], q[3:4], cache.k[3:4, :41], cache.v[3:4, :41])
    assert out[[0, 1, 2, 4]].isnan().all()
    out = cache.run(q, cache_seqlens=ints(device, [-1, -HUGE - 1, 0, -5, 0]))[0]
    assert out[[0, 1, 3]].isnan().all() and not out[[2, 4]].any()


def test_wild_offsets_harm_no_earlier_request(device):
    q, k, v = randn(device, 3, 50, 2, 64)
    queries, keys = (
        ints(device, [0, 20, 30, HUGE, 50, 50]),
        ints(device, [0, 20, -HUGE, HUGE, 7, 0]),
    )
    out, lse, _ = at.flash_attn_varlen_func(q, k, v, queries, keys, 20, 20, return_attn_probs=True)
    assert_requests([out[:20]], [lse[:, :20]], [q[:20]], [k[:20]], [v[:20]])


@pytest.mark.parametrize("longest", [1, 300])
def test_requests_that_overlap_stay_within_the_buffers(device, longest):
    q, k, v = randn(device, 3, 300, 2, 64)
    starts = ints(device, [0, 20] + [300, 20] * 6 + [300])
    out, lse, _ = at.flash_attn_varlen_func(
        q, k, v, starts, starts, longest, 300, return_attn_probs=True
    )
    assert_requests([out[:20]], [lse[:, :20]], [q[:20]], [k[:20]], [v[:20]])
    with pytest.raises(attnc.InvalidArgumentError, match="request 2: its queries run from 300"):
        at.flash_attn_varlen_func(q, k, v, starts, starts, longest, 300, check=True)


def test_a_request_that_overlapping_ones_displace_is_nan(device):
    q, k, v = randn(device, 3, 300, 2, 64)
    starts = ints(device, [0, 280] * 20 + [300])
    out, lse, _ = at.flash_attn_varlen_func(
        q, k, v, starts, starts, 300, 300, return_attn_probs=True
    )
    assert out[280:].isnan().all() and lse[:, 280:].isnan().all()


def test_checking_names_the_request(device):
    good = {name: tensor.to(device) for name, tensor in GOOD.items()}
    new = {name: tensor.to(device) for name, tensor in APPEND.items()}
    for message, options, field, values in [
        ("request 1: it has 49 keys, but .* holds 48", {}, "cache_seqlens", [48, 49]),
        ("request 0: it has 48 keys and 1 new", new, "cache_seqlens", [48, 0]),
        ("request 1: its length is -1", {}, "cache_seqlens", [0, -1]),
        ("request 1: entry 2 .* is 6, .* 6 pages", {}, "block_table", [[0, 1, -1], [3, 4, 6]]),
        ("request 0: its slot is 2", {}, "cache_batch_idx", [2, 0]),
        ("request 0: its left pad is 21", {}, "cache_leftpad", [21, 0]),
        (
            "request 1: its queries run from 2 to 1",
            {"q": good["q"][:, 0]},
            "cu_seqlens_q",
            [0, 2, 1],
        ),
    ]:
        with pytest.raises(attnc.InvalidArgumentError, match=message):
            at.flash_attn_with_kvcache(**good | options | {field: ints(device, values)}, check=True)
    packed = [good["q"][:, 0]] * 3
    lengths = ints(device, [0, 1, 2]), ints(device, [0, 1, 3]), 1, 2
    with pytest.raises(attnc.InvalidArgumentError, match="request 1: its keys end at 3"):
        at.flash_attn_varlen_func(*packed, *lengths, check=True)
    assert not at.flash_attn_with_kvcache(**good, check=True).any()


def test_the_environment_turns_checking_on(monkeypatch):
    code = """if True:
        import torch, attnc.torch as at
        x = torch.zeros(1, 4, 1, 16, dtype=torch.bfloat16)
        at.flash_attn_with_kvcache(x, x, x, cache_seqlens=torch.tensor([5], dtype=torch.int32))
    """
    monkeypatch.setenv("ATTNC_CHECK", "1")
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "request 0: it has 5 keys, but its cache holds 4" in result.stderr


@pytest.mark.parametrize("packed", [False, True])
def test_a_cuda_graph_of_short_requests_replays_on_long_ones(cuda, packed):
    cache, q = Cache(cuda, [9000, 17, 3000], room=1, size=128), randn(cuda, 3, 1, 8, 128)
    pools, new = (cache.pooled(cache.k), cache.pooled(cache.v)), randn(cuda, 2, 3, 1, 2, 128)
    lengths, limit = ints(cuda, [3, 1, 2]), ints(cuda, [0, 0, 0])
    options = {"causal": True, "mask_mod": lambda b, h, i, j: j != limit[b]}
    tokens = [x[:, 0] if packed else x for x in (q, *new)]
    packing = {"cu_seqlens_q": offsets(cuda, [1, 1, 1]), "max_seqlen_q": 1} if packed else {}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = cache.run(
            tokens[0], *pools, *tokens[1:], cache_seqlens=lengths, **options, **packing
        )
        with pytest.raises(attnc.UnsupportedError, match="can't capture"):
            cache.run(q, *pools, check=True)
    lengths.copy_(cache.lengths)
    limit += 5
    for _ in range(2):
        graph.replay()
    keys, values = (cache.used(cache.unpooled(pool), 1) for pool in pools)
    assert torch.equal(keys[0][-1], new[0, 0, 0])
    assert_requests(out.view_as(q), lse.T[..., None] if packed else lse, q, keys, values, **options)


@pytest.mark.parametrize("byte", [0xFF, 0x01])
def test_the_workspace_may_hold_anything(cuda, byte):
    cache, q = Cache(cuda, [5000, 0, 300]), randn(cuda, 3, 1, 8, 64)
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    want = cache.check(q, *pools)
    torch.cuda.empty_cache()
    for size in 2**19, 2**28:  # the allocator hands out again what it has had back, small and large
        junk = [
            torch.full((size,), byte, dtype=torch.uint8, device=cuda) for _ in range(2**28 // size)
        ]
        del junk
    assert torch.equal(cache.run(q, *pools)[0], want)
