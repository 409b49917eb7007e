"""FP8 queries, keys and values, and int8 products."""

import math
import os

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, attend, offsets

import attnc
import attnc.torch as at

FP8 = torch.float8_e4m3fn
# Weights in e4m3 are off by 2.6% on average.
COARSE, FINE = 4e-2, 5e-3


def operands(device, queries=150, keys=900, size=128, heads=(4, 2), value_size=None):
    shapes = (queries, heads[0], size), (keys, heads[1], size), (keys, heads[1], value_size or size)
    return [randn(device, 2, *shape) for shape in shapes]


def codes(device, **sizes):
    return [x.to(FP8) for x in operands(device, **sizes)]


def assert_near(out, numbers, tolerance, **options):
    """As a whole, and with three times the room for each row."""
    wanted = torch.stack(
        [attend(*x, b, **options)[0] for b, x in enumerate(zip(*numbers, strict=True))]
    )
    gaps, sizes = (out.double() - wanted).norm(dim=-1), wanted.norm(dim=-1)
    assert gaps.norm() <= tolerance * sizes.norm()
    assert (gaps <= 3 * tolerance * sizes).all()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"queries": 1000}, {"causal": True}),
        ({"size": 256, "keys": 1700}, {"causal": True}),
        ({"size": 80, "value_size": 48}, {"window_size": (850, 3), "softcap": 5.0}),
        ({"size": 64, "keys": 2000}, {"mask_mod": lambda b, h, i, j: (j // 256 + h) % 4 != 1}),
        ({"size": 32, "keys": 7}, {"score_mod": lambda s, b, h, i, j: s - (i - j).abs() / 8}),
        ({"size": 320, "keys": 200}, {}),
    ],
)
def test_fp8_under_any_mask_and_score(device, sizes, options):
    q, k, v = codes(device, **sizes)
    out, lse, _ = at.flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert out.dtype == torch.bfloat16
    assert_near(out, (q, k, v), COARSE, **options)
    torch.testing.assert_close(
        lse[1].double(), attend(q[1], k[1], v[1], 1, **options)[1], rtol=1e-3, atol=1e-2
    )


@pytest.mark.parametrize(
    "schedule", [None, "blockM=128,blockN=128,parts=2", "blockN=192", "blockN=32"]
)
def test_fp8_schedules_with_scores_that_rise_and_fall(device, schedule):
    if device == "cuda" and os.environ["ATTNC_GPU"] != "h100":
        schedule = None
    q, k, v = operands(device, keys=2500)
    k *= 1 + 2 * torch.sin(torch.arange(2500, device=device) / 500).square()[:, None, None]
    q, k, v = (x.to(FP8) for x in (q, k, v + 1))
    assert_near(at.flash_attn_func(q, k, v, schedule=schedule), (q, k, v), COARSE)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_fp8_error_does_not_grow_with_context(device, size):
    """Values of one sign make the tensor cores' truncation add up."""
    keys = 8192 if device == "cpu" else 262144
    q, k, v = operands(device, queries=70, keys=keys, size=size, heads=(1, 1))
    q, k, v = (x.to(FP8) for x in (q, k, v + 3))
    assert_near(at.flash_attn_func(q, k, v), (q, k, v), 1e-2)


def test_descales_by_head_may_be_anything(device):
    q, k, v = codes(device)
    scales = torch.tensor([[0.5, 2.0], [0.0, -0.7]], device=device)
    descales = scales, scales.flip(0).abs() + 0.25, scales.T + 3
    out = at.flash_attn_func(
        q,
        k,
        v,
        causal=True,
        **dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)),
    )
    numbers = [
        x.double() * s.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, s in zip((q, k, v), descales, strict=True)
    ]
    assert_near(out, numbers, COARSE, causal=True)


