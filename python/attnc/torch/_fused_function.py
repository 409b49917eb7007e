"""What `fuse` makes of a function: an object whose calls run one compiled graph."""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, SupportsIndex, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc.torch._eager import detours
from attnc.torch._inspection import RUNS_PLAINLY, check, explain, run_plainly
from attnc.torch._trace import cache
from attnc.torch._trace.cache import family_of
from attnc.torch._trace.tracer import Call

P = ParamSpec("P")
R = TypeVar("R")


class FusedCall(Generic[P, R]):
    __wrapped__: Callable[P, R]
    _schedule: str | None
    _deterministic: bool

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if RUNS_PLAINLY:
            return cast(R, run_plainly(self.__wrapped__, args, kwargs))
        unusual = is_dynamo_compiling()
        for item in args:
            if type(item) is not Tensor and isinstance(item, Tensor):
                unusual = True
        if unusual and (other := detours.rerouted("fuse", self, args, kwargs)) is not None:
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

    def check(self, /, *args: P.args, **kwargs: P.kwargs) -> dict[str, float]:
        """The relative error of each result and gradient, beside the plain function's.

        Raises:
            AssertionError: one is over 0.05.
        """
        return check(self, self.__wrapped__, args, kwargs)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """The report of `attnc explain` on `graph`."""
        return explain(self.graph(*args, **kwargs))

    def save(self, path: str | os.PathLike[str], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Writes `graph` to a .mlir file, which the attnc command and the C API take."""
        text = self.graph(*args, **kwargs)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
