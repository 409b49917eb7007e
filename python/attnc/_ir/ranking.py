"""Formulas of a row's top k.

A `top` node is the score or the index of one of the chosen keys. Its arguments are the key's
variable, the score, which of the chosen keys it is, and how many there are.
"""

import math
from collections.abc import Callable

from attnc._ir import algebra
from attnc._ir.algebra import apply, at_place, convert, rebuild
from attnc._ir.nodes import BINDERS, Node, const, intern, walk
from attnc._ir.proofs import both, either


def top(var: Node, score: Node, column: Node, count: Node, is_sorted: bool, index: bool) -> Node:
    return intern("top", "int" if index else "float", (var, score, column, count), is_sorted)


def tops_in(root: Node) -> list[Node]:
    """Those outside any product or reduction."""
    return [x for x in walk(root, lambda x: x.op not in BINDERS) if x.op == "top"]


def rewritten(root: Node, rule: Callable[[Node], Node | None]) -> Node:
    """From the leaves up. `rule` gets each node with its new arguments, and may replace it."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node.op == "var" or node.uniform:
            return node
        if node not in done:
            args = tuple(map(visit, node.args))
            with at_place(node.place):
                own = node if args == node.args else rebuild(node, args)
                done[node] = rule(own) or own
        return done[node]

    return visit(root)


def is_head_sum(node: Node, key: str) -> bool:
    """Whether it adds scores up along another axis than that of the variable `key`."""
    return node.op == "sum" and node.args[1].per_score and key in node.free


def with_head_sums(score: Node, var: Node) -> Node:
    """A product of the heads' weights and their scores, as the sum that it is."""

    def rule(node: Node) -> Node | None:
        if node.op != "mix" or var.attr not in node.args[1].free:
            return None
        return algebra.reduce("sum", node.args[0], apply("mul", *node.args[1:3]))

    return rewritten(score, rule)


def head_sums_in(score: Node, var: Node) -> list[Node]:
    return [x for x in walk(score, lambda x: x.op not in BINDERS) if is_head_sum(x, var.attr)]


def is_among_top(var: Node, row: Node, key: Node, score: Node, count: Node) -> Node:
    """Whether `key`, which has `score`, is one of the `count` best. Of equal ones the first win.

    A second ranking finds the last key that ties and wins. float32 tells 2^24 keys apart.
    """
    row, score = (apply("fmin", x, const(math.inf)) for x in (row, score))  # NaN comes first
    least = intern("kth", "float", (var, row, count))
    order, own = (apply("neg", convert(x, "float")) for x in (var, key))
    tied = apply("select", apply("eq", row, least), order, const(-math.inf))
    ties = apply("select", apply("lt", least, row), const(math.inf), tied)
    last = intern("kth", "float", (var, ties, count))
    wins = both(apply("eq", score, least), apply("le", last, own))
    return either(apply("lt", least, score), wins)
