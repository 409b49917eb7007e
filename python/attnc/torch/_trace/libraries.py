"""The code that a trace trusts without copying it, and the settings that it reads through it."""

import functools
import logging
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from attnc._ir.nodes import current
from attnc.torch._trace.captor import Captor
from attnc.torch._trace.dispatch import Traced, direct
from attnc.torch._trace.proxies import as_key

# Only PyTorch's settings change what their functions return, and only its members get patched.
_LIBRARIES = {
    *("abc", "builtins", "collections", "contextlib", "einops", "functools", "itertools"),
    *("logging", "math", "operator", "torch", "typing", "warnings"),
    *("enum", "_functools", "_operator"),
}
# Their functions take stand-ins, or work on the trace itself.
_OWN = ("attnc.torch._trace.attentions", "attnc.torch._trace.detaching", "attnc.torch._flex")
_READS_SETTING = re.compile(r"_?(is|are|get|current)_\w+|\w+_(enabled|seed|count)")
_WRITES_SETTING = re.compile(r"_?(set|use|enable)_\w+|(manual_)?seed(_all)?")
# The cache tells these modes apart by itself, and the others' answers never change.
_SETTLED = re.compile(r"grad|autocast|get_default_dtype|is_(tensor|available)")


def in_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_fixed(value: Any) -> bool:
    """Whether it is a library's module, class or function, which its identity describes."""
    if isinstance(value, types.ModuleType):
        return in_library(value.__name__) and not value.__name__.startswith("torch.backends")
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
        return module in _OWN or (in_library(module) and not value.__closure__)
    if isinstance(value, type) and issubclass(value, BaseException):
        return True  # `except` takes only the real class
    if isinstance(value, type | types.BuiltinFunctionType):
        return in_library(value.__module__)
    pure = logging.Logger | types.MethodDescriptorType | torch._ops.OpOverloadPacket
    return isinstance(value, pure) or type(value).__name__ == "ufunc"


def is_compiled(value: Any) -> bool:
    """Whether torch.compile or torch.compiler.disable made it. Dynamo must not see stand-ins."""
    return (
        isinstance(value, types.FunctionType)
        and value.__globals__.get("__name__") == "torch._dynamo.eval_frame"
        and hasattr(value, "_torchdynamo_orig_callable")
    )


def has_own_methods(kind: type) -> bool:
    """Whether a class has code of the user's, which runs unwatched on an object with no proxy."""
    functions = (
        getattr(member, "fget", getattr(member, "__func__", member))
        for base in kind.__mro__
        if not in_library(base.__module__)
        for member in vars(base).values()
    )
    homes = (x.__globals__.get("__name__") for x in functions if type(x) is types.FunctionType)
    return any(not in_library(x) and not str(x).startswith("namedtuple_") for x in homes)


def _is_patch(member: Any) -> bool:
    """Whether it is the user's code, in the place of one of PyTorch's functions."""
    if isinstance(member, types.FunctionType):
        return not in_library(member.__globals__.get("__name__"))
    if isinstance(member, functools.partial | types.MethodType):
        return _is_patch(getattr(member, "func", None) or member.__func__)  # type: ignore[union-attr]
    is_object = callable(member) and not isinstance(member, type)
    return is_object and not in_library(type(member).__module__)


def _member(capture: Captor, module: types.ModuleType, name: str) -> Any:
    """A later call must find the same one there."""
    member = getattr(module, name)
    if callable(member):
        capture.members.setdefault(module, {}).setdefault(name, member)
        capture.trace.reusable &= not _is_patch(member)  # it runs unwatched
    return member


class _Module(types.ModuleType):
    """One of PyTorch's."""

    traced_capture: Captor
    traced_real: types.ModuleType

    def __init__(self, capture: Captor, module: types.ModuleType) -> None:
        super().__init__(module.__name__)
        vars(self).update(traced_capture=capture, traced_real=module)

    def __setattr__(self, name: str, item: Any) -> None:
        self.traced_capture.trace.reusable = False
        setattr(self.traced_real, name, item)

    def __delattr__(self, name: str) -> None:
        self.traced_capture.trace.reusable = False
        delattr(self.traced_real, name)

    def __getattr__(self, name: str) -> Any:
        if self.traced_capture.trace is not current(None):
            return getattr(self.traced_real, name)
        member = _member(self.traced_capture, self.traced_real, name)
        if isinstance(member, types.ModuleType) and not is_fixed(member):
            return self.traced_capture.constant(member, name)
        return self.traced_capture.trusted(member)


def _read_setting(capture: Captor, function: Callable[..., Any], *args: Any, **rest: Any) -> Any:
    if capture.trace is not current(None) or Traced in map(type, (*args, *rest.values())):
        return function(*args, **rest)
    options = {name: as_key(item) for name, item in rest.items()}
    read = functools.partial(function, *map(as_key, args), **options)
    return capture.trace.slots[capture.note(0, lambda _: read(), repr)]


def _write_setting(capture: Captor, function: Callable[..., Any], *args: Any, **rest: Any) -> Any:
    with capture.writing():
        return function(*map(as_key, args), **rest)


def stand_in_for(capture: Captor, item: Any) -> Any:
    """For something that `is_fixed`, or a member of such a module."""
    if isinstance(item, types.ModuleType):
        return _Module(capture, item) if item.__name__.partition(".")[0] == "torch" else item
    if isinstance(item, types.FunctionType) and item.__globals__.get("F") is torch.nn.functional:
        for name in vars(torch.nn.functional).keys() & item.__code__.co_names:  # as in nn.Softmax
            _member(capture, torch.nn.functional, name)
    is_function = isinstance(item, types.FunctionType | types.BuiltinFunctionType)
    if is_function and str(item.__module__).startswith("torch"):
        if _WRITES_SETTING.fullmatch(item.__name__) and "grad" not in item.__name__:
            return functools.partial(_write_setting, capture, item)
        if _READS_SETTING.fullmatch(item.__name__) and not _SETTLED.search(item.__name__):
            return functools.partial(_read_setting, capture, direct(item))
    return direct(item)
