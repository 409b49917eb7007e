"""A cast to 16 bits rounds as PyTorch's does, and costs nothing before a matmul or a result."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, random_inputs

from attnc.torch import flex_attention, fuse

HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])


def whole_inputs(device, length=40):
    """Their products are exact in float32, so a kernel rounds the very numbers that eager does."""
    return [(4 * x).round() / 4 for x in random_inputs(device, 1, 2, length, length, 16)]


def scores(q, k):
    return q.float() @ k.float().mT * 1.0123


def attend(s, v):
    return s.float().softmax(-1).to(v.dtype) @ v


def overwritten(s, half):
    low = torch.zeros_like(s, dtype=half)
    low += s
    return low


def assigned(s, half):
    low = torch.zeros_like(s, dtype=half)
    low[...] = s
    return low


ROUND_TRIPS = {
    "to": lambda s, half: s.to(half).float(),
    "promoted": lambda s, half: s.to(half),
    "through views": lambda s, half: s.mT.type(half)[None].clone()[0].mT.double().float(),
    "through exact ops": lambda s, half: -(s.to(half) * -2).float() / 2,
    "by the other type": lambda s, half: s.half().bfloat16().to(half),
    "in place": overwritten,
    "assigned": assigned,
    "copied": lambda s, half: torch.empty_like(s, dtype=half).copy_(s),
}


@HALVES
@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_what_rounding_takes_from_a_score(device, name, half):
    def layer(q, k, v):
        s = scores(q, k)
        return attend((s - ROUND_TRIPS[name](s, half)) / torch.finfo(half).eps, v)

    inputs = whole_inputs(device)
    assert_rows_near(fuse(layer)(*inputs), layer(*inputs))


NUMBERS = {
    "positions": lambda i, half: (i * 37).to(half).float() - i * 37,
    "arange": lambda i, half: torch.arange(4000, 4000 + len(i), dtype=half, device=i.device) % 7,
    "full": lambda i, half: (torch.full_like(i, 4099.0, dtype=half).float() - 4099) * i,
    "tensor": lambda i, half: (torch.tensor(4099.0, dtype=half).float() - 4099) * i,
    "compared": lambda i, half: 3.0 * ((i + 4096).to(half) == (i + 4097).to(half)),
    "floored": lambda i, half: (i + 0.9999).to(half).floor().float() % 3 * 2,
}


@HALVES
@pytest.mark.parametrize("name", NUMBERS)
def test_rounded_positions_and_numbers(device, name, half):
    def layer(q, k, v):
        return attend(scores(q, k) + NUMBERS[name](torch.arange(40, device=q.device), half), v)

    inputs = whole_inputs(device)
    assert_rows_near(fuse(layer)(*inputs), layer(*inputs))


def test_an_operand_in_two_parts(device):
    def layer(q, k, v):
        x = q.float() * 1.0123
        return attend((256 * (x - x.bfloat16())).bfloat16() @ k.mT, v)

    inputs = whole_inputs(device)
    assert_rows_near(fuse(layer)(*inputs), layer(*inputs))


def test_float16_overflows_and_rounded_weights_vanish(device):
    def layer(q, k):
        s = scores(q, k)
        return (s * 3e4).half().isinf().float().sum(-1), (s - 20).exp().half().float().sum(-1)

    q, k, _ = whole_inputs(device)
    for got, want in zip(fuse(layer)(q, k), layer(q, k), strict=True):
        torch.testing.assert_close(got, want, rtol=2e-3, atol=1e-7)


def test_a_mod_rounds(device):
    def mod(s, b, h, i, j):
        return 128 * (s - s.bfloat16().float())

    q, k, v = whole_inputs(device)
    got = flex_attention(q, k, v, mod, scale=1.0123)
    assert_rows_near(got, attend(mod(scores(q, k), *[None] * 4), v))


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_gradients_pass_through_rounded_and_masked_scores(device, fill):
    def layer(q, k, v):
        i = torch.arange(q.shape[2], device=q.device)
        s = scores(q, k) / 4 + torch.where(i <= i[:, None], 0, fill)
        return attend(s.bfloat16(), v)

    leaves = [x.requires_grad_() for x in whole_inputs(device, 150)]
    results = [f(*leaves) for f in (fuse(layer), layer)]
    upstream = torch.randn_like(results[0])
    got, want = ((x, *torch.autograd.grad(x, leaves, upstream)) for x in results)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).float().norm() < 2e-2 * theirs.float().norm()


def renormalized(s, v):
    weights = (s - s.amax(-1, keepdim=True)).exp().to(v.dtype)
    return weights @ v / weights.sum(-1, keepdim=True)


FREE = {
    "weights": attend,
    "dropped": lambda s, v: F.dropout(s.softmax(-1).to(v.dtype), 0.1) @ v,
    "differential": lambda s, v: (s.softmax(-1).bfloat16() - (2 * s).softmax(-1).bfloat16()) @ v,
    "renormalized": renormalized,
    "result": lambda s, v: (2 * attend(s, v).float()).to(v.dtype),
}


@pytest.mark.parametrize("name", FREE)
def test_a_matmul_or_a_store_does_the_rounding(name):
    def layer(q, k, v):
        return FREE[name](((q.float() / 3).to(q.dtype) @ k.mT).float(), v)

    assert "attn.round" not in str(fuse(layer).graph(*whole_inputs("cpu")))


def causal(like, fill):
    return torch.full((40, 40), fill, dtype=like.dtype, device=like.device).triu(1)


def padding(like):
    return torch.arange(40, device=like.device) < 20


def with_sink(s):
    s = s.masked_fill(padding(s)[:, None], -1e9)
    return torch.cat([s, torch.full_like(s[..., :1], -1e9)], -1).softmax(-1)[..., :-1]


FILLS = {
    "equal": lambda s: s.masked_fill(causal(s, -1e9) == -1e9, -math.inf).softmax(-1),
    "cast": lambda s: s.masked_fill(causal(s.float(), -1e4).to(s) <= -1e4, -math.inf).softmax(-1),
    "tensor": lambda s: s.masked_fill(causal(s, -1e4) <= torch.tensor(-1e4), -math.inf).softmax(-1),
    "filled": lambda s: (s + causal(s, -1e9).masked_fill(padding(s), -1e9)).softmax(-1),
    "multiplied": lambda s: (s + causal(s, -1e9) + padding(s).to(s) * -1e9).softmax(-1),
    "sink": with_sink,
}


@pytest.mark.parametrize("name", FILLS)
def test_equal_fills_stay_equal(device, name):
    def layer(q, k, v):
        return FILLS[name](q @ k.mT / 4) @ v

    inputs = whole_inputs(device)
    torch.testing.assert_close(fuse(layer)(*inputs), layer(*inputs), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("keys", [256, 31])
def test_top_k_of_rounded_scores_takes_k_of_those_that_tie(device, keys):
    def layer(q, k, v):
        s = scores(q, k).bfloat16()
        return torch.zeros_like(s).scatter(-1, s.topk(k.shape[2] // 32).indices, 1.0) @ v

    q, k, v = random_inputs(device, 1, 2, 64, keys, 16)
    assert fuse(layer)(q, k, torch.ones_like(v)).eq(keys // 32).all()


def test_a_shift_and_a_greatest_score_under_a_cast_train(device):
    def layer(q, k, v):
        s = scores(q, k)
        shifted = (s - s.amax(-1, keepdim=True)).bfloat16()
        return shifted.softmax(-1) @ v, s.detach().amax((0, 2, 3)).bfloat16()

    leaves = [x.requires_grad_() for x in whole_inputs(device)]
    results = [f(*leaves) for f in (fuse(layer), layer)]
    got, want = ((*x, *torch.autograd.grad(x[0].square().sum(), leaves)) for x in results)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).float().norm() < 3e-2 * theirs.float().norm()


def test_a_mask_under_a_cast_still_skips_tiles():
    def layer(half, q, k, v):
        i = torch.arange(q.shape[2])
        s = (scores(q, k) + torch.where(i <= i[:, None], 0, -math.inf)).to(half)
        return attend(s, v)

    def skipped(half):
        report = fuse(layer).explain(half, *whole_inputs("cpu", 1024))
        return re.findall(r"\d+ are hidden and skipped", report)

    assert skipped(torch.bfloat16) == skipped(torch.float32) != []
