"""The kernels are as close to float64 as one that takes each row's true maximum and rounds once."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, randn
from gradient_checks import check_fused, check_gradients
from serving_checks import Cache, attend, offsets
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnc.torch as at

FP8 = torch.float8_e4m3fn


def causal_scores(q, k):
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)


def textbook(q, k, v, upstream, rounded):
    """The result and the three gradients, with FlashAttention-2's roundings."""
    scores = causal_scores(q, k)
    q, k, v, upstream = (x.double() for x in (q, k, v, upstream))
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    total = weights.sum(-1, keepdim=True)
    out, weights = rounded(rounded(weights) @ v / total), weights / total
    slopes = rounded(weights * (upstream @ v.mT - (upstream * out).sum(-1, keepdim=True)))
    scale = q.shape[-1] ** -0.5
    gradients = slopes @ k * scale, slopes.mT @ q * scale, rounded(weights).mT @ upstream
    return [out, *map(rounded, gradients)]


def with_gradients(function, inputs, upstream, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves, is_causal=True, **options)
    return [out, *torch.autograd.grad(out, leaves, upstream)]


def error_ratios(q, k, v, **options):
    """To those of FlashAttention-2 on a GPU, and of its arithmetic elsewhere."""
    upstream = torch.randn_like(v)
    want = textbook(q, k, v, upstream, lambda x: x)
    ours = with_gradients(at.scaled_dot_product_attention, (q, k, v), upstream, **options)
    if q.is_cuda:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            theirs = with_gradients(F.scaled_dot_product_attention, (q, k, v), upstream)
    else:
        theirs = textbook(q, k, v, upstream, lambda x: x.to(q.dtype).double())
    return [
        ((a - exact).abs().mean() / (b - exact).abs().mean()).item()
        for a, b, exact in zip(ours, theirs, want, strict=True)
    ]


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(64, torch.bfloat16), (128, torch.bfloat16), (128, torch.float16), (256, torch.bfloat16)],
)
def test_results_and_gradients_from_flat_rows_to_peaked_ones(device, size, dtype):
    heads, length = (1, 768) if device == "cpu" else (16, 2048)
    for spread in 1, 1.5, 2, 4:
        q, k, v = randn(device, 3, 1, heads, length, size, dtype=dtype)
        ratios = error_ratios(q * spread, k, v)
        assert max(ratios) <= 1.1, f"{ratios} where scores spread by {spread}"


@pytest.mark.parametrize("spread", [1, 1.5, 2, 2.5, 3])
def test_long_rows_that_a_few_keys_dominate(device, spread):
    q, (k, v) = spread * randn(device, 1, 2, 128, 128), randn(device, 2, 1, 2, 4096, 128)
    scores = q.double() @ k.double().mT * 128**-0.5
    weights, want = (scores - scores.amax(-1, keepdim=True)).exp(), scores.softmax(-1) @ v.double()
    theirs = (weights.bfloat16().double() @ v.double() / weights.sum(-1, keepdim=True)).bfloat16()
    ours = at.scaled_dot_product_attention(q, k, v)
    assert (ours - want).abs().mean() <= 1.06 * (theirs - want).abs().mean()


@pytest.mark.parametrize("lead", [6, 12, 19])
def test_a_head_that_reads_one_late_key(device, lead):
    k, v = randn(device, 2, 1, 2, 640, 128)
    sought = k.float().roll(2, 2)
    q = (sought * lead * 128**0.5 / sought.square().sum(-1, keepdim=True)).bfloat16()
    q[:, :, :2] = 0
    assert max(error_ratios(q, k, v)) <= 1.5


def behind_a_sink(device, keys, lead, sink):
    """FP8 queries and keys, of which one scores `lead` above the rest."""
    q, k = 0.5 * randn(device, 1, 80, 1, 64), randn(device, 1, keys, 1, 64)
    q[..., 0], k[..., 0], k[:, sink] = 8, 0, 0
    k[:, sink, :, 0] = lead
    return q.to(FP8), k.to(FP8)


