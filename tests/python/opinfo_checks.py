"""Runs one call of a PyTorch op inside a fused function, and holds it to eager PyTorch."""

import collections
import dataclasses
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import attnc
from attnc.torch import fuse

TOLERANCE = {torch.float32: 2e-4, torch.float64: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
_ANCHOR = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16)


@dataclasses.dataclass(eq=False)
class Case:
    function: object
    args: tuple
    kwargs: dict = dataclasses.field(default_factory=dict)
    is_product: bool = False  # its result may be scores, which only a sum along the keys brings out

    def __str__(self):
        def short(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        return f"{tree_map(short, self.args)} {tree_map(short, self.kwargs)}"


def _tensors(result):
    """Of what `topk` and its like give, only the values can be fused."""
    if hasattr(result, "indices") and not isinstance(result, torch.Tensor):
        return [result.values]
    return list(result) if isinstance(result, tuple | list) else [result]


def _as_floats(x, is_product):
    """What a kernel can return, with every bit of an integer."""
    if x.dtype.is_floating_point:
        if is_product and x.ndim > 1:
            return [(x.float() * (1 + torch.arange(x.shape[-1]) % 3)).sum(-1)]
        return [x.float()]
    if x.dtype == torch.bool:
        return [x.float()]
    return [((x.long() >> place) & (2**22 - 1)).float() for place in (0, 22, 44)]


def _fused(case, args, kwargs, described):
    function, is_product = case.function, case.is_product

    def beside_attention(anchor, args, kwargs):
        results = _tensors(function(*args, **kwargs))
        assert len(results) == len(described)
        for x, (dtype, shape) in zip(results, described, strict=True):
            assert (x.dtype, tuple(x.shape)) == (dtype, shape), f"{x} isn't {dtype} {shape}"
        floats = [part for x in results for part in _as_floats(x, is_product)]
        return (anchor @ anchor.mT).amax(-1), floats

    return fuse(beside_attention)(_ANCHOR, args, kwargs)[1]


def _assert_close(got, want, tolerance):
    """A 16-bit sum is as exact as its terms, so there the largest element sets the scale."""
    got, want = got.detach().to_dense().float(), want.detach().to_dense().float()
    largest = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    scale = max(largest if tolerance > 1e-3 else min(largest, 10), 1)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _copies(case, trains, widens=False):
    def copy(x):
        if not isinstance(x, torch.Tensor):
            return x
        own = x.float() if widens and x.dtype == torch.bfloat16 else x
        return own.detach().requires_grad_(trains and x.requires_grad)

    return tree_map(copy, case.args), tree_map(copy, case.kwargs)


def _gradients(floats, inputs):
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    terms = [(x * torch.randn(x.shape, generator=generator)).sum() for x in floats]
    if not any(term.requires_grad for term in terms):
        return [torch.zeros_like(x) for x in leaves]
    return torch.autograd.grad(sum(terms), leaves, materialize_grads=True)


def _eager(case, trains, widens=False):
    inputs = _copies(case, trains, widens)
    results = _tensors(case.function(*inputs[0], **inputs[1]))
    floats = [part for x in results for part in _as_floats(x, case.is_product)]
    return results, floats, _gradients(floats, inputs) if trains else ()


def _check(case, trains):
    try:
        results, *wanted = _eager(case, trains)
    except (RuntimeError, TypeError, IndexError, ValueError):
        return "not eager"
    inputs = _copies(case, trains)
    try:
        got = _fused(case, *inputs, [(x.dtype, tuple(x.shape)) for x in results])
        found = _gradients(got, inputs) if trains else ()
    except attnc.Error:
        return "refused"
    given = [x for x in (*tree_leaves(inputs), *results) if isinstance(x, torch.Tensor)]
    tolerance = max((TOLERANCE.get(x.dtype, 0) for x in given), default=0)
    is_exact = not any(x.dtype.is_floating_point for x in results)

    def compare(floats, slopes):
        for ours, theirs in zip(got, floats, strict=True):
            _assert_close(ours, theirs, 0 if is_exact else tolerance)
        for ours, theirs in zip(found, map(torch.Tensor.to_dense, slopes), strict=True):
            # Where PyTorch has no number for a slope, any will do.
            _assert_close(ours.float().where(theirs.isfinite(), theirs), theirs, 2 * tolerance)

    try:
        compare(*wanted)
    except AssertionError:  # a kernel doesn't round its steps to 16 bits
        compare(*_eager(case, trains, widens=True)[1:])
    return "right"


def check(case):
    """Counts its passes as right or refused, and raises if one is wrong."""
    tensors = [x for x in tree_leaves((case.args, case.kwargs)) if isinstance(x, torch.Tensor)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcomes = [_check(case, trains=False)]
        if outcomes == ["right"] and any(x.requires_grad for x in tensors):
            outcomes.append("backward " + _check(case, trains=True))
    return collections.Counter(outcomes)
