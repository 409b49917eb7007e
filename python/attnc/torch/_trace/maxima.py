"""The greatest score of a head, or of more. The kernel gives each row's, and PyTorch the rest."""

import functools
from collections.abc import Callable

import torch

from attnc._ir import integers
from attnc._ir.algebra import substitute
from attnc._ir.narrowing import before_rounding
from attnc._ir.nodes import BINDERS, Node, const, intern, variable, walk
from attnc.torch._trace.roles import index_of
from attnc.torch._trace.values import Index, Value


def _chain(element: Node) -> tuple[list[Node], Node]:
    """The variables of nested maxima, and what is inside them."""
    variables = []
    while element.op == "amax":
        var, element = element.args
        variables.append(var)
    return variables, element


def _unflattened(variables: list[Node], body: Node) -> tuple[list[Node], Node]:
    """One variable may run over both the queries and the keys."""
    for var in variables:
        for node in walk(body):
            if node.op == "floordiv" and node.args[0] is var and node.args[1].uniform:
                extent, size = var.args[0], node.args[1]
                product = next(x for x in walk(body) if x.op == "scores")
                is_shared = all(var.attr in row.free for row in product.args[3:5])
                if is_shared and integers.mod(extent, size) is const(0):
                    high = variable(integers.floordiv(extent, size), f"{var.attr}h")
                    low = variable(size, f"{var.attr}l")
                    whole = integers.flat_index([high, low], [extent, size])
                    others = [x for x in variables if x is not var]
                    return _unflattened([*others, high, low], substitute(body, {var.attr: whole}))
    return variables, body


def by_rows(value: Value) -> tuple[Value, Callable[[torch.Tensor], torch.Tensor]] | None:
    """If it is such a maximum: the rows' own, and what makes it of them."""
    variables, body = _chain(before_rounding(value.at(index_of(value)), value.dtype))
    if not variables or not body.per_score or body.kind != "float":
        return None
    variables, body = _unflattened(variables, body)
    product = next(x for x in walk(body, lambda x: x.op not in BINDERS) if x.op == "scores")
    query, key = (row.free for row in product.args[3:5])
    keys = [x for x in variables if x.attr in key] or variables[-1:]
    if len(variables) == 1 or len(keys) > 1:
        return None
    rows = [x for x in variables if x.attr in query and x is not keys[0]]
    outer = [x for x in variables if x not in (*rows, *keys)]
    axes = [*outer, *index_of(value), *rows]

    def element(index: Index) -> Node:
        moved = {x.attr: at for x, at in zip(axes, index, strict=True) if x.op == "var"}
        return substitute(intern("amax", "float", (keys[0], body)), moved)

    shape = [*(x.args[0] for x in outer), *value.shape, *(x.args[0] for x in rows)]
    each = Value(shape, value.dtype, element)
    each.place = value.place
    reduced = [*range(len(outer)), *range(-len(rows), 0)]
    return each, functools.partial(torch.amax, dim=reduced)
