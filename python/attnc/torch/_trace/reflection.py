"""The builtins that would see a stand-in, in the place of what it stands for."""

import sys
from typing import Any

import torch

from attnc.torch._trace.captor import Captor
from attnc.torch._trace.dispatch import Traced
from attnc.torch._trace.numbers import Number
from attnc.torch._trace.ops.layout import Shape
from attnc.torch._trace.proxies import ObjectProxy, is_proxy, observe


def _example(item: Any) -> Any:
    """An object of the class that `item` has without a trace."""
    if is_proxy(item):
        return item.traced_real
    if type(item) is Number:
        return item.original
    return torch.Size() if type(item) is Shape else item


def _real_classes(classes: Any) -> Any:
    if type(classes) is tuple:
        return tuple(map(_real_classes, classes))
    if is_proxy(classes):
        return observe(classes, lambda real: real)
    return type if type(classes) is _Type else classes


def _is_instance(item: Any, classes: Any) -> bool:
    """A class such as torch.BoolTensor goes by a tensor's type and device."""
    if type(classes) is tuple:
        return any(_is_instance(item, kind) for kind in classes)
    if type(item) is Traced and type(classes) is type(torch.BoolTensor):
        wanted = classes.dtype, classes.is_cuda, classes.layout
        return (item.dtype, item.is_cuda, item.layout) == wanted
    return isinstance(_example(item), classes)


class _Type:
    def __init__(self, capture: Captor) -> None:
        self._capture = capture
        self.__name__ = self.__qualname__ = "type"

    def __call__(self, item: Any, *rest: Any) -> Any:
        if rest:
            return type(item, *rest)
        kind = item.traced_class if type(item) is Traced else type(_example(item))
        return self if kind is type else self._capture.class_stand_in(kind)


class _Super:
    """What `super()` gives in a captured object's method."""

    def __init__(self, kind: type, owner: ObjectProxy) -> None:
        object.__setattr__(self, "place", (kind, owner))

    def __getattribute__(self, name: str) -> Any:
        kind, owner = object.__getattribute__(self, "place")
        capture = owner.traced_capture
        if not isinstance(getattr(super(kind, type(owner.traced_real)), name, None), property):
            return capture.reach(
                owner.traced_slot, (kind, name), lambda real: getattr(super(kind, real), name), name
            )
        with capture.writing():  # its getter runs for real, and may do anything
            found = getattr(super(kind, owner.traced_real), name)
        return capture.constant(found, name)


def _super(*given: Any) -> Any:
    if not given:
        frame = sys._getframe(1)
        given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    kind, owner = _real_classes(given[0]), given[1]
    if is_proxy(owner) and isinstance(owner.traced_real, kind):
        return _Super(kind, owner)
    if is_proxy(owner) or type(owner) is Traced:  # the method that it finds runs unwatched
        trace = owner.traced_value.trace if type(owner) is Traced else owner.traced_capture.trace
        trace.reusable = False
    return super(kind, _example(owner))


def _id(item: Any) -> int:
    if type(item) is Traced and item.traced_origin is not None:
        item = item.traced_origin
    if not is_proxy(item):
        return id(item)
    item.traced_capture.trace.reusable = False
    return id(item.traced_real)


def builtins_for(capture: Captor) -> dict[str, Any]:
    return {
        "type": _Type(capture),
        "isinstance": lambda item, classes: _is_instance(item, _real_classes(classes)),
        "issubclass": lambda kind, classes: issubclass(*_real_classes((kind, classes))),
        "callable": lambda item: callable(_example(item)),
        "super": _super,
        "id": _id,
    }
