"""Copies of functions whose free variables, globals and attributes hold stand-ins."""

import builtins
import dis
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from attnc._ir.algebra import at_place
from attnc._ir.nodes import Place, refusal
from attnc.torch._trace.captor import Captor
from attnc.torch._trace.libraries import in_library
from attnc.torch._trace.reflection import builtins_for
from attnc.torch._trace.steps import computed

_UNSET: Any = object()
_UNWATCHED = ("globals", "eval", "exec", "open", "input")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _free_variable(number: int) -> Callable[[Any], Any]:
    return lambda function: function.__closure__[number].cell_contents


def _is_assigned(number: int) -> Callable[[Any], bool]:
    return lambda function: _contents(function.__closure__[number]) is not _UNSET


def _has(name: str) -> Callable[[Any], bool]:
    return lambda names: name in names


class _Variable:
    """A name in a real cell or dictionary, and in the one that the copies use."""

    def __init__(self, place: Place, real: Any, copy: Any, reach: Callable[[], Any]) -> None:
        self.place, self.name = place, place.op
        self._real, self._copy, self._reach = real, copy, reach
        self._seen = self._given = _UNSET

    def _get(self, home: Any) -> Any:
        return _contents(home) if type(home) is types.CellType else home.get(self.name, _UNSET)

    def _set(self, home: Any, item: Any) -> None:
        if type(home) is not types.CellType:
            home.pop(self.name, None) if item is _UNSET else home.update({self.name: item})
        elif item is _UNSET:
            del home.cell_contents
        else:
            home.cell_contents = item

    def is_stale(self) -> bool:
        return self._get(self._real) is not self._seen

    def load(self) -> None:
        if self.is_stale():
            self._seen = self._get(self._real)
            self._given = _UNSET if self._seen is _UNSET else self._reach()
            self._set(self._copy, self._given)

    def store(self, capture: Captor) -> None:
        item = self._get(self._copy)
        if item is not self._given:
            capture.trace.reusable = False
            computed.results.clear()
            self._seen, self._given = capture.stored(item, place=self.place), item
            self._set(self._real, self._seen)


