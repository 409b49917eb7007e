"""fuse: a plain PyTorch function as one compiled graph."""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, SupportsIndex, TypeVar, cast, overload

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attnc._trace import cache
from attnc._trace.tracer import Call
from attnc.torch._subclasses import rerouted

if TYPE_CHECKING:
    from attnc.torch._fused_module import FusedModule

P = ParamSpec("P")
R = TypeVar("R")


def family_of(function: object) -> object:
    """What closures of one piece of code share."""
    return id(getattr(function, "__code__", type(function)))


class FusedCall(Generic[P, R]):
    __wrapped__: Callable[P, R]
    _schedule: str | None
    _deterministic: bool

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        unusual = is_dynamo_compiling()
        for item in args:
            if type(item) is not Tensor and isinstance(item, Tensor):
                unusual = True
        if unusual and (other := rerouted("fuse", self, args, kwargs)) is not None:
            return cast(R, other)
        function = self.__wrapped__
        call = Call(function, (*args, *kwargs.values()), tuple(kwargs))
        result: R = cache.run(family_of(function), call, self._schedule, self._deterministic)
        return result


class Fused(FusedCall[P, R]):
    """What `fuse` returns for a function. It is called as the function is."""

    def __init__(
        self, function: Callable[P, R], schedule: str | None = None, *, deterministic: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"fuse takes a function or a module, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._schedule, self._deterministic = schedule, bool(deterministic)

    if not TYPE_CHECKING:  # the function's code reads its attributes under this object's name

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(f"a fused function has no attribute {name!r}")
            return getattr(self.__wrapped__, name)

        def __setattr__(self, name: str, item: Any) -> None:
            if name.startswith("_") or not isinstance(self.__wrapped__, types.FunctionType):
                object.__setattr__(self, name, item)
            else:
                setattr(self.__wrapped__, name, item)

    def __get__(self, instance: object, owner: type | None = None) -> "Fused[..., R]":
        if instance is None:
            return self
        bound: Fused[..., R] = Fused.__new__(Fused)
        vars(bound).update(vars(self), __wrapped__=types.MethodType(self.__wrapped__, instance))
        return bound

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """As a decorator's result it has taken its function's name, and is pickled by that."""
        name = getattr(self, "__qualname__", "")
        owner: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            owner = getattr(owner, part, None)
        return name if owner is self else super().__reduce_ex__(protocol)

    def graph(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """The stage 1 graph for these arguments, as text. Nothing is compiled or run."""
        call = Call(self.__wrapped__, (*args, *kwargs.values()), tuple(kwargs))
        return cache.graph_text(call, getattr(self, "__name__", "attention"))

    def save(self, path: str | os.PathLike[str], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Writes `graph` to a .mlir file, which the attnc command and the C API take."""
        text = self.graph(*args, **kwargs)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)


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
