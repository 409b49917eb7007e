"""Reuses a trace for each call that satisfies all that it assumed."""

from collections.abc import Callable, Hashable
from typing import Any

from torch._C import _DisableTorchDispatch
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling

from attnc._handles import forgetters
from attnc._ir.nodes import Node, evaluate
from attnc.torch._eager.checking import ALWAYS_CHECKS
from attnc.torch._trace.blame import Results, blame
from attnc.torch._trace.bound import bind as bind_program
from attnc.torch._trace.modes import ambient_modes
from attnc.torch._trace.program import Program
from attnc.torch._trace.steps import computed, follow
from attnc.torch._trace.tracer import Call, Recording, trace_call

_MAX_FAMILIES, _MAX_TRACES, _MAX_BOUND = 256, 32, 512

Bind = Callable[[Program, list[Any], Any], Any]  # from a call's slots, and a setting


def family_of(function: object) -> object:
    """What closures of one piece of code share."""
    return id(getattr(function, "__code__", type(function)))


class _Entry:
    def __init__(self, traced: Recording) -> None:
        program = traced.program
        self.traced = traced
        self.bound: dict[Hashable, Any] = {}
        self.numbers = [x.slot for x in program.symbols if x.axis is None and x.formula is None]

    def admits(self, slots: list[Any]) -> bool:
        program = self.traced.program
        try:
            return all(
                evaluate(guard, program.symbols, slots) == outcome
                for guard, outcome in program.guards.items()
            )
        except (ArithmeticError, ValueError):
            return False

    def bound_for(self, slots: list[Any], bind: Bind, setting: Hashable, checked: bool) -> Any:
        """Gives None if the trace doesn't hold for these sizes and numbers."""
        description: list[Any] = [setting]
        for slot in self.traced.tensors:
            description += slots[slot].shape, slots[slot].stride()
        for slot in self.numbers:
            description.append(slots[slot])
        key = tuple(description)
        bound = self.bound.get(key)
        if bound is None and not (checked or self.admits(slots)):
            return None
        if bound is None:
            if len(self.bound) >= _MAX_BOUND:
                self.bound.clear()
            with _DisableTorchDispatch():  # a selective checkpoint's two runs must be alike
                bound = self.bound[key] = bind(self.traced.program, slots, setting)
        return bound


_entries: dict[Hashable, list[_Entry]] = {}
forgetters.append(_entries.clear)


def find(
    family: Hashable, call: Call, kind: type[Program], bind: Bind, setting: Hashable
) -> tuple[Recording, Any, list[Any]]:
    """A trace, what `bind` made of it for such a call, and this call's slots.

    Calls whose traces might serve each other share a `family`.
    """
    family = family, ambient_modes()
    try:
        for entry in _entries.get(family, ()):
            slots = follow(entry.traced.route, call)
            if slots is not None and (bound := entry.bound_for(slots, bind, setting, False)):
                return entry.traced, bound, slots
        traced, slots = trace_call(call, kind=kind)
    finally:
        computed.results.clear()
    entry = _Entry(traced)
    if traced.reusable:
        if len(_entries) >= _MAX_FAMILIES:
            _entries.clear()
        _entries[family] = [entry, *_entries.get(family, ())][:_MAX_TRACES]
    return traced, entry.bound_for(slots, bind, setting, checked=True), slots


def run(family: Hashable, call: Call, schedule: str | None, deterministic: bool = False) -> Any:
    if is_dynamo_compiling():
        return _run_uncompiled(family, call, schedule, deterministic)
    traced, results = launch(family, call, schedule, deterministic)
    return traced.pack(results)


def launch(
    family: Hashable, call: Call, schedule: str | None, deterministic: bool
) -> tuple[Recording, list[Any]]:
    """The kernel's results: the program's own, and then any LSEs that it saves."""
    traced, bound, slots = find(family, call, Program, bind_program, schedule)
    results = bound(slots, deterministic)
    if ALWAYS_CHECKS:
        own = results[: len(traced.program.outputs)]
        blame(traced.program, own, lambda: run_anew(call, schedule))
    return traced, results


def trace_anew(
    call: Call, exact: bool = False, kind: type[Program] = Program
) -> tuple[Recording, list[Any]]:
    """A trace that isn't kept."""
    try:
        return trace_call(call, exact, kind)
    finally:
        computed.results.clear()


def run_anew(call: Call, schedule: str | None) -> Results:
    traced, slots = trace_anew(call)
    return bind_program(traced.program, slots, schedule)(slots)


_run_uncompiled = _disable_dynamo(run)  # torch.compile must not trace the tracer


def graph_text(call: Call, name: str) -> str:
    """The graph for this call, with its numbers as the scalars' defaults."""
    traced, slots = trace_anew(call, exact=True)
    program = traced.program

    def value(node: Node) -> Any:
        return evaluate(node, program.symbols, slots)

    return program.text(program.hints(value), program.graph.unique(name), value)