class Functions:
    """Copies that share a cell or a module's globals share the copy of it."""

    def __init__(self, capture: Captor) -> None:
        self._capture = capture
        self._builtins = builtins_for(capture)
        self._cells: dict[int, tuple[int | None, types.CellType]] = {}  # the contents' slot
        self._scopes: dict[int, tuple[int, dict[str, Any]]] = {}
        self._variables: dict[tuple[int, str], _Variable] = {}
        self._copies: list[tuple[types.FunctionType, types.FunctionType]] = []

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def is_copied_scope(self, scope: object) -> bool:
        return any(scope is copy for _, copy in self._scopes.values())

    def load(self) -> None:
        """Shows the copies what real code has assigned."""
        for variable in list(self._variables.values()):
            variable.load()

    def store(self) -> None:
        """Shows real code what the copies have assigned."""
        for variable in self._variables.values():
            variable.store(self._capture)

    def finish(self) -> None:
        for variable in self._variables.values():
            if variable.is_stale() and not self._capture.trace.reusable:
                with at_place(variable.place):
                    raise refusal(
                        "code that attnc can't follow, such as a generator, assigns this variable "
                        "during the call; assign it outside the function, or keep it in an object"
                    )
        self.store()
        for function, copy in self._copies:
            for name in vars(copy).keys() - vars(function).keys():
                self._capture.trace.reusable = False
                setattr(function, name, self._capture.stored(vars(copy)[name]))

    def copy(self, function: types.FunctionType, slot: int, register: Callable[[Any], None]) -> Any:
        """`register` gets the copy before it is filled, since a function may reach itself."""
        capture, code = self._capture, function.__code__
        library = in_library(function.__globals__.get("__name__"))
        scope = function.__globals__ if library else self._scope(function, slot)[1]
        closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
        cells = [
            cell
            if name == "__class__"
            else self._cells.setdefault(id(cell), (None, types.CellType()))[1]
            for name, cell in closure
        ]
        copy = types.FunctionType(code, scope, function.__name__, None, tuple(cells))
        register(copy)
        for n, name in enumerate(code.co_freevars):
            if name != "__class__":
                self._fill_cell(function, slot, n)
        if function.__defaults__:
            defaults = capture.note(slot, operator.attrgetter("__defaults__"), len)
            names = code.co_varnames[: code.co_argcount][-len(function.__defaults__) :]
            copy.__defaults__ = tuple(
                capture.reach(defaults, n, operator.itemgetter(n), x) for n, x in enumerate(names)
            )
        if function.__kwdefaults__:
            copy.__kwdefaults__ = dict(capture.member(slot, "__kwdefaults__"))
        if not library:
            self._copies.append((function, copy))
            attributes = capture.note(slot, vars, len)
            for name in sorted(vars(function).keys() - {"__wrapped__"}):
                self._watch(code, name, vars(function), vars(copy), attributes)
            self._scan(function)
        return copy

    def _watch(
        self, code: types.CodeType, name: str, real: Any, copy: Any, slot: int, n: int | None = None
    ) -> None:
        """The variable is item `name` of the slot, or else its function's free variable `n`."""
        if (id(real), name) not in self._variables:
            get = operator.itemgetter(name) if n is None else _free_variable(n)
            reach = functools.partial(self._capture.reach, slot, (name, n), get, name)
            place = Place(code.co_filename, code.co_firstlineno, name)
            variable = self._variables[id(real), name] = _Variable(place, real, copy, reach)
            variable.load()

    def _fill_cell(self, function: types.FunctionType, slot: int, n: int) -> None:
        capture, code = self._capture, function.__code__
        cell = (function.__closure__ or ())[n]
        first, copy = self._cells[id(cell)]
        if _contents(cell) is _UNSET:
            capture.note(slot, _is_assigned(n), bool)
        elif first is None:
            self._cells[id(cell)] = len(capture.trace.slots), copy  # the next to be filled
        else:
            capture.aliases.append((first, capture.note(slot, _free_variable(n), type)))
        self._watch(code, code.co_freevars[n], cell, copy, slot, n)

    def _scope(self, function: types.FunctionType, slot: int) -> tuple[int, dict[str, Any]]:
        real = function.__globals__
        own = self._capture.note(slot, operator.attrgetter("__globals__"), type)
        if id(real) in self._scopes:
            self._capture.aliases.append((self._scopes[id(real)][0], own))
        else:
            self._scopes[id(real)] = own, self._builtins | {"globals": lambda: real} | real
        return self._scopes[id(real)]

    def _scan(self, function: types.FunctionType) -> None:
        """Gives the copy stand-ins for the globals that its code names."""
        capture, code, real = self._capture, function.__code__, function.__globals__
        home, scope = self._scopes[id(real)]
        # The standard library's `is` on numbers is only ever a shortcut.
        is_standard = str(function.__module__).partition(".")[0] in sys.stdlib_module_names
        for instruction, following in itertools.pairwise(_instructions(code)):
            kind, name = instruction.opname, instruction.argval
            if following.opname == "IS_OP" and kind != "LOAD_CONST":
                operand = name[-1] if isinstance(name, tuple) else str(name)
                capture.compared.add("" if is_standard else operand)
            if kind.startswith("LOAD_") and name in ("is_", "is_not"):  # those of `operator`
                capture.compared.add("")
            if kind == "LOAD_GLOBAL" and name not in real and hasattr(builtins, name):
                capture.trace.reusable &= name not in _UNWATCHED
            elif kind in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
                if name not in real:
                    capture.note(home, _has(name), bool)
                self._watch(code, name, real, scope, home)
            elif kind == "IMPORT_NAME" and not in_library(name):
                capture.trace.reusable = False
            elif kind in ("LOAD_ATTR", "LOAD_METHOD") and name == "__class__":  # a tuple's is real
                capture.trace.reusable &= following.argval in ("__name__", "__qualname__")

    def scan_class(self, kind: type) -> None:
        """For methods that run as they are, on an instance that has no proxy."""
        for base in kind.__mro__:
            for member in () if in_library(base.__module__) else vars(base).values():
                if isinstance(member, types.FunctionType) and any(
                    following.opname == "IS_OP" and instruction.opname != "LOAD_CONST"
                    for instruction, following in itertools.pairwise(_instructions(member.__code__))
                ):
                    self._capture.compared.add("")
