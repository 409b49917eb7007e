"""Gradients of learned tables, and of groups of heads."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn, random_inputs, sdpa
from gradient_checks import attend, check_fused, check_gradients
from variant_checks import flex_scores

import attnc.torch as at
from attnc.torch._eager import autograd

either_order = pytest.mark.parametrize("deterministic", [False, True])


def operands(device, dtype=torch.float16):
    return random_inputs(device, 2, 2, 37, 70, 16, dtype)


def distance(s):
    i, j = (torch.arange(n, device=s.device) for n in s.shape[-2:])
    return j - i[:, None]


def bias(q, k, v, table):
    s = q @ k.mT / 4
    return (s + table[:, distance(s).clamp(-8, 8) + 8]).softmax(-1) @ v


def read_twice(q, k, v, table):
    s = q @ k.mT / 4
    s = s * table[:, 0, None, None] + table[:, distance(s).abs().clamp(max=16)]
    return s.masked_fill(distance(s) > 20, -math.inf).softmax(-1) @ v


def slopes(q, k, v, slope):
    s = q @ k.mT / 4
    return (s - slope[:, None, None] * distance(s).abs() / 16).softmax(-1) @ v


def sinks(q, k, v, sink):
    s = q @ k.mT / 4
    extra = sink.view(1, -1, 1, 1).expand(*s.shape[:-1], 1) + 3
    return torch.cat((s, extra), -1).softmax(-1)[..., :-1] @ v


def temperature(q, k, v, heat):
    return (q @ k.mT * heat / 4).softmax(-1) @ v


def norms(q, k, v, weight):
    q, k = (F.rms_norm(x, (16,), weight, 1e-6) for x in (q, k))
    return (q @ k.mT / 4).softmax(-1) @ v


def gated(q, k, v, gate):
    return (q @ k.mT / 4).softmax(-1) @ v * gate.sigmoid()


def weighed_keys(q, k, v, weight):
    return ((q @ k.mT / 4).softmax(-1) * weight) @ v


TABLES = [
    (read_twice, (2, 17)),
    (slopes, (2,)),
    (sinks, (2,)),
    (temperature, ()),
    (temperature, (2, 1, 1)),
    (norms, (16,)),
    (gated, (2, 1, 16)),
    (gated, (2, 1, 37, 1)),
    (weighed_keys, (70,)),
]


@either_order
@pytest.mark.parametrize(("function", "shape"), TABLES, ids=lambda x: getattr(x, "__name__", None))
def test_tables(function, shape, deterministic):
    check_fused(function, *operands("cpu"), torch.rand(shape) + 0.5, deterministic=deterministic)


@either_order
def test_a_bias_table(device, deterministic):
    qkv = random_inputs(device, 2, 2, 150, 170, 64, torch.float16)
    check_fused(bias, *qkv, torch.randn(2, 17, device=device), deterministic=deterministic)


@either_order
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_table_of_16_bits(dtype, deterministic):
    table = randn("cpu", 2, 17, dtype=dtype)
    check_fused(bias, *operands("cpu", dtype), table, deterministic=deterministic)


@either_order
@pytest.mark.parametrize("shape", [(2, 2, 37, 70), (37, 70), (2, 1, 1, 70)], ids=str)
def test_attn_mask(shape, deterministic):
    mask = randn("cpu", *shape, dtype=torch.float16)
    mask[..., 5:9] = -math.inf
    *_, gradient = check_gradients(
        lambda *x: sdpa(*x, deterministic=deterministic),
        F.scaled_dot_product_attention,
        *operands("cpu"),
        mask,
    )
    assert not gradient[..., 5:9].any()


def test_an_expanded_attn_mask():
    check_gradients(
        lambda q, k, v, mask: sdpa(q, k, v, mask.expand(2, 2, -1, -1)),
        F.scaled_dot_product_attention,
        *operands("cpu"),
        torch.randn(37, 70),
    )


@either_order
@pytest.mark.parametrize(("group", "by_head"), [(4, True), (7, False), (7, True), (16, False)])
def test_groups_of_heads(group, by_head, deterministic):
    def mask(b, h, i, j):
        return j <= i + (3 * h if by_head else 9)

    def mods(table):
        return lambda s, b, h, i, j: s + table[h, j % 5], mask

    def ours(q, k, v, table):
        options = {"mask_mod": mask, "enable_gqa": True, "deterministic": deterministic}
        return at.flex_attention(q, k, v, mods(table)[0], **options)

    check_gradients(
        ours,
        lambda q, k, v, table: attend(flex_scores(q, k, *mods(table)), v),
        *(randn("cpu", 1, *x) for x in ((2 * group, 21, 16), (2, 67, 16), (2, 67, 40))),
        torch.randn(2 * group, 5),
    )


def test_deterministic_reaches_the_backward_pass(monkeypatch):
    asked, compile_backward = [], autograd.compile_backward

    def noted(graph, names, deterministic, place):
        asked.append(deterministic)
        return compile_backward(graph, names, deterministic, place)

    monkeypatch.setattr(autograd, "compile_backward", noted)
    q = randn("cpu", 1, 3, 3, 16).requires_grad_()
    ends, mask = torch.tensor([0, 3], dtype=torch.int32), torch.eye(3, dtype=torch.bool)
    kv, qkv = (torch.stack([q] * n, 2) for n in (2, 3))
    lengths = ends, ends, 3, 3

    def nested(inner):
        return at.fuse(lambda q: inner(q))(q)

    for call in (
        lambda **x: sdpa(q, q, q, **x),
        lambda **x: sdpa(q, q, q, mask, **x),
        lambda **x: at.flex_attention(q, q, q, **x),
        lambda **x: at.fuse(**x)(lambda q: q @ q.mT @ q)(q),
        lambda **x: nested(at.fuse(lambda q: q @ q.mT @ q, **x)),
        lambda **x: nested(lambda q: sdpa(q, q, q, **x)),
        lambda **x: nested(lambda q: at.flex_attention(q, q, q, **x)),
        lambda **x: at.flash_attn_func(q, q, q, **x),
        lambda **x: at.flash_attn_kvpacked_func(q, kv, **x),
        lambda **x: at.flash_attn_qkvpacked_func(qkv, **x),
        lambda **x: at.flash_attn_varlen_func(q[0], q[0], q[0], *lengths, **x),
        lambda **x: at.flash_attn_varlen_kvpacked_func(q[0], kv[0], *lengths, **x),
        lambda **x: at.flash_attn_varlen_qkvpacked_func(qkv[0], ends, 3, **x),
    ):
        asked.clear()
        for options in {}, {"deterministic": True}:
            call(**options).sum().backward()
        assert asked == [False, True]


def test_a_tables_gradient_repeats_bit_for_bit(cuda):
    given = [*random_inputs(cuda, 2, 2, 150, 170, 64, torch.float16), torch.randn(2, 17).cuda()]
    out = at.fuse(bias, deterministic=True)(*(x.requires_grad_() for x in given))
    upstream = torch.randn_like(out)
    first, *others = (torch.autograd.grad(out, given, upstream, True) for _ in range(5))
    assert all(all(map(torch.equal, first, run)) for run in others)
