"""Casts to 16 bits. They round, but leave that to a matmul or a store that rounds anyway."""

import math
from collections.abc import Callable

from attnc._ir.algebra import apply, at_place, rebuild
from attnc._ir.nodes import ROUNDINGS, DType, Node, const, current

# These pass a relative error on as it is.
_FAITHFUL = ("mul", "div", "neg", "select", "concat", "checked", "detach")


def rounded(node: Node, dtype: DType) -> Node:
    """A mask's fill is rounded apart from the scores, so that it still shows."""
    if node.op == "select" and any(arm.uniform for arm in node.args[1:]):
        return apply("select", node.args[0], *(rounded(arm, dtype) for arm in node.args[1:]))
    is_exact = node.op == "load" and current().sources[node.attr].dtype == dtype
    return node if is_exact or node.op == str(dtype) else apply(str(dtype), node)


def rounded_fill(number: Node, dtype: DType) -> Node:
    """PyTorch refuses a fill that its tensor can't hold. Here that one stays as it is."""
    near = rounded(number, dtype)
    return apply("select", apply("lt", apply("abs", near), const(math.inf)), near, number)


def before_rounding(
    root: Node, dtype: DType, varies: Callable[[Node], bool] = lambda x: not x.uniform
) -> Node:
    """An element of a 16-bit tensor without its last casts, for an op that rounds as much itself.

    Only the parts for which `varies` holds lose theirs. Scores and weights also lose them in each
    term of a sum of 16-bit tensors. A wider sum may be there to show what a cast took away.
    """
    done: dict[tuple[Node, bool], Node] = {}

    def visit(node: Node, is_narrow: bool) -> Node:
        if node.kind != "float" or not varies(node):
            return node
        if node.op in ROUNDINGS:
            return visit(node.args[0], False) if node.op == str(dtype) else node
        if (node, is_narrow) not in done:
            is_sum = is_narrow and node.op in ("add", "sub") and node.per_score
            passes = is_sum or node.op in _FAITHFUL
            args = tuple(visit(arg, is_narrow) if passes else arg for arg in node.args)
            with at_place(node.place):
                done[node, is_narrow] = node if args == node.args else rebuild(node, args)
        return done[node, is_narrow]

    return visit(root, True)


def scores_before_rounding(root: Node, dtype: DType) -> Node:
    return before_rounding(root, dtype, lambda node: node.per_score)
