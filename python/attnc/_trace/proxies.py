"""Stand-ins for captured objects, which note only the members that the function reads."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from attnc._trace.algebra import at_place
from attnc._trace.dispatch import Traced, place_of
from attnc._trace.nodes import current, refusal
from attnc._trace.numbers import Number, concrete

if TYPE_CHECKING:
    from attnc._trace.capture import Capture

_WRITERS = ("append", "extend", "add", "update", "insert", "clear")


class _Proxy:
    """Has no member that could hide one of the real object's, `__dict__` included."""

    __slots__ = ("traced_capture", "traced_name", "traced_real", "traced_slot")
    traced_capture: "Capture"
    traced_name: str
    traced_real: Any
    traced_slot: int

    def __init__(self, capture: "Capture", slot: int, name: str) -> None:
        members = capture, name, capture.trace.slots[slot], slot
        for key, member in zip(_Proxy.__slots__, members, strict=True):
            object.__setattr__(self, key, member)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.traced_real)

    def __repr__(self) -> str:
        return str(_observe(self, repr))

    def __str__(self) -> str:
        return str(_observe(self, str))


def _observe(proxy: _Proxy, test: Callable[[Any], Any]) -> Any:
    """`test` of the real object, which a later call must share."""
    capture = proxy.traced_capture
    if capture.trace is current(None):
        capture.note(proxy.traced_slot, lambda real: real, test)
    with torch._C.DisableTorchFunction():
        return test(proxy.traced_real)


class _Type:
    """Stands in for `type`, and gives the class of what a stand-in is for."""

    def __call__(self, item: Any, *rest: Any) -> Any:
        if rest:
            return type(item, *rest)
        if type(item) is ObjectProxy:
            return item.traced_capture.reach(item.traced_slot, type, type, item.traced_name)
        return torch.Tensor if type(item) is Traced else item.__class__

    def __instancecheck__(self, item: Any) -> bool:
        return isinstance(item, type)


def _is_callable(item: Any) -> bool:
    return callable(item.traced_real if type(item) is ObjectProxy else item)


BUILTINS = {"type": _Type(), "callable": _is_callable}  # the real ones would see the stand-ins


def plain(item: Any) -> Any:
    """What the function stores outside itself in the place of a stand-in."""
    if type(item) is Number:
        return item.example
    if type(item) is Traced:
        with at_place(place_of("assignment")):
            raise refusal("a fused function can't keep a tensor outside itself; return it")
    if isinstance(item, tuple):
        return tuple(map(plain, item))
    return item.traced_real if issubclass(type(item), _Proxy) else item


class ObjectProxy(_Proxy):
    """For an instance, a class or a module."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        with torch._C.DisableTorchFunction():
            present = hasattr(self.traced_real, name)
        if not present:
            _observe(self, lambda real: hasattr(real, name))
            raise AttributeError(
                f"{type(self.traced_real).__name__!r} object has no attribute {name!r}"
            )
        label = self.traced_name if name == "forward" else name
        if name in ("weight", "bias"):
            label = f"{self.traced_name}_{name}"
        return self.traced_capture.reach(self.traced_slot, name, operator.attrgetter(name), label)

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self.traced_real, name, plain(item))
        self.traced_capture.forget(self.traced_slot, name, item)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.traced_real, torch.jit.ScriptFunction | torch.jit.ScriptModule):
            with at_place(place_of(self.traced_name)):
                raise refusal("TorchScript can't be traced; leave out torch.jit.script")
        if isinstance(self.traced_real, torch.nn.Module):
            if _observe(self, lambda real: bool(real._forward_hooks or real._forward_pre_hooks)):
                with at_place(place_of(type(self.traced_real).__name__)):
                    raise refusal("a module with forward hooks can't be traced; remove them")
            if _observe(self, lambda real: bool(real._backward_hooks or real._backward_pre_hooks)):
                current().alters_gradients = "a module with backward hooks"
            return self.forward(*args, **kwargs)
        if isinstance(self.traced_real, type):
            if not issubclass(self.traced_real, tuple):
                self.traced_capture.trace.reusable = False  # the instance's methods go unwatched
            return self.traced_real(*args, **kwargs)
        return self.__getattr__("__call__")(*args, **kwargs)

    def __instancecheck__(self, item: Any) -> bool:
        return bool(_observe(self, lambda real: real)) and isinstance(item, self.traced_real)

    def __bool__(self) -> bool:
        return bool(_observe(self, bool))

    def __eq__(self, other: object) -> bool:
        self.traced_capture.trace.reusable = False
        return bool(self.traced_real == plain(other))

    def __hash__(self) -> int:
        self.traced_capture.trace.reusable = False
        return hash(self.traced_real)


class ContainerProxy(_Proxy):
    """For a list, a dict or a set. One that the function only adds to, as a log, isn't watched."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return _contents(self)[key]
        key = key.value() if type(key) is Number else key
        if isinstance(self.traced_real, dict) and key not in self.traced_real:
            _observe(self, lambda real: key in real)
        name = key if isinstance(key, str) else self.traced_name
        return self.traced_capture.reach(self.traced_slot, key, operator.itemgetter(key), name)

    def __setitem__(self, key: Any, item: Any) -> None:
        key = key if isinstance(key, tuple) else concrete(key)
        self.traced_real[key] = plain(item)
        self.traced_capture.forget(self.traced_slot, key, item)

    def __getattr__(self, name: str) -> Any:
        if name in _WRITERS:
            return lambda *args: getattr(self.traced_real, name)(*map(plain, args))
        if name in ("pop", "popitem", "remove", "setdefault", "sort", "reverse"):
            self.traced_capture.trace.reusable = False
            return getattr(self.traced_real, name)
        return getattr(_contents(self), name)

    def __radd__(self, other: Any) -> Any:
        return other + _contents(self)

    __hash__ = None  # type: ignore[assignment]


def _contents(proxy: ContainerProxy) -> Any:
    if isinstance(proxy.traced_real, set):
        return _observe(proxy, frozenset)
    if isinstance(proxy.traced_real, dict):
        return {key: proxy[key] for key in _observe(proxy, tuple)}
    return [proxy[n] for n in range(_observe(proxy, len))]


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.__getattr__(name)(*args)


for _name in "__len__", "__iter__", "__contains__":
    setattr(ObjectProxy, _name, _forward(_name))
    setattr(ContainerProxy, _name, _forward(_name))
for _name in "__getitem__", "__enter__", "__exit__":
    setattr(ObjectProxy, _name, _forward(_name))
for _name in "__eq__", "__add__", "__mul__", "__rmul__":
    setattr(ContainerProxy, _name, _forward(_name))