@pytest.mark.parametrize("schedule", [None, "lazyMaximum=0"])
def test_fp8_weights_add_up_to_one_behind_a_sink(device, schedule):
    longest = 2**15 if device == "cpu" else 2**17
    for keys, lead, sink in [
        *((longest, lead, 0) for lead in (9, 11, 13, 15)),
        *((2048, lead, sink) for lead in (7, 8, 9, 10) for sink in (0, 900)),
        (longest, 13, longest // 3),
    ]:
        q, k = behind_a_sink(device, keys, lead, sink)
        ones = torch.ones(k.shape, device=device).to(FP8)
        out = at.flash_attn_func(q, k, ones, schedule=schedule)
        assert (out.float() - 1).abs().max() < 0.02, (keys, lead, sink)


def test_fp8_keeps_a_tail_that_differs_from_its_sink(device):
    q, k = behind_a_sink(device, 2**15, 12, 0)
    v = randn(device, *k.shape) + 2
    v[:, 0] -= 4
    out = at.flash_attn_func(q, k, v := v.to(FP8))
    assert_rows_near(out[0], attend(q[0], k[0], v[0])[0])


@pytest.mark.parametrize("spread", [1, 1.5, 2, 4, 8])
def test_fp8_is_as_close_as_with_the_true_maximum(device, spread):
    q, k, v = randn(device, 3, 1, 2048, 1, 128)
    q, k, v = (x.to(FP8) for x in (q[:, :512] * spread, k, v))
    scores, values = q[0, :, 0].double() @ k[0, :, 0].double().T * 128**-0.5, v[0, :, 0].double()
    weights = 256 * (scores - scores.amax(-1, keepdim=True)).exp()
    theirs = (weights.to(FP8).double() @ values / weights.sum(-1, keepdim=True)).bfloat16()
    want = scores.softmax(-1) @ values
    assert (at.flash_attn_func(q, k, v)[0, :, 0] - want).norm() <= 1.08 * (theirs - want).norm()


@pytest.mark.parametrize("options", [{}, {"softcap": 20.0, "causal": True}])
def test_int8_with_an_offset_that_all_keys_share(device, options):
    q, k, v = randn(device, 1, 256, 4, 64), *randn(device, 2, 1, 256, 2, 64)
    k[..., :2] += 50
    k[:, 0] = randn(device, 2, 64)  # a sink, which lacks it
    out, lse, _ = at.flash_attn_func(q, k, v, int8_qk=True, return_attn_probs=True, **options)
    want, want_lse, _ = attend(q[0], k[0], v[0], **options)
    assert (out[0] - want).norm() < 0.015 * want.norm()
    torch.testing.assert_close(lse[0].double(), want_lse, rtol=0, atol=0.1)


@pytest.mark.parametrize("padding", [3e4, math.nan])
def test_int8_ignores_what_hidden_keys_hold(device, padding):
    q, k, v = randn(device, 3, 1, 256, 2, 64)
    k[:, 40:] = padding
    out = at.flash_attn_func(q, k, v, int8_qk=True, mask_mod=lambda b, h, i, j: j < 40)
    want = attend(q[0], k[0, :40], v[0, :40])[0]
    assert (out[0] - want).norm() < 0.015 * want.norm()


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("sinks", [False, True])
def test_a_finite_score_over_a_whole_row_of_split_keys(device, low, sinks):
    cache, q = Cache(device, [2500, 2500]), randn(device, 2, 1, 2, 64)
    options = {"score_mod": lambda s, b, h, i, j: torch.where(b == 0, low, s)}
    if sinks:
        options["sinks"] = randn(device, 2)
    out, _, weights = cache.run(q, return_key_weights=True, num_splits=7, **options)
    share = 0 if sinks else 1
    assert_rows_near(out[0], share * cache.v[0, :2500].double().mean(0, keepdim=True))
    torch.testing.assert_close(weights[0, :, :2500], weights.new_full((2, 2500), share / 2500))
    want, _, want_weights = attend(q[1], cache.k[1, :2500], cache.v[1, :2500], 1, **options)
    assert_rows_near(out[1], want)
    torch.testing.assert_close(weights[1, :, :2500].double(), want_weights, rtol=1e-2, atol=0)


def test_key_weights_of_packed_rows_that_a_finite_score_hides(device):
    (q, k, v), starts = randn(device, 3, 100, 2, 64), offsets(device, [30, 50])
    hidden = {"score_mod": lambda s, b, h, i, j: torch.where(b == 1, -1e9, s)}
    _, weights = at.flash_attn_varlen_func(
        q, k, v, starts, starts, 50, 50, return_key_weights=True, **hidden
    )
    torch.testing.assert_close(weights[:, 30:80], torch.ones(2, 50, device=device))
    assert not weights[:, 80:].any()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("term", [lambda s, j: j, lambda s, j: s + 200])
def test_the_gradient_of_a_factor_on_a_large_term(device, term, deterministic):
    def layer(q, k, v, factors):
        j = torch.arange(q.shape[2], device=q.device)
        s = (q @ k.mT / 8).to(factors.dtype)
        s = s + factors[:, None, None] * term(s, j)
        return s.masked_fill(j > j[:, None], -math.inf).softmax(-1).to(v.dtype) @ v

    def gradient(function, *inputs):
        factors = inputs[-1].requires_grad_()
        return torch.autograd.grad(function(*inputs), factors, upstream.to(inputs[0].dtype))[0]

    *inputs, upstream = torch.randn(4, 1, 4, 512, 64, device=device).bfloat16()
    inputs.append(2.0 ** -torch.arange(1, 5, device=device))
    want = gradient(layer, *(x.double() for x in inputs))
    got = gradient(at.fuse(layer, deterministic=deterministic), *inputs)
    assert (got - want).norm() < 2e-3 * want.norm()


def test_gradients_of_rows_that_a_captured_number_hides(device):
    def layer(q, k, v, low):
        i = torch.arange(q.shape[2], device=q.device)
        return (q @ k.mT / 8).masked_fill(i[:, None] >= 50, low).softmax(-1).to(v.dtype) @ v

    check_fused(layer, *randn(device, 3, 1, 2, 100, 64), -1e9)


def normalized(weight):
    def layer(q, k, v):
        i = torch.arange(k.shape[2], device=q.device)
        w = weight((q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)), i)
        return (w / w.sum(-1, keepdim=True)).to(v.dtype) @ v

    return layer


