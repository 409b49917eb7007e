"""fuse: a plain PyTorch function as one compiled graph."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from torch import nn
from torch.compiler import is_dynamo_compiling

from attnc.torch._fused_function import Fused

if TYPE_CHECKING:
    from attnc.torch._fused_module import FusedModule

P = ParamSpec("P")
R = TypeVar("R")


@overload
def fuse(  # type: ignore[overload-overlap]
    function: nn.Module, *, deterministic: bool = False, schedule: str | None = None
) -> "FusedModule": ...


@overload
def fuse(
    function: Callable[P, R], *, deterministic: bool = False, schedule: str | None = None
) -> Fused[P, R]: ...


@overload
def fuse(
    *, deterministic: bool = False, schedule: str | None = None
) -> Callable[[Callable[P, R]], Fused[P, R]]: ...


def fuse(
    function: Callable[..., Any] | None = None,
    *,
    deterministic: bool = False,
    schedule: str | None = None,
) -> Any:
    """Compiles attention that is written in plain PyTorch. Also works as a decorator.

    The function runs once, on stand-ins for its tensors, or at each call if it changes any state.
    Lengths, batch sizes, head counts, and the tensors and numbers that it is given or captures
    are read afresh at each call. A module gives a module that shares all of its state.

    Args:
        function: a function, a method or a module that returns one or more tensors.
        deterministic: sum the gradients in a fixed order, so that they repeat bit for bit.
        schedule: fields of the kernels' schedule to fix, such as "blockM=128,blockN=64".

    Raises:
        attnc.Error: at a call. Its message names the line and the op that can't be fused.
    """
    if function is None:
        return functools.partial(fuse, schedule=schedule, deterministic=deterministic)
    if isinstance(function, nn.Module) and not is_dynamo_compiling():  # which can make no class
        from attnc.torch._fused_module import fuse_module

        return fuse_module(function, schedule, deterministic)
    return Fused(function, schedule, deterministic=deterministic)
