"""Scores that come from several products, as relative positions do."""

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn
from gradient_checks import check_fused
from torch.utils._python_dispatch import TorchDispatchMode
from variant_checks import Work

import attnc.torch as at


def distances(q, k):
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return (j - i[:, None]).clamp(-4, 4) + 4


def shaw(q, k, v, table):
    relative = torch.einsum("bhid,ijd->bhij", q, F.embedding(distances(q, k), table[:9]))
    return ((relative + q @ k.mT) / 4).softmax(-1) @ v


def shaw_by_gather(q, k, v, table):
    q = q.clone()
    q *= 0.25
    s = q @ k.mT
    return (s + (q @ table[:9].T).gather(-1, distances(q, k).expand(s.shape))).softmax(-1) @ v


def music(q, k, v, table):
    """Its table's product with the keys too, and the products multiplied."""
    at_distance = table[distances(q, k)]
    by_key = torch.einsum("bhjd,ijd->bhij", k, at_distance)
    s = q @ k.mT * (torch.einsum("bhid,ijd->bhij", q, at_distance) / 8).sigmoid() + by_key / 2
    return (s / 4).softmax(-1) @ v


def transformer_xl(q, k, v, table):
    batch, heads, length, _ = q.shape
    shifted = F.pad((q + table[-1]) @ table[: 2 * length - 1].T, (1, 0))
    shifted = shifted.view(batch, heads, 2 * length, length)[:, :, 1:]
    shifted = shifted.reshape(batch, heads, length, 2 * length - 1)[..., :length]
    return (((q + table[-2]) @ k.mT + shifted) / 8).softmax(-1) @ v


def sam(q, k, v, table):
    height, width = 4, q.shape[2] // 4
    rows, columns = (torch.arange(n, device=q.device) for n in (height, width))
    grid = q.reshape(-1, height, width, 16)
    down = torch.einsum("bhwc,hkc->bhwk", grid, table[rows[:, None] - rows + height])
    across = torch.einsum("bhwc,wkc->bhwk", grid, table[columns[:, None] - columns + 3 * width])
    s = (q @ k.mT).view(-1, height, width, height, width) + down[..., None] + across[..., None, :]
    return (s.view(*q.shape[:3], -1) / 6).softmax(-1) @ v


def as_a_mask(q, k, v, table):
    bias = (q @ table[:9].T / 4).gather(-1, distances(q, k).expand(*q.shape[:2], -1, -1))
    return F.scaled_dot_product_attention(q, k, v, bias)


LAYERS = [shaw, shaw_by_gather, music, transformer_xl, sam, as_a_mask]


def inputs(device, length=20):
    return *randn(device, 3, 2, 3, length, 16), randn(device, 64, 16)


@pytest.mark.parametrize("function", LAYERS)
def test_results_and_gradients_at_two_lengths(device, function):
    fused = at.fuse(function)
    for length in 20, 28:
        errors = fused.check(*(x.requires_grad_() for x in inputs(device, length)))
        assert len(errors) == 5 and max(errors.values()) < 0.03
    check_fused(function, *inputs(device), of=(0, 1, 2))


@pytest.mark.parametrize("function", [shaw, shaw_by_gather, transformer_xl])
def test_another_length_costs_no_trace(function, monkeypatch):
    fused, work = at.fuse(function), Work(monkeypatch)
    for length in 20, 28:
        fused(*inputs("cpu", length))
    assert (work.traces, work.compiles) == (1, 1)


def test_the_product_that_top_k_ranks_stays_though_it_comes_second():
    def layer(q, k, v, a, b):
        scores, ranked = q @ k.mT / 4, a @ b.mT
        kept = torch.zeros_like(ranked, dtype=torch.bool).scatter(-1, ranked.topk(8).indices, True)
        return scores.masked_fill(~kept, -torch.inf).softmax(-1) @ v

    given = torch.randn(5, 1, 2, 80, 16, generator=torch.Generator().manual_seed(0)).half()
    got = at.fuse(layer)(*given)
    torch.testing.assert_close(got.float(), layer(*given.float()), atol=0.02, rtol=0.02)


class Largest(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.count = max(self.count, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("function", [shaw_by_gather, sam])
def test_no_tensor_has_the_scores_size(function):
    given = [x.clone().requires_grad_() for x in inputs("cpu", 60)]
    with Largest() as largest:
        at.fuse(function)(*given).sum().backward()
    assert largest.count == given[0].numel()


@pytest.mark.parametrize("function", LAYERS)
def test_the_back_end_takes_them(function):
    torch.compiler.reset()
    options = {"backend": "aot_eager", "strict": True}
    fast = torch.compile(function, backend="attnc", options=options, fullgraph=True)
    given, found = [x.clone().requires_grad_() for x in inputs("cpu")], []
    at.compile_report(clear=True)
    for out in fast(*given), function(*(x.float() for x in given)):
        found.append([out, *torch.autograd.grad(out.float().sin().sum(), given)])
    for got, want in zip(*found, strict=True):
        assert (got - want).norm() < 0.02 * want.norm()
    assert len(at.compile_report()) == 1