@pytest.mark.parametrize(
    "weight",
    [
        lambda s, i: s**4,
        lambda s, i: s**2 * 1e-12,
        lambda s, i: (s / 8).exp() * s**6,
        lambda s, i: (s / 8).softmax(-1) * (1e-9 * (1 + i % 3)),
    ],
)
def test_float16_weights_that_their_sum_brings_into_range(device, weight):
    inputs, layer = randn(device, 3, 1, 2, 200, 64, dtype=torch.float16), normalized(weight)
    assert_rows_near(at.fuse(layer)(*inputs), layer(*inputs.double()))
    check_fused(layer, *inputs)


@pytest.mark.parametrize(
    "score",
    [
        lambda s, d: s / torch.sqrt(1 + d.abs()),
        lambda s, d: s * (1 + d.abs()) ** -0.3 + 0.99 ** d.abs() + (d / 50) ** 3.0 / 9,
        lambda s, d: s + torch.sin(d * 7.3) + torch.cos(s) + torch.sin(d * 1e-5) * 1e3,
        lambda s, d: s + torch.floor(d / 3) % 2 + torch.floor(d.abs().sqrt()) % 2,
    ],
)
def test_costly_functions_in_a_score(device, score):
    def layer(q, k, v):
        i = torch.arange(q.shape[2], device=q.device)
        distance = (i[:, None] - i).to(torch.promote_types(q.dtype, torch.float32))
        return score(q @ k.mT / 8, distance).softmax(-1).to(v.dtype) @ v

    inputs = randn(device, 3, 1, 2, 150, 64, dtype=torch.float16)
    assert_rows_near(at.fuse(layer)(*inputs), layer(*inputs.double()))
    check_gradients(at.fuse(layer), layer, *inputs)
