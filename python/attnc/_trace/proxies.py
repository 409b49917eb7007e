"""Stand-ins for captured objects, which note only the members that the function reads."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from attnc._trace.algebra import at_place
from attnc._trace.dispatch import Traced, place_of
from attnc._trace.nodes import refusal
from attnc._trace.numbers import Number, concrete

if TYPE_CHECKING:
    from attnc._trace.capture import Capture

_WRITERS = ("append", "extend", "add", "update", "insert", "clear")


class _Proxy:
    def __init__(self, capture: "Capture", slot: int, name: str) -> None:
        vars(self).update(_capture=capture, _slot=slot, _name=name, _real=capture.trace.slots[slot])

    _capture: "Capture"
    _slot: int
    _name: str
    _real: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def _observe(self, test: Callable[[Any], Any]) -> Any:
        self._capture.note(self._slot, lambda real: real, test)
        return test(self._real)


def plain(item: Any) -> Any:
    """What the function stores outside itself in the place of a stand-in."""
    if type(item) is Number:
        return item.example
    if type(item) is Traced:
        with at_place(place_of("assignment")):
            raise refusal("a fused function can't keep a tensor outside itself; return it")
    if isinstance(item, tuple):
        return tuple(map(plain, item))
    return item._real if issubclass(type(item), _Proxy) else item


class ObjectProxy(_Proxy):
    """For an instance, a class or a module."""

    def __getattr__(self, name: str) -> Any:
        with torch._C.DisableTorchFunction():
            present = hasattr(self._real, name)
        if not present:
            self._observe(lambda real: hasattr(real, name))
            raise AttributeError(f"{type(self._real).__name__!r} object has no attribute {name!r}")
        label = self._name if name == "forward" else name
        if name in ("weight", "bias"):
            label = f"{self._name}_{name}"
        return self._capture.reach(self._slot, name, operator.attrgetter(name), label)

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self._real, name, plain(item))
        self._capture.forget(self._slot, name, item)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._real, torch.nn.Module):
            if self._observe(lambda real: bool(real._forward_hooks or real._forward_pre_hooks)):
                with at_place(place_of(type(self._real).__name__)):
                    raise refusal("a module with forward hooks can't be traced; remove them")
            return self.forward(*args, **kwargs)
        if isinstance(self._real, type):
            if not issubclass(self._real, tuple):
                self._capture.trace.reusable = False  # the instance's methods go unwatched
            return self._real(*args, **kwargs)
        return self.__getattr__("__call__")(*args, **kwargs)

    def __instancecheck__(self, item: Any) -> bool:
        return bool(self._observe(lambda real: real)) and isinstance(item, self._real)

    def __bool__(self) -> bool:
        return bool(self._observe(bool))

    def __eq__(self, other: object) -> bool:
        self._capture.trace.reusable = False
        return bool(self._real == plain(other))

    def __hash__(self) -> int:
        self._capture.trace.reusable = False
        return hash(self._real)


class ContainerProxy(_Proxy):
    """For a list, a dict or a set. One that the function only adds to, as a log, isn't watched."""

    def _contents(self) -> Any:
        if isinstance(self._real, set):
            return self._observe(frozenset)
        if isinstance(self._real, dict):
            return {key: self[key] for key in self._observe(tuple)}
        return [self[n] for n in range(self._observe(len))]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._contents()[key]
        key = key.value() if type(key) is Number else key
        if isinstance(self._real, dict) and key not in self._real:
            self._observe(lambda real: key in real)
        name = key if isinstance(key, str) else self._name
        return self._capture.reach(self._slot, key, operator.itemgetter(key), name)

    def __setitem__(self, key: Any, item: Any) -> None:
        key = key if isinstance(key, tuple) else concrete(key)
        self._real[key] = plain(item)
        self._capture.forget(self._slot, key, item)

    def __getattr__(self, name: str) -> Any:
        if name in _WRITERS:
            return lambda *args: getattr(self._real, name)(*map(plain, args))
        if name in ("pop", "popitem", "remove", "setdefault", "sort", "reverse"):
            self._capture.trace.reusable = False
            return getattr(self._real, name)
        return getattr(self._contents(), name)

    __hash__ = None  # type: ignore[assignment]


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.__getattr__(name)(*args)


for _name in "__len__", "__iter__", "__contains__":
    setattr(ObjectProxy, _name, _forward(_name))
    setattr(ContainerProxy, _name, _forward(_name))
for _name in "__getitem__", "__enter__", "__exit__":
    setattr(ObjectProxy, _name, _forward(_name))
for _name in "__eq__", "__add__", "__mul__":
    setattr(ContainerProxy, _name, _forward(_name))