def test_descales_as_numbers(device):
    q, k, v = codes(device, keys=200)
    out = at.flash_attn_func(q, k, v, q_descale=0.5, k_descale=3.0, v_descale=0.25)
    assert_near(out, (q.double() / 2, k.double() * 3, v.double() / 4), COARSE)


@pytest.mark.parametrize("blocks", [(128, 128), (1, 48)])
def test_descales_by_block(device, blocks):
    tensors, sizes = codes(device, keys=500), (blocks[0], blocks[1], blocks[1])
    scales = [
        0.25 + torch.rand(2, x.shape[2], math.ceil(x.shape[1] / size), device=device)
        for x, size in zip(tensors, sizes, strict=True)
    ]
    out = at.flash_attn_func(
        *tensors,
        q_descale=scales[0],
        k_descale=scales[1],
        v_descale=scales[2],
        descale_block=blocks,
    )
    numbers = [
        x.double() * s.repeat_interleave(size, 2)[..., : x.shape[1]].mT[..., None]
        for x, s, size in zip(tensors, scales, sizes, strict=True)
    ]
    assert_near(out, numbers, FINE)


def test_fp8_views_and_empty_keys(device):
    q, k, v = (x[:, 1:, :, 3:67] for x in codes(device, keys=130))
    assert_near(at.flash_attn_func(q, k, v), (q, k, v), COARSE)
    assert not at.flash_attn_func(q, k[:, :0], v[:, :0]).any()


def test_nan_in_one_request_stays_there(device):
    q, k, v = codes(device, keys=100)
    v[1] = math.nan
    out = at.flash_attn_func(q, k, v, causal=True)
    assert_near(out[:1], (q[:1], k[:1], v[:1]), COARSE, causal=True)


def test_fp8_queries_over_packed_and_paged_keys(device):
    q, k, v = codes(device, queries=90, keys=90)
    starts = offsets(device, [90, 90])
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    out = at.flash_attn_varlen_func(*packed, starts, starts, 90, 90, causal=True, q_descale=2.0)
    assert_near(out.view(q.shape), (q.double() * 2, k, v), COARSE, causal=True)

    cache = Cache(device, [90, 90], size=128)
    pools = [cache.pooled(x.to(FP8)) for x in (cache.k, cache.v)]
    halves = torch.full((2, 2), 0.5, device=device)
    out, _ = cache.run(q[:, :1], *pools, q_descale=halves)
    assert_near(
        out, (q[:, :1].double() / 2, *(x[:, :90].to(FP8) for x in (cache.k, cache.v))), FINE
    )


@pytest.mark.parametrize(("page", "size"), [(16, 128), (1, 64), (256, 256)])
def test_fp8_prefill_over_pages(device, page, size):
    cache = Cache(device, [300, 170], page=page, size=size)
    q, k, v = (x.to(FP8) for x in (randn(device, 2, 150, 4, size), cache.k, cache.v))
    out, _ = cache.run(q, cache.pooled(k), cache.pooled(v), causal=True)
    for b, length in enumerate((300, 170)):
        assert_near(
            out[b, None],
            (q[b, None], k[b, None, :length], v[b, None, :length]),
            COARSE,
            causal=True,
        )


def as_int8(x):
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / scales).round().nan_to_num() * scales


def as_centred_int8(keys):
    stride = keys.shape[1] // 17
    pivot = keys[:, stride::stride][:, :16].float().mean(1, keepdim=True)
    shrinks = (keys - pivot).norm(dim=-1, keepdim=True) < keys.float().norm(dim=-1, keepdim=True)
    return torch.where(shrinks, as_int8(keys - pivot) + pivot, as_int8(keys))


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ({"keys": 300}, torch.bfloat16, {"causal": True}),
        ({"keys": 300, "size": 80}, torch.float16, {"window_size": (100, 20), "softcap": 10.0}),
    ],
)
def test_int8_products(device, sizes, dtype, options):
    q, k, v = (x.to(dtype) for x in operands(device, **sizes))
    q[0, 5], k[1, 7] = 0, 0
    out = at.flash_attn_func(q, k, v, int8_qk=True, **options)
    assert out.dtype == dtype
    assert_near(out, (as_int8(q), as_centred_int8(k), v), 2 * FINE, **options)
    assert_near(out, (q, k, v), 2e-2, **options)
    assert not torch.equal(out, at.flash_attn_func(q, k, v, **options))


