"""Products of float32 or float64 tensors. They take 16 bits where that loses nothing."""

from collections.abc import Sequence

import torch

from attnc._ir import algebra
from attnc._ir.algebra import apply, parts_of
from attnc._ir.nodes import BINDERS, Node, current, intern, walk
from attnc.torch._trace.values import HALVES


def _types(node: Node) -> set[torch.dtype]:
    """The 16-bit types that hold each of its values, or in which the function had it before."""
    trace = current()
    if node in trace.halves:
        return {trace.halves[node]}
    if node.op == "load":
        return {trace.sources[node.attr].dtype} & set(HALVES)
    if node.op == "const":
        return {
            t for t in HALVES if torch.tensor(node.attr, dtype=t, device="cpu").item() == node.attr
        }
    if node.op == "mul":
        for x, mask in node.args, node.args[::-1]:
            if mask.op == "select" and all(
                a.op == "const" and a.attr in (-1, 0, 1) for a in mask.args[1:]
            ):
                return _types(x)
    parts: Sequence[Node] = ()
    if node.op in ("neg", "abs", "checked", "detach"):
        parts = node.args[:1]
    elif node.op in ("select", "min", "max"):
        parts = node.args[-2:]
    elif node.op == "concat":
        parts = parts_of(node)[2]
    return set.intersection(*map(_types, parts)) if parts else set()


def _peeled(node: Node, var: Node) -> tuple[Node, list[tuple[str, Node]]]:
    """Less the factors and divisors that are the same all along the sum, and those."""
    if node.op in ("mul", "div") and node not in current().halves:
        for x, factor in (node.args, node.args[::-1])[: 2 if node.op == "mul" else 1]:
            if var.attr not in factor.free and var.attr in x.free:
                rest, factors = _peeled(x, var)
                return rest, [*factors, (node.op, factor)]
    return node, []


def _is_normalized(weights: Node) -> bool:
    parts = walk(weights, lambda node: node.op not in BINDERS)
    return any(x.op in ("sum", "logsumexp") and x.args[1].per_score for x in parts)


def rounds_widened_weights(result: Node) -> bool:
    return any(x.op == "mix" and x.args[-1].op == "widened" for x in walk(result))


def widened_dot(var: Node, a: Node, b: Node, rows: Sequence[Node], dtype: torch.dtype) -> Node:
    """In 16 bits if its operands were widened from those. Else it keeps `dtype`.

    Weights are rounded to the values' type. Those of float16 must add up to one, or they may leave
    its range.
    """
    operands, factors, types = [], [], set(HALVES)
    for node in a, b:
        if not node.per_score:
            node, own = _peeled(node, var)
            factors += own
            types &= _types(node)
        elif node not in current().halves and not _is_normalized(node):
            types.discard(torch.float16)
        operands.append(node)
    half = next((t for t in HALVES[::-1] if t in types), dtype)
    precision = intern("widened", "int", attr=half)
    product = algebra.dot(var, operands[0], operands[1], rows, precision)
    for step, factor in factors:
        product = apply(step, product, factor)
    return product
