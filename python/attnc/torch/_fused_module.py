"""What `fuse` makes of a module: one of a subclass, with the same `__dict__` and a fused forward.

Sharing the `__dict__` shares parameters, buffers, children, hooks and `training`. The subclass
keeps the module's own methods, so hooks and an overridden `__call__` run as they always do.
"""

import copy
import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import nn

from attnc._errors import UnsupportedError
from attnc.torch._fused_function import Fused, FusedCall


class _FusedMethod(FusedCall[..., Any]):
    """Looks its method up at each call, as a call of the module does."""

    def __init__(self, module: nn.Module, name: str, schedule: str | None, deterministic: bool):
        self._module, self._name = module, name
        self._is_shadowed = name in vars(module)
        self._replaced: Any = None  # the instance's `forward`, while a wrapper is in its place
        self._schedule, self._deterministic = schedule, bool(deterministic)

    @property
    def __wrapped__(self) -> Any:  # type: ignore[override]
        module, name = self._module, self._name
        if self._replaced is not None:
            return self._replaced
        if self._is_shadowed or name not in module.__dict__:
            return getattr(module, name)
        # A wrapper has been put in the shared `__dict__` since, and it is what called this.
        return inspect.getattr_static(type(module), name).__get__(module)


class _InstanceForward:
    """Comes before the original's own `forward`, but not before one that is assigned later."""

    def __get__(self, fused: "FusedModule | None", owner: type | None = None) -> Any:
        if fused is None:
            return FusedModule.forward
        if fused._fused_method._replaced is not None and "forward" in vars(fused):
            return vars(fused)["forward"]
        return types.MethodType(FusedModule.forward, fused)

    def __set__(self, fused: "FusedModule", forward: Any) -> None:
        earlier = fused._fused_method.__wrapped__
        fused._fused_method._replaced = None if forward is earlier else earlier
        vars(fused)["forward"] = forward

    def __delete__(self, fused: "FusedModule") -> None:
        delattr(fused.__wrapped__, "forward")
        fused._fused_method._replaced = None


class _UnlessOwn:
    """A method that gives way to a member of the original's, such as a buffer named `graph`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, fused: "FusedModule | None", owner: type | None = None) -> Any:
        if fused is None:
            return self._method
        ours = types.MethodType(self._method, fused)
        return getattr(fused.__wrapped__, self._method.__name__, ours)


class FusedModule(nn.Module):
    _fused_method: _FusedMethod  # a slot of each subclass, since the `__dict__` isn't its own
    _fused_class: type

    @property
    def __wrapped__(self) -> nn.Module:
        return self._fused_method._module

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is self._fused_class:
            return self._fused_method(*args, **kwargs)
        # A parametrization has given it a further subclass, whose properties the original lacks.
        method = types.MethodType(type(self.__wrapped__).forward, self)
        schedule, deterministic = _options(self)
        return Fused(method, schedule, deterministic=deterministic)(*args, **kwargs)

    @_UnlessOwn
    def graph(self, /, *args: Any, **kwargs: Any) -> str:
        """The stage 1 graph of a whole call, hooks included, as text."""
        return _whole_call(self).graph(*args, **kwargs)

    @_UnlessOwn
    def save(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes `graph` to a .mlir file, which the attnc command and the C API take."""
        _whole_call(self).save(path, *args, **kwargs)

    @_UnlessOwn
    def check(self, /, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The relative error of each result and gradient, beside the plain module's."""
        return _whole_call(self).check(*args, **kwargs)

    @_UnlessOwn
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The report of `attnc explain` on `graph`."""
        return _whole_call(self).explain(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return fuse_module, (self.__wrapped__, *_options(self))

    def __copy__(self) -> "FusedModule":
        return fuse_module(copy.copy(self.__wrapped__), *_options(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedModule":
        copied = fuse_module(copy.deepcopy(self.__wrapped__, memo), *_options(self))
        copied.__class__ = type(self) if type(self) is not self._fused_class else type(copied)
        result: FusedModule = memo.setdefault(id(self), copied)  # a hook may refer back to it
        return result

    def _replicate_for_data_parallel(self) -> "FusedModule":
        original: Any = self.__wrapped__
        return fuse_module(original._replicate_for_data_parallel(), *_options(self))


def _options(module: FusedModule) -> tuple[str | None, bool]:
    return module._fused_method._schedule, module._fused_method._deterministic


def _whole_call(module: FusedModule) -> Fused[..., Any]:
    schedule, deterministic = _options(module)
    return Fused(module.__wrapped__, schedule, deterministic=deterministic)


def _forward_like(original: Callable[..., Any]) -> Any:
    """With the original's signature, from which callers such as Transformers choose arguments."""
    forward: Any = types.FunctionType(FusedModule.forward.__code__, globals())
    forward.__wrapped__ = original
    return forward


@functools.cache
def _subclass(kind: Any, method: str, is_shadowed: bool) -> Any:
    members: dict[str, Any] = {"__slots__": ("_fused_method",), "__module__": __name__}
    # Code such as a Sequential's slicing makes another module of its own class.
    members["__new__"] = lambda _, /, *args, **kwargs: kind(*args, **kwargs)
    if method == "__call__":
        members["__call__"] = FusedModule.forward
    if is_shadowed:
        members["forward"] = _InstanceForward()
    elif method == "forward":
        members["forward"] = _forward_like(kind.forward)
    bases = (FusedModule,) if kind is nn.Module else (FusedModule, kind)
    made: Any = types.new_class(f"Fused{kind.__name__}", bases, None, lambda x: x.update(members))
    made._fused_class = made
    return made


def fuse_module(module: nn.Module, schedule: str | None, deterministic: bool) -> FusedModule:
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("TorchScript can't be traced; leave out torch.jit.script")
    if isinstance(module, FusedModule):
        module = module.__wrapped__
    kind: Any = type(module)
    is_shadowed = "forward" in vars(module)
    method = "forward" if is_shadowed or kind.forward is not nn.Module.forward else "__call__"
    fused: FusedModule = object.__new__(_subclass(kind, method, is_shadowed))
    object.__setattr__(fused, "__dict__", vars(module))
    object.__setattr__(
        fused, "_fused_method", _FusedMethod(module, method, schedule, deterministic)
    )
    return fused
