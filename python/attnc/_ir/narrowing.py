"""Casts to 16 bits. They round, but leave that to a matmul or a store that rounds anyway."""

from attnc._ir.algebra import apply, at_place, rebuild
from attnc._ir.nodes import ROUNDINGS, DType, Node, current

# These pass a relative error on as it is.
_FAITHFUL = ("mul", "div", "neg", "select", "concat", "checked", "detach")


def rounded(node: Node, dtype: DType) -> Node:
    """A mask's fill is rounded apart from the scores, so that it still shows."""
    if node.op == "select" and any(arm.uniform for arm in node.args[1:]):
        return apply("select", node.args[0], *(rounded(arm, dtype) for arm in node.args[1:]))
    is_exact = node.op == "load" and current().sources[node.attr].dtype == dtype
    return node if is_exact or node.op == str(dtype) else apply(str(dtype), node)


def before_rounding(root: Node, dtype: DType, along: Node | None = None) -> Node:
    """An element of a 16-bit tensor without its last cast, for an op that rounds it once.

    Only the factors that vary `along` a sum lose theirs. Weights also lose it inside a sum of
    several, which then takes one pass over the scores for each.
    """
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node.kind != "float" or node.uniform or (along and along.attr not in node.free):
            return node
        if node.op in ROUNDINGS:
            return node.args[0] if node.op == str(dtype) else node
        if node not in done:
            passes = node.op in _FAITHFUL or (node.op in ("add", "sub") and node.per_score)
            args = tuple(map(visit, node.args)) if passes else node.args
            with at_place(node.place):
                done[node] = node if args == node.args else rebuild(node, args)
        return done[node]

    return visit(root)
