"""Runs a function once on stand-ins, and gives the program that does what it did."""

import contextlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from attnc._trace.capture import Capture, Step
from attnc._trace.dispatch import Tracing, place_of, unwrap
from attnc._trace.nodes import Trace, active, refusal
from attnc._trace.program import Program
from attnc._trace.values import Value

_RECURSION_LIMIT = 10_000  # a formula is as deep as its function is long
_one_at_a_time = threading.RLock()  # since all threads share that limit


class Call(NamedTuple):
    """The root from which everything is captured."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[str, ...]  # the names of the last arguments


class Recording(NamedTuple):
    program: Program
    pack: Callable[[list[torch.Tensor]], Any]  # gives the results the form that the function did
    steps: list[Step]
    aliases: list[tuple[int, int]]
    tensors: list[int]  # slots
    kept: list[Any]
    reusable: bool


def _names(call: Call) -> list[str]:
    try:
        parameters = list(inspect.signature(call.function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    if isinstance(call.function, torch.nn.Module):
        parameters = list(inspect.signature(call.function.forward).parameters.values())
    count = len(call.args) - len(call.keywords)
    named = [p.name for p in parameters if p.kind != p.VAR_KEYWORD][:count]
    return [*named, *["input"] * (count - len(named)), *call.keywords]


def _flatten(result: Any, values: list[Value]) -> Callable[[list[torch.Tensor]], Any]:
    if isinstance(result, torch.Tensor):
        values.append(unwrap(result))
        return operator.itemgetter(len(values) - 1)
    if result is None:
        return lambda _: None
    if type(result) is dict:
        members = {key: _flatten(item, values) for key, item in result.items()}
        return lambda tensors: {key: member(tensors) for key, member in members.items()}
    if not isinstance(result, tuple | list):
        raise refusal(f"returned a {result.__class__.__name__}; it must return tensors")
    parts, make = (
        [_flatten(item, values) for item in result],
        getattr(result, "_make", type(result)),
    )
    return lambda tensors: make([part(tensors) for part in parts])


@contextlib.contextmanager
def _activated(trace: Trace) -> Iterator[None]:
    with _one_at_a_time:
        limit, token = sys.getrecursionlimit(), active.set(trace)
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            active.reset(token)


def trace_call(
    call: Call, exact: bool = False, kind: type[Program] = Program
) -> tuple[Recording, list[Any]]:
    """Also gives this call's slots."""
    name = getattr(call.function, "__name__", type(call.function).__name__)
    trace = Trace(torch.device("cpu"), place_of(name.lstrip("_")))
    with _activated(trace):
        capture = Capture(call)
        capture.reach(0, "keywords", operator.attrgetter("keywords"), "")
        given = capture.note(0, operator.attrgetter("args"), len)
        args = [
            capture.reach(given, n, operator.itemgetter(n), x) for n, x in enumerate(_names(call))
        ]
        function = capture.reach(0, "function", operator.attrgetter("function"), "self")
        tensors = [trace.slots[slot] for slot in capture.tensors]
        trace.device = next(
            (t.device for t in sorted(tensors, key=lambda t: not t.ndim)), trace.device
        )
        count = len(args) - len(call.keywords)
        values: list[Value] = []
        with Tracing():
            result = function(*args[:count], **dict(zip(call.keywords, args[count:], strict=True)))
        capture.finish()
        pack = _flatten(result, values)
        if not values:
            raise refusal("returned no tensor")
        program = kind(values, exact)
    notes = capture.steps, capture.aliases, capture.tensors, capture.kept
    slots = list(trace.slots)
    trace.slots.clear()  # what outlives the trace must not keep the caller's tensors alive
    return Recording(program, pack, *notes, trace.reusable), slots
