"""Tells a float64 bias far below zero from a mask.

float32 leaves such a bias no fraction. That is harmless if its row has a higher score, which then
takes all the weight. A row with none is NaN.
"""

import math

from attnc._ir.algebra import apply, at_place, rebuild
from attnc._ir.nodes import Node, const, intern, refusal, walk
from attnc._ir.proofs import both, either

HUGE = 2.0**20
_ABSORBING = 2.0**63  # from here on float64 loses the score too


def rounded(bias: Node, is_huge: Node, sign: str) -> Node:
    """Marks a term that is about to be added or subtracted, as `sign` says."""
    return intern("nan_if", "float", (is_huge, bias), sign)


def is_bias(node: Node) -> bool:
    return node.op == "nan_if" and node.attr is not None


def _is_sunk(x: Node) -> Node:
    return both(apply("lt", x, const(-HUGE)), apply("lt", const(-_ABSORBING), x))


def guarded_rows(root: Node) -> Node:
    """NaN where the top of a row with such a bias is far below zero."""
    tops = [
        x
        for x in walk(root)
        if x.op in ("logsumexp", "amax") and x is not root and x.kind == "float"
        if x.args[1].per_score and any(map(is_bias, walk(x)))
    ]
    for top in tops:
        if not top.free <= root.free:
            raise refusal("can't check this float64 bias; cast it to float32", top)
    return intern("nan_if", "float", (either(*map(_is_sunk, tops)), root)) if tops else root


def guarded_scores(root: Node) -> Node:
    """A lone region sees no row, so there only a power of ten passes for a mask."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            args = [visit(arg) for arg in node.args]
            with at_place(node.place):
                if is_bias(node):
                    bias = args[1] if node.attr == "add" else apply("neg", args[1])
                    powers = range(math.ceil(math.log10(HUGE)), math.ceil(math.log10(_ABSORBING)))
                    others = (apply("ne", bias, const(-(10.0**n))) for n in powers)
                    args[0] = either(args[0], both(_is_sunk(bias), *others))
                done[node] = node if args == list(node.args) else rebuild(node, args)
        return done[node]

    return visit(root)
