"""Runs a function once on stand-ins, and gives the program that does what it did."""

import contextlib
import inspect
import operator
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from attnc._errors import UnsupportedError
from attnc._ir.algebra import at_place
from attnc._ir.nodes import Place, Trace, active, current, refusal
from attnc.torch._trace import subclasses
from attnc.torch._trace.capture import Capture
from attnc.torch._trace.detaching import has_gradient
from attnc.torch._trace.dispatch import PACKAGES, Traced, place_of, unwrap
from attnc.torch._trace.maxima import by_rows
from attnc.torch._trace.modes import beneath_users_modes
from attnc.torch._trace.program import Program
from attnc.torch._trace.roles import index_of
from attnc.torch._trace.saved_lse import Trainable
from attnc.torch._trace.scatters import as_gathers, as_masks
from attnc.torch._trace.side_products import store_side_products
from attnc.torch._trace.steps import Route
from attnc.torch._trace.stored_tops import store_tops
from attnc.torch._trace.values import Value

_RECURSION_LIMIT = 10_000  # a formula is as deep as its function is long
_STAND_INS = re.compile(
    r"\b(ObjectProxy|ContainerProxy|Number|Traced|_Type|_Super)\b|match pattern"
)
_one_at_a_time = threading.RLock()  # since all threads share that limit

Pack = Callable[[list[torch.Tensor]], Any]


class Call(NamedTuple):
    """The root from which everything is captured."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[str, ...]  # the names of the last arguments


class Recording(NamedTuple):
    program: Program
    pack: Pack  # gives the results the form that the function did
    route: Route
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


def _flatten(result: Any, values: dict[int, Value]) -> Pack:
    """Fills `values` by the id of each tensor, so one that is returned twice is computed once."""
    if isinstance(result, torch.Tensor):
        if type(result) is Traced and (names := list(result.traced_attributes)):
            raise refusal(f"a result would lose its attribute {names[0]}; set that outside")
        values[id(result)] = unwrap(result)
        pick = operator.itemgetter(list(values).index(id(result)))
        if type(result) is Traced and subclasses.is_inherited(kind := result.traced_class):
            return lambda tensors: pick(tensors).as_subclass(kind)
        return pick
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


def _stand_ins(call: Call, capture: Capture) -> tuple[Any, list[Any]]:
    """For the function and its arguments. None of the user's code runs."""
    capture.reach(0, "keywords", operator.attrgetter("keywords"), "")
    given = capture.note(0, operator.attrgetter("args"), len)
    is_own = str(getattr(call.function, "__module__", "")).startswith("attnc.")
    args = [
        capture.operand(given, n, x)
        if is_own
        else capture.reach(given, n, operator.itemgetter(n), x)
        for n, x in enumerate(_names(call))
    ]
    function = capture.reach(0, "function", operator.attrgetter("function"), "self")
    trace = capture.trace
    tensors = sorted((trace.slots[slot] for slot in capture.tensors), key=lambda t: not t.ndim)
    trace.device = next((t.device for t in tensors), trace.device)
    return function, args


def _run(call: Call, capture: Capture, function: Any, args: list[Any]) -> Any:
    count = len(args) - len(call.keywords)
    try:
        with beneath_users_modes(capture.mode):
            result = function(*args[:count], **dict(zip(call.keywords, args[count:], strict=True)))
    except (AttributeError, TypeError) as error:
        if not _STAND_INS.search(str(error)):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if not x.filename.startswith(PACKAGES)] or frames
        with at_place(Place(own[-1].filename, own[-1].lineno or 0, own[-1].name)):
            raise refusal(
                f"this needs the real object, where a trace has a stand-in ({error}); do it "
                "outside the function, and pass the result in"
            ) from error
    if capture.trace.refused:  # without a trace, the handler wouldn't have run
        raise UnsupportedError(capture.trace.refused)
    capture.finish()
    return result


def _refuse_identity_of_numbers(capture: Capture) -> None:
    """Each captured number has a stand-in of its own, so `is` holds for no two."""
    trace = capture.trace
    numbers = [x for x in trace.symbols if x.axis is None and x.formula is None]
    for number in (x for x in numbers if x.name in capture.compared):
        if isinstance(trace.slots[capture.steps[number.slot - 1].parent], tuple | list):
            continue  # the name is its container's
        trace.reusable = False
        if sum(trace.slots[x.slot] is trace.slots[number.slot] for x in numbers) > 1:
            raise refusal(f"compares the number {number.name} with `is`; use ==, or None")


def _for_a_kernel(results: list[Value], pack: Pack) -> tuple[list[Value], Pack]:
    """What the kernel is to give, and a `pack` that also does the rest."""
    steps: list[tuple[int, Callable[[torch.Tensor], torch.Tensor]]] = []
    for n, value in enumerate(results):
        element = value.at(index_of(value))  # which makes the twins that it reads
        if current().twins and not has_gradient(element):
            steps.append((n, torch.Tensor.detach))
        if found := by_rows(value):
            results[n] = found[0]
            steps.append((n, found[1]))

    def finish(tensors: list[torch.Tensor]) -> Any:
        for n, step in steps:
            tensors[n] = step(tensors[n])
        return pack(tensors)

    return results, finish if steps else pack


def _program(results: list[Value], pack: Pack, exact: bool) -> tuple[Program, Pack]:
    """A choice of keys that no gather can serve stays the mask that it was written as."""
    store_side_products(results)
    kind = Trainable if current().records and not exact else Program
    with contextlib.suppress(UnsupportedError):
        if gathered := as_gathers(results, exact):
            gathered, its_pack = _for_a_kernel(gathered, pack)
            return kind(gathered, exact), its_pack
    results, pack = _for_a_kernel(results, pack)
    with as_masks():
        return kind(results, exact), pack


def trace_call(
    call: Call, exact: bool = False, kind: type[Program] = Program, merges: bool = False
) -> tuple[Recording, list[Any]]:
    """Also gives this call's slots.

    A tensor that is given twice is two inputs, so that the trace also serves a call with two. With
    `merges` it is one, as it must be for a function that may ask `k is v`.
    """
    name = getattr(call.function, "__name__", type(call.function).__name__)
    trace = Trace(torch.device("cpu"), place_of(name.lstrip("_")), torch._C.DisableTorchFunction)
    with _activated(trace), contextlib.closing(Capture(call, exact, merges)) as capture:
        function, args = _stand_ins(call, capture)
        may_ask = capture.compared or (not exact and (capture.has_proxies or not trace.reusable))
        if capture.has_repeats and may_ask:
            return trace_call(call, exact, kind, merges=True)
        capture.merges |= not exact
        result = _run(call, capture, function, args)
        if capture.has_repeats and capture.compared:
            return trace_call(call, exact, kind, merges=True)
        _refuse_identity_of_numbers(capture)
        values: dict[int, Value] = {}
        pack = _flatten(result, values)
        if not values:
            raise refusal("returned no tensor")
        results = list(values.values())
        if kind is Program:
            store_tops(results, exact)
            program, pack = _program(results, pack, exact)
        else:
            program = kind(results, exact)
        notes = capture.route(), capture.tensors, capture.kept
        return Recording(program, pack, *notes, trace.reusable), list(trace.slots)