def test_fp8_under_torch_compile():
    q, k, v = codes("cpu", queries=20, keys=20, size=32)

    def layer(q, k, v):
        return at.flash_attn_func(q, k, v, q_descale=0.5) + 1

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v), layer(q, k, v))


def test_refusals():
    q, k, v = operands("cpu", queries=20, keys=20, size=32)
    narrow, starts = [x.to(FP8) for x in (q, k, v)], offsets("cpu", [20, 20])
    cases = [
        ((q.to(torch.float8_e5m2), k, v), {}, "queries are not supported"),
        ([x[..., :24] for x in narrow], {}, "multiple of 16"),
        (narrow, {"descale_block": 16}, "no descale is"),
        (narrow, {"descale_block": 0, "k_descale": torch.ones(2, 2, 2)}, "positive number"),
        (narrow, {"descale_block": 16, "k_descale": torch.ones(2, 2, 1)}, r"must be \[2, 2, 2\]"),
        (narrow, {"q_descale": torch.ones(2, 4)}, "must broadcast"),
        (narrow, {"int8_qk": True}, "16-bit queries and keys"),
        ((q.clone().requires_grad_(), k, v), {"int8_qk": True}, "no backward pass for int8_qk"),
    ]
    for given, options, message in cases:
        with pytest.raises(attnc.Error, match=message):
            at.flash_attn_func(*given, **options)
    with pytest.raises(attnc.Error, match="equal length"):
        packed = (x.flatten(0, 1) for x in (q, k, v))
        at.flash_attn_varlen_func(*packed, starts, starts, 20, 20, int8_qk=True)


@pytest.mark.parametrize(("keys", "lead"), [(4096, 9.5), (16384, 11.0)])
def test_fp8_keeps_the_context_behind_a_dominant_key(device, keys, lead):
    q, k, v = operands(device, queries=80, keys=keys, size=64, heads=(1, 1))
    q, k, v = q * 0, k / 2, v + 1
    q[..., 0], k[:, 0, :, 0], v[:, 0] = 8, lead, 0
    narrow = [x.to(FP8) for x in (q, k, v)]
    assert_near(at.flash_attn_func(*narrow), narrow, COARSE)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_int8_shows_what_is_not_finite(device, bad):
    q, k, v = operands(device, queries=100, keys=100, size=32, heads=(1, 1))
    q[0, 7, 0, 3], k[1, 90, 0, 5] = bad, bad
    out = at.flash_attn_func(q, k, v, causal=True, int8_qk=True)
    rows = out.isnan().any(-1)[..., 0].nonzero().tolist()
    assert rows == [[0, 7], *([1, row] for row in range(90, 100))]


def test_descales_whose_product_underflows(device):
    q, k, v = codes(device, queries=100, keys=100, size=32)
    out = at.flash_attn_func(q, k, v, causal=True, q_descale=1e-23, k_descale=1e-23)
    assert_near(out, (q.double() * 0, k, v), COARSE, causal=True)


def test_descale_block_as_a_list():
    q, k, v = codes("cpu", queries=20, keys=40, size=32)
    scales = torch.rand(2, 2, 2) + 0.5
    results = [
        at.flash_attn_func(q, k, v, k_descale=scales, descale_block=x) for x in ([8, 32], (8, 32))
    ]
    assert torch.equal(*results)


def test_fp8_in_sdpa_names_the_way_out():
    q = codes("cpu", queries=20, size=32)[0]
    with pytest.raises(attnc.Error, match="flash_attn_func"):
        at.scaled_dot_product_attention(q, q, q)
