"""What a traced function leaves in the real objects, in the place of the stand-ins it stores."""

import operator
import types
from typing import Any

import torch

from attnc._ir.algebra import at_place
from attnc._ir.nodes import Place, refusal
from attnc.torch._trace.captor import Captor
from attnc.torch._trace.dispatch import Traced, place_of
from attnc.torch._trace.numbers import Number
from attnc.torch._trace.ops.layout import Shape
from attnc.torch._trace.proxies import as_key, is_proxy


class Storage:
    def __init__(self, capture: Captor) -> None:
        self._capture = capture
        self.made: list[Any] = []  # the instances that the function has created
        self._open: list[tuple[Any, Place]] = []

    def stored(self, item: Any, now: bool = False, place: Place | None = None) -> Any:
        """A list, dict or instance of the function's own may yet gain stand-ins.

        So its contents are replaced only at the end, unless they are needed `now`.
        """
        with at_place(place or place_of("assignment")):
            return self._real(item, set() if now else None)

    def finish(self) -> None:
        for item, place in self._open:
            with at_place(place):
                self._real(item, set())
        self._open.clear()
        self.made.clear()

    def _real(self, item: Any, opened: set[int] | None) -> Any:
        capture = self._capture
        if type(item) is Number:
            return item.original
        if type(item) is Traced and item.traced_origin is None:
            raise refusal(
                "a fused function can't keep a tensor that it computed; return it, or compute it "
                "outside the function"
            )
        for _, stand_in, original in capture.by_identity.values():
            if stand_in is item:
                return original
        if type(item) is types.MethodType and is_proxy(item.__self__):
            return types.MethodType(
                *(self._real(x, opened) for x in (item.__func__, item.__self__))
            )
        frame = getattr(item, "gi_frame", None) if type(item) is types.GeneratorType else None
        scope = item.__globals__ if type(item) is types.FunctionType else frame and frame.f_globals
        if capture.is_copied_scope(scope):
            raise refusal(
                "a fused function can't keep a function or a generator that it made; make it "
                "outside the function"
            )
        if isinstance(item, tuple):
            items = [self._real(part, opened) for part in item]
            if type(item) is Shape:
                return torch.Size(items)
            is_same = all(map(operator.is_, items, item))
            return item if is_same else getattr(type(item), "_make", tuple)(items)
        is_made = any(item is x for x in self.made) and hasattr(item, "__dict__")
        if not is_made and not issubclass(type(item), list | dict):
            return as_key(item)
        if opened is None:
            self._open.append((item, capture.trace.place))
        elif id(item) not in opened:
            opened.add(id(item))
            self._replace_contents(vars(item) if is_made else item, opened)
        return item

    def _replace_contents(self, container: Any, opened: set[int]) -> None:
        kind: Any = list if isinstance(container, list) else dict
        for key, part in list(enumerate(container) if kind is list else dict.items(container)):
            if type(key) is Number:
                del container[key]
                container[key.original] = self._real(part, opened)
            elif (real := self._real(part, opened)) is not part:
                kind.__setitem__(container, key, real)
