"""Runs any kernel under `torch.vmap` and `torch.func.grad`.

These have a function of their own, since the form that they ask for costs each call microseconds.
A mapped call launches once for each entry, whose strides are those that the mapped tensor showed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc._errors import UnsupportedError

Pass = Callable[..., Sequence[Tensor]]


def _each(function: Pass, count: int, axes: Sequence[int | None], tensors: Sequence[Any]) -> Any:
    if not count:
        raise UnsupportedError("attnc can't be mapped over no entries")
    pairs = list(zip(tensors, axes, strict=True))
    rows = [function(*(x if a is None else x.select(a, n) for x, a in pairs)) for n in range(count)]
    return tuple(map(torch.stack, zip(*rows, strict=True))), (0,) * len(rows[0])


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(gradients: Pass, *tensors: Tensor | None) -> Any:
        return tuple(gradients(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise UnsupportedError("attnc has no second derivative")

    @staticmethod
    def vmap(info: Any, axes: Any, gradients: Pass, *tensors: Tensor | None) -> Any:
        apply: Any = _Backward.apply
        return _each(lambda *x: apply(gradients, *x), info.batch_size, axes[1:], tensors)


class Forward(torch.autograd.Function):
    """`gradients` takes which inputs need one, the inputs and outputs, and the outputs' own."""

    @staticmethod
    def forward(run: Pass, gradients: Pass, *inputs: Tensor) -> Any:
        return tuple(run(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.gradients = inputs[1]
        ctx.save_for_backward(*inputs[2:], *output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        needed, saved = ctx.needs_input_grad[2:], ctx.saved_tensors

        def gradients(*tensors: Tensor) -> Any:
            return ctx.gradients(needed, tensors[: len(saved)], tensors[len(saved) :])

        apply: Any = _Backward.apply
        found = iter(apply(gradients, *saved, *upstream))
        return None, None, *(next(found) if need else None for need in needed)

    @staticmethod
    def vmap(info: Any, axes: Any, run: Pass, gradients: Pass, *inputs: Tensor) -> Any:
        apply: Any = Forward.apply
        return _each(lambda *x: apply(run, gradients, *x), info.batch_size, axes[2:], inputs)
