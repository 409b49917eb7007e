"""Copies a function with stand-ins for all that it can reach, and notes the way to each.

The notes are `Step`s. A later call follows them from its own function and arguments, which finds
its tensors and numbers afresh, and checks that all else is as it was.
"""

import dis
import enum
import functools
import itertools
import logging
import math
import numbers
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from attnc._trace import attentions
from attnc._trace.dispatch import Memory, direct, wrap
from attnc._trace.nodes import Symbol, current, new_symbol
from attnc._trace.numbers import Number
from attnc._trace.ops.factories import causal_bias, is_causal_bias
from attnc._trace.proxies import BUILTINS, ContainerProxy, ObjectProxy, plain
from attnc._trace.values import source_value
from attnc.torch._sdpa import scaled_dot_product_attention

# Their functions give the same result for the same arguments, and nobody rebinds their members.
_LIBRARIES = {
    *("abc", "builtins", "collections", "contextlib", "dataclasses", "einops", "functools"),
    *("itertools", "logging", "math", "operator", "torch", "typing", "warnings"),
    *("enum", "_functools", "_operator"),
}
_OWN = ("attnc._trace.attentions", "attnc.torch._flex")  # their functions take stand-ins
_FLASH = ("attnc.torch._flash", "attnc.torch._kvcache")
_CONSTANTS = (
    *(type(None), bool, str, bytes, range, frozenset, type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_CODE = operator.attrgetter("__code__")


class Step(NamedTuple):
    """Fills the next slot with `get` of an earlier one, for which `test` must give `expected`."""

    get: Callable[[Any], Any]
    parent: int
    test: Callable[[Any], Any]
    expected: Any


def follow(
    steps: Sequence[Step], aliases: Sequence[tuple[int, int]], root: Any
) -> list[Any] | None:
    """The slots of another call, if it has the structure of the traced one."""
    slots = [root]
    try:
        for get, parent, test, expected in steps:
            value = get(slots[parent])
            found = test(value)
            if found is not expected and found != expected:
                return None
            slots.append(value)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    for first, second in aliases:
        if slots[first] is not slots[second]:
            return None
    return slots


def _tensor_kind(x: torch.Tensor) -> tuple[Any, ...]:
    return type(x), x.dtype, x.device, x.ndim, x.layout, x.is_nested, x.is_neg()


def _in_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _is_fixed(value: Any) -> bool:
    """Whether it is a library's module, class or function, which its identity describes."""
    if isinstance(value, types.ModuleType):
        return _in_library(value.__name__)
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
        return module in _OWN or (_in_library(module) and not value.__closure__)
    if isinstance(value, type | types.BuiltinFunctionType):
        return _in_library(value.__module__)
    pure = logging.Logger | types.MethodDescriptorType | torch._ops.OpOverloadPacket
    return isinstance(value, pure) or type(value).__name__ == "ufunc"


def _has_own_methods(value: Any) -> bool:
    """Whether its class has code of the user's, which runs unwatched."""
    return any(
        isinstance(member, types.FunctionType | property | classmethod | staticmethod)
        for base in type(value).__mro__
        if not _in_library(base.__module__)
        for name, member in vars(base).items()
        if name[0] != "_"
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _cell(number: int) -> Callable[[Any], Any]:
    return lambda function: function.__closure__[number].cell_contents


class Capture:
    def __init__(self, root: Any) -> None:
        self.trace = current()
        self.trace.slots.append(root)
        self.steps: list[Step] = []
        self.aliases: list[tuple[int, int]] = []
        self.tensors: list[int] = []
        self.kept: list[Any] = []  # what a step knows by its id
        self._by_identity: dict[int, tuple[int, Any, Any]] = {}  # slot, stand-in, original
        self._by_path: dict[tuple[int, Any], Any] = {}
        self._write_backs: list[Callable[[], None]] = []

    def note(self, parent: int, get: Callable[[Any], Any], test: Callable[[Any], Any]) -> int:
        slots = self.trace.slots
        with torch._C.DisableTorchFunction():
            slots.append(get(slots[parent]))
            self.steps.append(Step(get, parent, test, test(slots[-1])))
        return len(slots) - 1

    def reach(self, parent: int, key: Any, get: Callable[[Any], Any], name: str) -> Any:
        """The stand-in for `get` of a slot. `key` tells it from the slot's other members."""
        if (parent, key) not in self._by_path:
            with torch._C.DisableTorchFunction():
                self._by_path[parent, key] = self._stand_in(parent, get, name)
        return self._by_path[parent, key]

    def forget(self, parent: int, key: Any, stand_in: Any) -> None:
        """The function has set this member itself."""
        self._by_path[parent, key] = stand_in

    def finish(self) -> None:
        """Applies the copies' assignments to `nonlocal` and `global` names."""
        for write_back in self._write_backs:
            write_back()

    def _member(self, slot: int, name: str, label: str | None = None) -> Any:
        return self.reach(slot, name, operator.attrgetter(name), label or name)

    def _stand_in(self, parent: int, get: Callable[[Any], Any], name: str) -> Any:
        value = get(self.trace.slots[parent])
        note = functools.partial(self.note, parent, get)
        if is_causal_bias(value):
            slot = note(type)
            return wrap(causal_bias(lambda member: self._member(slot, member)))
        if isinstance(value, torch.Tensor):
            self.tensors.append(note(_tensor_kind))
            return wrap(source_value(name, value, self.tensors[-1]), Memory(is_input=True))
        if value is None or _is_fixed(value) or type(value) is bool:
            self.kept.append(value)
            note(id)
            return direct(value)
        if isinstance(value, (*_CONSTANTS, tuple)) and _has_own_methods(value):
            self.trace.reusable = False
        if isinstance(value, _CONSTANTS):
            note(lambda x: (type(x), x))
            return value
        if isinstance(value, numbers.Real):
            return self._number(value, note, name)
        if isinstance(value, tuple):
            slot = note(lambda x: (type(x), len(x)))
            items = [self.reach(slot, n, operator.itemgetter(n), name) for n in range(len(value))]
            return getattr(type(value), "_make", tuple)(items)
        if isinstance(value, slice):
            slot = note(type)
            return slice(*(self._member(slot, part, name) for part in ("start", "stop", "step")))
        if isinstance(value, types.MethodType):
            return self._method(value, note(type), name)
        if id(value) in self._by_identity:
            first, stand_in, _ = self._by_identity[id(value)]
            self.aliases.append((first, note(type)))
            return stand_in
        if value is scaled_dot_product_attention:
            self.kept.append(value)
            note(id)
            return attentions.nested_attention
        if isinstance(value, types.FunctionType) and value.__module__ in _FLASH:
            note(_CODE)
            return functools.partial(attentions.refuse_flash, value.__name__)
        if isinstance(value, types.FunctionType):
            return self._function(value, note(_CODE))
        return self._object(value, note(type), name)

    def _method(self, method: Any, slot: int, name: str) -> Any:
        function, owner = (self._member(slot, part, name) for part in ("__func__", "__self__"))
        base: Any = torch.autograd.Function
        if method.__func__ is not base.apply.__func__:
            return types.MethodType(function, owner)
        current().alters_gradients = "an autograd.Function"
        if method.__self__.setup_context is not base.setup_context:
            return owner.forward
        return functools.partial(owner.forward, torch.autograd.function.FunctionCtx())

    def _number(self, value: Any, note: Callable[..., int], name: str) -> Any:
        if not isinstance(value, numbers.Integral) and not math.isfinite(value):
            note(repr)  # the compiler must see an infinity to know a mask
            return float(value)
        slot = note(type)
        whole = isinstance(value, numbers.Integral)
        return Number(new_symbol(Symbol(name, slot), "int" if whole else "float"))

    def _object(self, value: Any, slot: int, name: str) -> Any:
        stand_in: Any
        if isinstance(value, functools.partial):
            function, args, keywords = (self._member(slot, x) for x in ("func", "args", "keywords"))
            stand_in = functools.partial(function, *args, **keywords)
        elif type(value).__name__ in ("Fused", "_lru_cache_wrapper"):
            stand_in = self._member(slot, "__wrapped__", name)
            if type(value).__name__ == "Fused" and self._member(slot, "_deterministic"):
                attentions.sum_in_order()
        elif type(value) in (list, dict, set) or type(value).__module__ == "collections":
            stand_in = ContainerProxy(self, slot, name)
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            stand_in = ObjectProxy(self, slot, name)
        else:
            self.trace.reusable = False  # its state is out of sight
            stand_in = value
        self._by_identity[id(value)] = slot, stand_in, value
        return stand_in

    def _function(self, function: types.FunctionType, slot: int) -> Any:
        code, library = function.__code__, _in_library(function.__globals__.get("__name__"))
        scope = function.__globals__ if library else BUILTINS | function.__globals__
        cells = tuple(types.CellType() for _ in code.co_freevars)
        copy = types.FunctionType(code, scope, function.__name__, None, cells)
        self._by_identity[id(function)] = slot, copy, function
        for n, (name, cell) in enumerate(zip(code.co_freevars, cells, strict=True)):
            try:
                contents = _cell(n)(function)
            except ValueError:  # not assigned yet
                continue
            cell.cell_contents = (
                contents if name == "__class__" else self.reach(slot, n, _cell(n), name)
            )
        if function.__defaults__:
            defaults = self.note(slot, operator.attrgetter("__defaults__"), len)
            names = code.co_varnames[: code.co_argcount][-len(function.__defaults__) :]
            copy.__defaults__ = tuple(
                self.reach(defaults, n, operator.itemgetter(n), x) for n, x in enumerate(names)
            )
        if function.__kwdefaults__:
            copy.__kwdefaults__ = dict(self._member(slot, "__kwdefaults__"))
        if not library:
            self.note(slot, vars, len)
            for name in sorted(vars(function).keys() - {"__wrapped__"}):
                setattr(copy, name, self._member(slot, name))
            self._fill_scope(function, copy, slot)
        return copy

    def _fill_scope(
        self, function: types.FunctionType, copy: types.FunctionType, slot: int
    ) -> None:
        """Gives the copy stand-ins for the globals that its code names."""
        scope, free = function.__globals__, function.__code__.co_freevars
        home = None
        for instruction, following in itertools.pairwise(_instructions(function.__code__)):
            kind, name = instruction.opname, instruction.argval
            if kind == "LOAD_GLOBAL" and name in scope:
                home = home or self._scope_slot(scope, slot)
                copy.__globals__[name] = self.reach(home, name, operator.itemgetter(name), name)
            elif (
                kind == "LOAD_GLOBAL" and name in ("super", "globals", "eval", "open", "input")
            ) or (kind == "IMPORT_NAME" and not _in_library(name)):
                self.trace.reusable = False
            elif kind in ("LOAD_ATTR", "LOAD_METHOD") and name == "__class__":  # has no stand-in
                self.trace.reusable &= following.argval in ("__name__", "__qualname__")
            elif kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in free):
                self._write_backs.append(functools.partial(_write_back, function, copy, name))

    def _scope_slot(self, scope: dict[str, Any], function: int) -> int:
        slot = self.note(function, operator.attrgetter("__globals__"), type)
        if (0, id(scope)) not in self._by_path:
            self._by_path[0, id(scope)] = slot
        first: int = self._by_path[0, id(scope)]
        if first != slot:
            self.aliases.append((first, slot))
        return first


def _write_back(function: Any, copy: Any, name: str) -> None:
    if name in function.__code__.co_freevars:
        n = function.__code__.co_freevars.index(name)
        function.__closure__[n].cell_contents = plain(_cell(n)(copy))
    elif name in copy.__globals__:
        function.__globals__[name] = plain(copy.__globals__[name])
