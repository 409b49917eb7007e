"""Bounds on a float that is made from indices, such as the logarithm in T5's buckets."""

import math
from collections.abc import Callable

from attnc._ir.nodes import HOST, Node

Span = tuple[float, float]

_RISING: dict[str, Callable[[float], float]] = {
    name: getattr(math, name) for name in ("log", "log2", "exp", "sqrt", "tanh", "floor", "ceil")
}
_SLACK = 2.0**-10  # more than any rounding, or approximation of the GPU's, is off by
_LARGEST = 2.0**60


def _as_extremum(select: Node) -> str:
    """A clamp of floats is a choice between the operands of its comparison."""
    test, *arms = select.args
    if test.op != "lt" or set(test.args) != set(arms):
        return "select"
    return "min" if test.args[0] is arms[0] else "max"


def _ends(node: Node, leaf: Callable[[Node], Span]) -> list[float]:
    if node.uniform or node.op == "to_float":
        return list(leaf(node if node.uniform else node.args[0]))
    op = _as_extremum(node) if node.op == "select" else node.op
    if op not in (*_RISING, "add", "sub", "mul", "div", "neg", "abs", "min", "max", "select"):
        raise ValueError
    a, b = (_span(arg, leaf) for arg in (node.args[-2:][0], node.args[-1]))
    if op in _RISING:
        return list(map(_RISING[op], a))
    if op in ("neg", "abs"):
        return [*map(HOST[op], a), *([0.0] if op == "abs" and a[0] < 0 else [])]
    if op == "div" and b[0] <= 0 <= b[1]:
        raise ValueError
    return [*a, *b] if op == "select" else [HOST[op](x, y) for x in a for y in b]


def _span(node: Node, leaf: Callable[[Node], Span]) -> Span:
    ends = _ends(node, leaf)
    if not all(abs(end) < _LARGEST for end in ends):
        raise ValueError
    low, high = min(ends), max(ends)
    if node.op in ("floor", "ceil", "select", "min", "max") or node.uniform:
        return low, high
    slack = _SLACK * node.op.startswith("log")  # whose error near 1 isn't relative
    return low - abs(low) * _SLACK - slack, high + abs(high) * _SLACK + slack


def truncated(node: Node, leaf: Callable[[Node], Span]) -> tuple[int, int] | None:
    """Of `node` as an integer, unless it may be NaN. `leaf` bounds integers and uniform floats."""
    try:
        low, high = _span(node, leaf)
    except (ValueError, OverflowError):
        return None
    return int(low), int(high)
