"""detach() and no_grad() in a fused function or a mod, and the greatest scores while training."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn
from gradient_checks import check_fused, check_gradients
from torch.func import grad, vmap
from torch.nn.attention import flex_attention as pytorchs
from variant_checks import Work

import attnc.torch as at


def scores(q, k):
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return (q @ k.mT / 4).masked_fill(j > i[:, None] + 5, -math.inf)


def inputs(device, batch=2):
    return [randn(device, batch, 3, length, 16) for length in (21, 26, 26)]


def stabilized(q, k, v):
    s = scores(q, k)
    p = (s - s.amax(-1, keepdim=True).detach()).exp()
    return (p / p.sum(-1, keepdim=True)) @ v


def fixed_total(q, k, v):
    s = scores(q, k)
    with torch.no_grad():
        total = s.logsumexp(-1, keepdim=True)
    return (s - total).exp() @ v


def straight_through(q, k, v):
    s = q @ k.mT / 4
    return (s + (s.tanh() - s).detach()).softmax(-1) @ v


def straight_through_weights(q, k, v):
    s = scores(q, k)
    p = s.softmax(-1)
    return p @ v + (2 * s).softmax(-1).detach() @ v - p.detach() @ v


def teacher(q, k, v):
    p = scores(q, k).softmax(-1)
    with torch.no_grad():
        fixed = F.scaled_dot_product_attention(q, v, k)
    return (p @ v) * fixed + p.detach() @ k


def scaled_by_norms(q, k, v):
    return scores(q / q.norm(dim=-1, keepdim=True).data * 4, k).softmax(-1) @ (v * v.detach())


def same_tensor(q, k, v):
    with torch.no_grad():
        q, k = q.to(q.dtype), k.flatten(3)  # each is its own operand
    return scores(q, k).softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [
        stabilized,
        fixed_total,
        straight_through,
        straight_through_weights,
        teacher,
        scaled_by_norms,
        same_tensor,
    ],
)
def test_gradients_are_eager_pytorchs(device, function):
    check_fused(function, *inputs(device))


def test_a_detached_product_is_not_computed_twice():
    given = [x.requires_grad_() for x in inputs("cpu")]
    for function in stabilized, straight_through:
        assert at.fuse(function).graph(*given).count("transpose_b") == 1


def test_a_tensor_that_is_only_read_detached_gets_no_gradient(device, monkeypatch):
    fused = at.fuse(lambda q, k, v: scores(q, k.detach()).softmax(-1) @ v)
    (q, k, v), work = inputs(device), Work(monkeypatch)
    before = fused(q, k, v)
    assert not fused(q, k.requires_grad_(), v).requires_grad
    out = fused(q.requires_grad_(), k, v)
    out.sum().backward()
    assert out.equal(before) and q.grad.any() and k.grad is None
    traces = work.traces
    assert fused(q, k, v).requires_grad and work.traces == traces


def test_under_a_transform_that_hides_what_needs_a_gradient():
    def loss(function, q):
        return vmap(function, (0, None, None))(q[None], k, v).float().sin().sum()

    (q, k, v), fused = inputs("cpu"), at.fuse(fixed_total)
    fused(q, k, v)
    got, want = (grad(loss, 1)(function, q) for function in (fused, fixed_total))
    assert (got - want).norm() < 0.03 * want.norm()


def test_mods(device):
    def mod(table):
        return lambda s, b, h, i, j: s * table[h].detach() + (s * table[h]).tanh() - s.data.sin()

    def eager(q, k, v, table):
        heads = torch.arange(3, device=device)[:, None, None]
        return mod(table)(q @ k.mT / 4, None, heads, None, None).softmax(-1) @ v

    def flash(q, k, v, table):
        given = (x.transpose(1, 2) for x in (q, k, v))
        return at.flash_attn_func(*given, score_mod=mod(table)).transpose(1, 2)

    for ours in flash, lambda q, k, v, table: at.flex_attention(q, k, v, mod(table)):
        check_gradients(ours, eager, *inputs(device), torch.rand(3, device=device) / 2 + 0.5)


MAXIMA = {
    "row": lambda s: s.detach().amax(-1),
    "head": lambda s: s.amax((0, 2, 3)).detach(),
    "kept": lambda s: s.detach().float().amax((-2, -1), keepdim=True),
    "twice": lambda s: s.detach().max(-1).values.max(-1).values,
    "flat": lambda s: s.detach().flatten(2).amax(2),
    "all": lambda s: s.detach().max(),
}


def clipping(maximum):
    def layer(q, k, v):
        s = scores(q, k)
        return s.softmax(-1) @ v, maximum(s)

    return layer


def assert_like_eager(ours, eager, given):
    found = []
    for function, dtype in (ours, given[0].dtype), (eager, torch.float32):
        leaves = [x.to(dtype).detach().requires_grad_() for x in given]
        out, top = function(*leaves)
        assert not top.requires_grad
        found.append([top, out, *torch.autograd.grad(out.float().sin().sum(), leaves)])
    torch.testing.assert_close(*found, atol=0.04, rtol=0.02, check_dtype=False)


@pytest.mark.parametrize("name", MAXIMA)
def test_the_greatest_scores_while_training(device, name):
    layer = clipping(MAXIMA[name])
    for batch in 2, 1:
        assert_like_eager(at.fuse(layer), layer, inputs(device, batch))


def test_the_greatest_scores_cost_no_second_product():
    def kernels(layer):
        return at.fuse(layer).explain(*inputs("cpu")).count("Chosen from")

    assert kernels(clipping(MAXIMA["row"])) == kernels(lambda q, k, v: scores(q, k).softmax(-1) @ v)


@pytest.mark.skipif(not hasattr(pytorchs, "AuxRequest"), reason="needs a later PyTorch")
def test_flex_attentions_max_scores(device):
    def ours(q, k, v):
        request = pytorchs.AuxRequest(max_scores=True)
        out, aux = at.flex_attention(
            q, k, v, mask_mod=lambda b, h, i, j: j <= i + 5, return_aux=request
        )
        return out, aux.max_scores

    for function in ours, torch.compile(ours, backend="aot_eager", fullgraph=True):
        assert_like_eager(function, clipping(MAXIMA["row"]), inputs(device))


def test_a_heads_maximum_under_torch_compile():
    layer = clipping(MAXIMA["head"])
    fused = at.fuse(layer)
    compiled = torch.compile(lambda *x: fused(*x), backend="aot_eager", fullgraph=True)
    assert_like_eager(compiled, layer, inputs("cpu"))
