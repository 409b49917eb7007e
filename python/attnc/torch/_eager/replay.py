"""Splits an eager call into the forward and the backward op that PyTorch's dispatcher wants.

The backward op makes the call again under autograd, with the saved results in the place of the
forward launch. So both passes take the eager call's kernels, checks and views. A `tape` spares
the later calls all that.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.torch._eager.autograd import saved_results
from attnc.torch._eager.dropout import given_seeds

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # gives all of its kernel's results

_native: Any = torch._C
_AUTOGRAD = _native.DispatchKeySet(_native.DispatchKey.ADInplaceOrView)
for _name in "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor":
    _AUTOGRAD = _AUTOGRAD.add(getattr(_native.DispatchKey, _name))


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """An op's implementation runs with autograd's dispatch keys switched off."""
    included = _native._dispatch_tls_local_include_set()
    excluded = _native._dispatch_tls_local_exclude_set() - _AUTOGRAD
    with _native._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def _leaves(tensors: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    return [x.detach().requires_grad_(need) for x, need in zip(tensors, needed, strict=True)]


def strided_like(tensor: Tensor, model: Tensor) -> Tensor:
    """With the strides of `torch.empty_like(model)`, which compiled code relies on."""
    if tensor.is_contiguous() and model.is_contiguous():
        return tensor
    wanted = torch.empty_like(model)
    axes = zip(tensor.shape, tensor.stride(), wanted.stride(), strict=True)
    return tensor if all(n == 1 or a == b for n, a, b in axes) else wanted.copy_(tensor)


def forward(
    function: Function,
    tensors: Sequence[Tensor],
    seeds: Sequence[Tensor],
    needed: Sequence[bool] = (),
) -> Sequence[Tensor]:
    """`needed` marks the tensors that will get gradients, so that a refusal comes now."""
    token = given_seeds.set(iter(seeds) if seeds else None)
    try:
        if not any(needed):
            with torch.no_grad():
                return function(tensors)
        with _recording():
            return [result.detach() for result in function(_leaves(tensors, needed))]
    finally:
        given_seeds.reset(token)


def backward(
    function: Function,
    tensors: Sequence[Tensor],
    seeds: Sequence[Tensor],
    needed: Sequence[bool],
    results: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients of the `needed` tensors. `upstream` are those of the first results."""
    with _recording():
        leaves = _leaves(tensors, needed)
        tokens = given_seeds.set(iter(seeds) if seeds else None), saved_results.set(results)
        try:
            given = zip(function(leaves), upstream, strict=False)
            pairs = [
                (x, gradient) for x, gradient in given if x.requires_grad and gradient is not None
            ]
        finally:
            given_seeds.reset(tokens[0])
            saved_results.reset(tokens[1])
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if not pairs:
            return [torch.zeros_like(leaf) for leaf in wanted]
        outputs, gradients = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, wanted, gradients, allow_unused=True)
    return [
        torch.zeros_like(leaf) if gradient is None else strided_like(gradient, leaf)
        for gradient, leaf in zip(found, wanted, strict=True)
    ]
