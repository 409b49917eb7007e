"""Stand-ins for captured objects. They note what the function reads, and pass on what it writes."""

import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from attnc._ir.algebra import at_place
from attnc._ir.nodes import current, refusal
from attnc.torch._trace.captor import Captor
from attnc.torch._trace.dispatch import Traced, place_of
from attnc.torch._trace.numbers import Number

_METHODS = (
    *("len", "iter", "next", "reversed", "getitem", "setitem", "delitem"),
    *("enter", "exit", "neg", "float", "int"),
)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")


class Proxy:
    """Has no member that could hide one of the real object's, `__dict__` included."""

    __slots__ = ("traced_capture", "traced_name", "traced_slot", "traced_target")
    traced_capture: Captor
    traced_name: str
    traced_slot: int
    traced_target: Any

    def __init__(self, capture: Captor, slot: int, name: str) -> None:
        real = capture.trace.slots[slot]
        members = capture, name, slot, None if isinstance(real, torch.Tensor) else real
        for key, member in zip(Proxy.__slots__, members, strict=True):
            object.__setattr__(self, key, member)

    @property
    def traced_real(self) -> Any:
        """A tensor is known only by its slot, so that no cycle of stand-ins keeps it alive."""
        real = self.traced_target
        return self.traced_capture.trace.slots[self.traced_slot] if real is None else real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.traced_real)

    def __repr__(self) -> str:
        return str(observe(self, repr))

    def __str__(self) -> str:
        return str(observe(self, str))

    def __format__(self, spec: str) -> str:
        return str(observe(self, lambda real: format(real, spec)))


def is_proxy(item: Any, kind: type = Proxy) -> bool:
    return issubclass(type(item), kind)  # `isinstance` would also ask the real object


@functools.cache
def _registered(kind: type[Proxy], protocol: Any) -> Any:
    return protocol.register(type(kind.__name__, (kind,), {"__slots__": ()}))


def proxy_for(kind: Any, capture: Captor, slot: int, name: str) -> Any:
    """A `match` statement knows a sequence or a mapping by its class alone."""
    for protocol in Sequence, Mapping:
        if isinstance(capture.trace.slots[slot], protocol):
            return _registered(kind, protocol)(capture, slot, name)
    return kind(capture, slot, name)


def is_live(proxy: Proxy) -> bool:
    """One that the function has left in an object of its own outlives the trace."""
    return proxy.traced_capture.trace is current(None)


def observe(proxy: Proxy, test: Callable[[Any], Any]) -> Any:
    """`test` of the real object, which a later call must share."""
    if is_live(proxy):
        return proxy.traced_capture.observe(proxy.traced_slot, test)
    return test(proxy.traced_real)


def as_key(item: Any) -> Any:
    """What a stand-in is for, where real code is to look at it."""
    if type(item) is Number:
        return item.value()
    if type(item) is Traced and item.traced_origin is not None:
        item = item.traced_origin
    if is_proxy(item):
        item.traced_capture.trace.reusable = False  # no step finds this object in a later call
        return item.traced_real
    if isinstance(item, tuple):
        return getattr(type(item), "_make", tuple)(map(as_key, item))
    return item


def _has_member(name: str) -> Callable[[Any], bool]:
    return lambda real: hasattr(real, name)


class ObjectProxy(Proxy):
    """For an instance, a class or a module, and for the attributes of a tensor."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("traced_"):
            return object.__getattribute__(self, name)
        capture = self.traced_capture
        if not is_live(self):
            return getattr(self.traced_real, name)
        if name == "__class__":
            is_users = capture.is_copied_scope(sys._getframe(1).f_globals)
            return (capture.class_stand_in if is_users else lambda x: x)(type(self.traced_real))
        label = self.traced_name if name in ("forward", "__call__") else name
        if name in ("weight", "bias"):
            label = f"{self.traced_name}_{name}"
        try:
            return capture.attribute(self.traced_slot, name, label)
        except AttributeError:
            observe(self, _has_member(name))
            raise

    def __setattr__(self, name: str, item: Any) -> None:
        real, capture = self.traced_real, self.traced_capture
        if not is_live(self):
            return setattr(real, name, item)
        # Such a context manager keeps on itself only what it must restore.
        restores = type(real).__module__.startswith("torch.") and hasattr(real, "__exit__")
        with capture.writing(lasts=not restores):
            setattr(real, name, value := capture.stored(item))
        capture.remember(self.traced_slot, name, value, item)

    def __delattr__(self, name: str) -> None:
        with self.traced_capture.writing():
            delattr(self.traced_real, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real = self.traced_real
        if not is_live(self):
            return real(*args, **kwargs)
        if isinstance(real, torch.jit.ScriptFunction | torch.jit.ScriptModule):
            with at_place(place_of(self.traced_name)):
                raise refusal("TorchScript can't be traced; leave out torch.jit.script")
        if isinstance(real, type):
            observe(self, lambda real: real)
            return self.traced_capture.construct(real, args, kwargs)
        return _special(self, "__call__")(*args, **kwargs)

    def __instancecheck__(self, item: Any) -> bool:
        return isinstance(item, observe(self, lambda real: real))

    def __bool__(self) -> bool:
        return bool(observe(self, bool))

    def __eq__(self, other: object) -> bool:
        return bool(as_key(self) == as_key(other))

    def __hash__(self) -> int:
        return hash(as_key(self))


def _special(proxy: ObjectProxy, name: str) -> Any:
    """A special method, which Python looks for in the class."""
    kind = type(proxy.traced_real)
    if not hasattr(kind, name):
        raise TypeError(f"{kind.__name__!r} object has no {name}")
    if not is_live(proxy):
        return getattr(proxy.traced_real, name)
    if not isinstance(getattr(kind, name), types.FunctionType):
        return getattr(proxy, name)
    function = proxy.traced_capture.reach(
        proxy.traced_slot, (type, name), lambda real: getattr(type(real), name), proxy.traced_name
    )
    return functools.partial(function, proxy)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: ObjectProxy, other: Any) -> Any:
        if not hasattr(type(self.traced_real), name):
            return NotImplemented
        if isinstance(self.traced_real, type):  # a union of classes
            return getattr(type, name)(as_key(self), as_key(other))
        return _special(self, name)(other)

    return method


def _contains(proxy: Any, item: Any) -> bool:
    if hasattr(type(proxy.traced_real), "__contains__"):
        return bool(_special(proxy, "__contains__")(item))
    return item in iter(proxy)


def _special_method(name: str) -> Callable[..., Any]:
    return lambda self, *args: _special(self, name)(*args)


ObjectProxy.__contains__ = _contains  # type: ignore[operator]
for _name in _METHODS:
    setattr(ObjectProxy, f"__{_name}__", _special_method(f"__{_name}__"))
for _name in _OPERATORS:
    for _side in "", "r", "i":
        setattr(ObjectProxy, f"__{_side}{_name}__", _operator(f"__{_side}{_name}__"))
for _name in "__lt__", "__le__", "__gt__", "__ge__":
    setattr(ObjectProxy, _name, _operator(_name))
