"""Corners in which a trace gives what eager PyTorch gives, or else is loud."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, random_inputs
from program_checks import Programs, attend, check_program
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from variant_checks import check_flex, check_fused, exact

import attnc
from attnc.torch import flash_attn_func, flex_attention, fuse
from attnc.torch._trace import cache
from attnc.torch.distributed._mods import listed

N = 24
TIMES = 1.7e9 + 5 * torch.arange(N).double()
PROGRAMS = Programs()
program = PROGRAMS.add


@pytest.fixture
def qkv():
    return random_inputs("cpu", 1, 2, N, N, 16)


def biased(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1).to(v.dtype) @ v


def by_hand(q, k, v, bias):
    s = q @ k.mT / 4 + bias
    p = (s - s.amax(-1, keepdim=True)).exp()
    return (p.to(v.dtype) @ v / p.sum(-1, keepdim=True)).to(v.dtype)


def by_flash(q, k, v, bias):
    operands = (x.transpose(1, 2) for x in (q, k, v))
    return flash_attn_func(*operands, score_mod=lambda s, b, h, i, j: s + bias[i, j]).transpose(
        1, 2
    )


def nan_rows(x):
    return x.isnan().any(-1).flatten(0, -2).any(0).nonzero().flatten().tolist()


WAYS = {
    "fuse": fuse(biased),
    "by hand": fuse(by_hand),
    "flex": lambda q, k, v, t: flex_attention(q, k, v, lambda s, b, h, i, j: s + t[i, j]),
    "flash": by_flash,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_float64_bias_far_below_zero_is_no_mask(qkv, way):
    bias = torch.randn(N, N).double()
    bias[3] = -TIMES
    assert nan_rows(WAYS[way](*qkv, bias)) == [3]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("low", [-1e9, -1e12, -1e30, torch.finfo(torch.float64).min, -math.inf])
def test_a_float64_mask(qkv, way, low):
    mask = torch.full((N, N), low, dtype=torch.float64).triu(1)
    assert_rows_near(WAYS[way](*qkv, mask), biased(*map(exact, qkv), mask))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("low", [-1e300, torch.finfo(torch.float64).min])
def test_a_row_under_a_finite_float64_mask_is_the_mean_of_the_values(qkv, way, low):
    mask = torch.full((N, N), -math.inf, dtype=torch.float64).triu(1)
    mask[3] = low
    assert_rows_near(WAYS[way](*qkv, mask), biased(*map(exact, qkv), mask))


def test_a_row_filled_with_a_finite_float64_is_the_mean_of_the_values(qkv):
    def function(q, k, v, hidden, low):
        return biased(q, k, v, torch.zeros(N, N, dtype=torch.float64).masked_fill(hidden, low))

    fused, hidden = fuse(function), torch.ones(N, N, dtype=torch.bool).triu(1)
    hidden[3] = True
    for low in -5.0, torch.finfo(torch.float64).min:
        assert_rows_near(fused(*qkv, hidden, low), function(*map(exact, qkv), hidden, low))


ROUNDED = {
    "widened": lambda t: t.float().double() > 2**30,
    "there and back": lambda t: t.double().float().double() > 2**30,
    "promoted": lambda t: t.float() > (t * 0 + 2**30).double(),
    "difference": lambda t: t.float().double() - 2**30 > 0,
}


@pytest.mark.parametrize("name", ROUNDED)
def test_integers_that_float32_has_rounded_are_not_taken_as_exact(qkv, name):
    fused = fuse(lambda q, k, v, t: biased(q, k, v, ROUNDED[name](t) * 3.0))
    with pytest.raises(attnc.UnsupportedError, match="kernels compute in float32"):
        fused(*qkv, 2**30 - 8 + torch.arange(N))


def test_positions_pass_through_float32_unchanged(qkv):
    def function(q, k, v):
        return biased(q, k, v, (torch.arange(k.shape[2]).float().double() > 7.5) * 3.0)

    assert_rows_near(fuse(function)(*qkv), function(*map(exact, qkv)))


@pytest.mark.parametrize("way", ["fuse", "flex", "flash"])
def test_gradients_under_a_float64_mask(qkv, way):
    mask = torch.full((N, N), -1e9, dtype=torch.float64).triu(1)
    found = []
    for function, operands in (WAYS[way], qkv), (biased, map(exact, qkv)):
        leaves = [x.detach().requires_grad_() for x in operands]
        grads = torch.autograd.grad(function(*leaves, mask).float().square().sum(), leaves)
        found.append(torch.stack(grads).double())
    assert (found[0] - found[1]).norm() < 2e-2 * found[1].norm()


LOGARITHMS = {
    "tiny": (torch.log, 10 ** -(50 + torch.arange(N).double() / 4)),
    "near one": (lambda p: torch.log1p(-p), 1 - 1e-9 * (1 + torch.arange(N).double())),
    "ratio": (lambda t: (t[:, None] / t).log() * 3e7, TIMES),
    "whole ratio": (lambda t: (t[:, None].double() / t).log2() * 3e7, TIMES.long()),
    "floor": (lambda x: x.double().clamp(min=1e-50).log10() / 50, torch.arange(N) % 2.0),
}


@pytest.mark.parametrize("name", LOGARITHMS)
def test_a_logarithm_that_needs_float64_is_refused(qkv, name):
    bias, table = LOGARITHMS[name]
    with pytest.raises(attnc.UnsupportedError, match=r"eager\.py:\d+: log\w*: .* float64"):
        fuse(lambda q, k, v, t: biased(q, k, v, bias(t)))(*qkv, table)
    check_fused(biased, *qkv, bias(table))


@pytest.mark.parametrize(
    "bias",
    [
        lambda t: -(t[:, None] - t).abs().log1p(),
        lambda t: ((1 + torch.arange(N).double()) / 3).log(),
    ],
)
def test_logarithms_that_float32_can_take(qkv, bias):
    check_fused(lambda q, k, v, t: biased(q, k, v, bias(t)), *qkv, TIMES)


@pytest.mark.parametrize(
    "divide",
    [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")],
)
def test_a_zero_divisor_in_a_tensor(qkv, divide, monkeypatch):
    def layer(q, k, v, t):
        return biased(q, k, v, divide(torch.arange(N), t[:, None]) / 4)

    def mask(b, h, i, j):
        return (divide(j, divisors[i]) == 0) | (i == j)

    divisors = 2 + torch.arange(N) % 5
    check_fused(layer, *qkv, divisors)
    check_flex(*qkv, mask_mod=mask)
    divisors[7] = 0
    assert nan_rows(fuse(layer)(*qkv, divisors)) == [7]
    assert nan_rows(flex_attention(*qkv, mask_mod=mask)) == [7]
    monkeypatch.setattr(cache, "ALWAYS_CHECKS", True)
    with pytest.raises(attnc.InvalidArgumentError, match="divides an integer by zero"):
        fuse(layer)(*qkv, divisors)


def test_divisors_that_the_host_can_judge(qkv):
    with pytest.raises(attnc.InvalidArgumentError, match="divides an integer by zero"):
        flex_attention(*qkv, lambda s, b, h, i, j: s + i % j)
    safe = fuse(lambda q, k, v, t: biased(q, k, v, t % t.clamp(min=1) + 9 // (1 + torch.arange(N))))
    assert "nan_if" not in safe.graph(*qkv, torch.arange(N))


@pytest.mark.parametrize(
    "name, at, wrong",
    [
        ("kv_indices", (1, 0), 77),
        ("kv_indices", (1, 0), -1),
        ("full_kv_indices", (1, 0), 3),
        ("full_kv_indices", (1, 0), 1),
        ("kv_num_blocks", (1,), 77),
        ("kv_num_blocks", (1,), -1),
    ],
)
def test_a_corrupt_block_mask(device, name, at, wrong):
    operands = random_inputs(device, 1, 1, 48, 48, 16)
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 48, 48, device, 16)
    want = flex_attention(*operands, block_mask=blocks)
    getattr(blocks, name)[0, 0][at] = wrong
    score_mod, mask_mod = listed(blocks, None, operands[0].shape, operands[1].shape)
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    for got in (
        flex_attention(*operands, block_mask=blocks),
        flex_attention(*operands, score_mod, mask_mod=mask_mod),
        compiled(*operands, block_mask=blocks),
    ):
        assert nan_rows(got) == list(range(16, 32))
        assert_rows_near(got[:, :, 32:], exact(want[:, :, 32:]))


def test_a_tensor_of_no_axes_gives_a_view(qkv):
    def layer(q, k, v, at):
        bias = torch.zeros(N, N)
        bias[at].add_(torch.arange(N))
        return biased(q, k, v, bias)

    with pytest.raises(attnc.UnsupportedError, match="add: assignment at tensor indices"):
        fuse(layer)(*qkv, torch.tensor(3))
    check_fused(layer, *qkv, torch.tensor([3]))
    table = torch.rand(N)
    got = flex_attention(*qkv, lambda s, b, h, i, j: s + table[j].mul_(2))
    assert_rows_near(got, biased(*map(exact, qkv), 2 * table))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
@pytest.mark.parametrize("number", [-1, 5, 260, 2**16 + 7, 300.0, torch.tensor(263)])
def test_narrow_integers_and_numbers_beyond_them(qkv, dtype, number):
    def layer(q, k, v, t, n):
        return biased(q, k, v, 2.0 * (t > n) - 3.0 * (t == n) + (t % n).float() / 8)

    check_fused(layer, *qkv, torch.arange(N).to(dtype), number)


@program
def contiguity(fuse, q, k, v):
    for make in (
        lambda x: x.mT,
        lambda x: x.mT.mT,
        lambda x: x[:, :1],
        lambda x: x[..., : x.shape[-1] // 2],
        lambda x: x.chunk(2, -1)[1],
        lambda x: x.mT.contiguous(),
        lambda x: x.transpose(1, 2).flatten(2),
        lambda x: (x.contiguous() * 2).transpose(1, 2),
        lambda x: (x @ x.mT).float().exp(),
    ):
        function = fuse(
            lambda q, k, v, make=make: attend(q, k, v, 0.1 if make(q).is_contiguous() else 0.9)
        )
        yield from (function(x, k, v) for x in (q, q.mT.contiguous().mT))


def test_strides_that_are_not_known_are_refused(qkv):
    with pytest.raises(attnc.UnsupportedError, match="is_contiguous: the strides"):
        fuse(lambda q, k, v: attend(q, k, v, 0.1 + (q.mT * 2).is_contiguous()))(*qkv)


@program
def patched_functions(fuse, *qkv):
    layer, gain = nn.Softmax(-1), [1.0]
    for module, function in (
        (F, lambda q, k, v: F.softmax(q @ k.mT / 4, -1) @ v),
        (F, lambda q, k, v: torch.nn.functional.softmax(q @ k.mT / 4, -1) @ v),
        (F, lambda q, k, v: layer(q @ k.mT / 4) @ v),
        (torch, lambda q, k, v: torch.softmax(q @ k.mT / 4, -1) @ v),
    ):
        fused = fuse(function)
        yield fused(*qkv)
        with mock.patch.object(module, "softmax", lambda x, *_, **__: (x * gain[0]).sigmoid()):
            for gain[0] in 1.0, 2.0:
                yield fused(*qkv)
        yield fused(*qkv)


@program
def wrapping_the_forward_of_an_instance(fuse, *qkv):
    original = nn.Identity()
    original.forward = attend
    module = fuse(original)
    inner = module.forward
    module.forward = lambda *args: inner(*args) * 2
    yield from (module(*qkv), original(*qkv), copy.deepcopy(module)(*qkv))
    module.forward = inner
    yield module(*qkv)
    module.forward = lambda *args: attend(*args, 0.9)
    yield module(*qkv)
    del module.forward
    yield "forward" in vars(original)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check_program(PROGRAMS[name])


def test_a_high_power_of_a_float64_table():
    def decayed(q, k, v, rate, t):
        return ((q @ k.mT / 8).softmax(-1) * rate ** (t[:, None] - t).abs()).to(v.dtype) @ v

    inputs, t = torch.randn(3, 1, 2, 16, 16).bfloat16(), torch.arange(16) * 10**7
    with pytest.raises(attnc.UnsupportedError, match="power of these float64"):
        fuse(decayed)(*inputs, torch.tensor([1 - 1e-8], dtype=torch.float64), t)
    rate = torch.tensor([1 - 2**-23])
    assert_rows_near(fuse(decayed)(*inputs, rate, t), decayed(*inputs.double(), rate.double(), t))
