"""Scores that come from several products, as with relative positions.

A pass over the scores multiplies one pair of tensors. PyTorch computes the other products first,
as the function wrote them, and the kernel reads them as tables.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from attnc._errors import UnsupportedError
from attnc._ir import sizes
from attnc._ir.algebra import substitute
from attnc._ir.nodes import BINDERS, Node, Source, current, variable, walk
from attnc.torch._trace import recipes
from attnc.torch._trace.detaching import Thawing, has_gradient
from attnc.torch._trace.dtypes import TYPES
from attnc.torch._trace.roles import element_of, is_pass
from attnc.torch._trace.values import Value, table_value

_MAX_PRODUCTS = 8
_LINEAR = ("mul", "div", "neg", "select", "checked")


def _terms(weights: Node) -> Iterator[Node]:
    """Of a sum of weights, each of which fusion gives a pass of its own."""
    parts = [x for x in weights.args if x.per_score]
    is_sum = weights.op in ("add", "sub") and len(parts) == 2
    if is_sum or (weights.op in _LINEAR and len(parts) == 1):
        for part in parts:
            yield from _terms(part)
    else:
        yield weights


def _passes(results: Sequence[Value]) -> Iterator[tuple[Node, list[Node]]]:
    """Each, with the distinct products that it needs."""
    elements = list(map(element_of, results))
    thawing = Thawing(elements)

    def operands(product: Node) -> tuple[Node, ...]:
        if current().twins and not has_gradient(product):
            product = thawing.thawed(product)
        var = product.args[0]
        common = {var.attr: variable(var.args[0], "term")}
        return tuple(substitute(x, common) for x in product.args[1:3])

    for node in filter(is_pass, itertools.chain(*map(walk, elements))):
        for term in _terms(node.args[1]) if node.op == "mix" else [node.args[1]]:
            found = [x for x in walk(term, lambda x: x.op not in BINDERS) if x.op == "scores"]
            yield node, found if len(found) < 2 else [*{operands(x): x for x in found}.values()]


def _is_plain(node: Node, product: Node) -> bool:
    """Whether the product is of each query with each key, for this pass."""
    key = node.args[0].attr
    _, a, b, a_row, b_row, _ = product.args
    if key in a.free:
        a, b, a_row, b_row = b, a, b_row, a_row
    shared = b.free | (node.args[2].free if node.op == "mix" else set())
    return key not in a.free and b_row.free <= {key} and shared.isdisjoint(a_row.free)


def _table(value: Value) -> Value:
    element, compute = TYPES[value.dtype], recipes.computing(value)
    source = Source("product", 0, value.shape, value.dtype, element, True, compute=compute)
    return table_value(source, "float")


def _store(tables: dict[Value, Value], chosen: Sequence[Value]) -> None:
    for value, table in tables.items():
        value.stored = table if value in chosen else None
    current().revision += 1


def store_side_products(results: Sequence[Value]) -> None:
    """Stores the fewest elements that leave one product to each pass, if any choice does."""
    products = current().products
    if not products or all(len(found) < 2 for _, found in _passes(results)):
        return
    keys = {node.args[0].attr for node, _ in _passes(results)}  # no pass may lose all its products
    tables: dict[Value, Value] = {}
    for value in products[::-1]:  # of two that are alike, the first stays
        if value.dtype in TYPES and len(tables) < _MAX_PRODUCTS and value.anywhere().per_score:
            with contextlib.suppress(recipes.UnknownError):
                tables[value] = _table(value)
    choices = [x for n in range(len(tables)) for x in itertools.combinations(tables, n + 1)]
    choices.sort(key=lambda x: sum(math.prod(map(sizes.example, y.shape)) for y in x))
    for chosen in choices:
        _store(tables, chosen)
        try:
            passes = list(_passes(results))
        except UnsupportedError:  # as where top-k would rank a table
            continue
        is_plain = all(len(x) == 1 and _is_plain(node, x[0]) for node, x in passes)
        if is_plain and {node.args[0].attr for node, _ in passes} >= keys:
            return
    _store(tables, ())
