"""A top-k that more than a result's own element uses, as an attention does its chosen keys.

A program of its own computes it first, and the kernel reads it as a table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attnc._ir.nodes import BINDERS, Source, current, refusal, walk
from attnc.torch._trace.detaching import has_gradient
from attnc.torch._trace.dtypes import TYPES
from attnc.torch._trace.ops.ranks import Ranking
from attnc.torch._trace.program import Program
from attnc.torch._trace.roles import element_of
from attnc.torch._trace.selections import is_selection
from attnc.torch._trace.values import Value, kind_of, table_value


class Earlier(NamedTuple):
    """One of the results of a program that takes the same slots."""

    program: Program
    result: int


def _kinds_used(best: Ranking, users: Sequence[Value]) -> set[str]:
    tops = (x for value in users for x in walk(element_of(value)) if x.op == "top")
    return {x.kind for x in tops if x.args[0].attr == best.key}


def _store(best: Ranking, kinds: set[str], exact: bool) -> None:
    parts = {"values": (best.values, torch.float32), "indices": (best.indices, torch.int32)}
    wanted = [name for name, kind in (("values", "float"), ("indices", "int")) if kind in kinds]
    results = [Value(x.shape, dtype, x.at) for x, dtype in map(parts.__getitem__, wanted)]
    for value in results:
        value.place = best.values.place
    program = Program(results, exact)
    for n, name in enumerate(wanted):
        value, dtype = parts[name]
        source = Source(name, 0, value.shape, dtype, TYPES[dtype], True)
        value.stored = table_value(source._replace(compute=Earlier(program, n)), kind_of(dtype))
    current().revision += 1


def _refuse_returning(results: Sequence[Value], stored: set[int]) -> None:
    selections = list(filter(is_selection, results))
    others = [element_of(value) for value in results if value not in selections]
    if selections and any(map(has_gradient, others)):
        raise refusal(
            "a function with a gradient can't also return a top-k; fuse that apart",
            element_of(selections[0]),
        )
    for element in others:
        parts = list(walk(element))
        reads = any(x.op == "load" and x.attr in stored for x in parts)
        if reads and all(x.op not in BINDERS for x in parts):
            raise refusal(
                "a top-k can be returned only whole, through pointwise ops, and only if nothing "
                "else uses it; return it from a function of its own, and go on from there",
                element,
            )


def store_tops(results: Sequence[Value], exact: bool) -> None:
    """Leaves no `top` node but in a result that is a selection."""
    trace = current()
    rankings: list[Ranking] = trace.rankings
    if not rankings:
        return
    for value in results:
        element_of(value)  # which settles the rankings' orders
    inner = [value for value in results if not is_selection(value)]
    needed = [(x, _kinds_used(x, results)) for x in rankings if _kinds_used(x, inner)]
    first = len(trace.sources)
    for best, kinds in needed:  # a later one may rank by an earlier one
        _store(best, kinds, exact)
    sources = enumerate(trace.sources[first:], first)
    _refuse_returning(results, {n for n, x in sources if isinstance(x.compute, Earlier)})
