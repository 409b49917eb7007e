"""Where a call goes if it is being compiled or exported, or its tensors are wrappers.

Each destination is slow to import, so that waits for the first such call.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.torch._eager.subclasses import has_kind, is_wrapper, refuse_wrapper

_STAND_INS = "FakeTensor", "FunctionalTensor"


class _Waited(torch.autograd.Function):
    """`wait` alone would leave autograd's graph behind, on the wrapper."""

    @staticmethod
    def forward(ctx: Any, pending: Any) -> Any:
        return pending.wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient


def waited(item: Any) -> Any:
    """With each AsyncCollectiveTensor in it replaced by its result."""
    if type(item) in (tuple, list):
        return type(item)(map(waited, item))
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    function: Any = _Waited
    pending = collectives and isinstance(item, collectives.AsyncCollectiveTensor)
    return function.apply(item) if pending else item


def on_dtensors(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    from attnc.torch.distributed import on_shards

    return on_shards(function, *args, **options)


def rerouted(
    name: str, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]
) -> Any:
    """The result of a call that is being traced or has wrappers, and None for any other."""
    if torch.compiler.is_dynamo_compiling():
        from attnc.torch._compile.dynamo import traced

        return traced(name, function, args, options)
    nested = name in ("flash", "merge")
    items = [*((*args[0], *args[1]) if nested else args), *options.values()]
    if not any(map(is_wrapper, items)):
        return None
    if has_kind(["AsyncCollectiveTensor"], items):
        return function(*waited(tuple(args)), **{key: waited(x) for key, x in options.items()})
    if name in ("sdpa", "flex") and has_kind(["DTensor"], items):
        return on_dtensors(function, args, options)
    if name == "sdpa" and has_kind(["NestedTensor"], items):
        from attnc.torch._jagged import on_jagged

        return on_jagged(args, options)
    if has_kind(_STAND_INS, items):  # torch.export, without Dynamo
        from attnc.torch._compile.exporting import exported

        return exported(name, function, args, options)
    refuse_wrapper("an argument", next(filter(is_wrapper, items)))
    return None
