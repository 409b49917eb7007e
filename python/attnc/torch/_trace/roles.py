"""Finds which of a result's indices are the batch, the head, the query and the column."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from attnc._ir import chosen, integers, sizes
from attnc._ir.algebra import at_place, resolve, substitute
from attnc._ir.faults import guarded
from attnc._ir.integers import flat_index, split_index
from attnc._ir.nodes import AXES, BINDERS, Node, Place, const, refusal, variable, walk
from attnc.torch._trace.values import Value


class Arranged(NamedTuple):
    """A result as a tensor of rank 4."""

    element: Node
    extents: tuple[Node, ...]
    strides: tuple[Node, ...]


class _Uses(NamedTuple):
    """The variables on which each part of the outermost attentions depends."""

    scores: frozenset[str]
    keys: frozenset[str]
    rows: frozenset[str]
    has_lists: bool  # each query chooses its keys, so that only heads can share them


def _uses(element: Node) -> _Uses | None:
    scores, keys, rows = set[str](), set[str](), set[str]()
    has_lists = False
    passes = [
        node
        for node in walk(element, lambda node: node.op != "scores" and not is_pass(node))
        if is_pass(node)
    ]
    for node in passes:
        key, weights = node.args[0].attr, node.args[1]
        scores |= weights.free
        for product in walk(weights, lambda node: node.op not in BINDERS):
            if product.op == "scores":
                _, a, b, a_row, b_row, _ = product.args
                swapped = key in (a.free | a_row.free) and key not in (b.free | b_row.free)
                keys |= (a if swapped else b).free
                rows |= (b_row if swapped else a_row).free
                has_lists |= chosen.reads_list(a if swapped else b, key)
    if not passes:
        return None
    return _Uses(
        frozenset(scores), frozenset(keys), frozenset(rows - keys), has_lists and rows <= keys
    )


def is_pass(node: Node) -> bool:
    return node.op in BINDERS and node.op != "scores" and node.args[1].per_score


def _mixes_heads(node: Node) -> bool:
    """Whether it adds scores up along an axis that their queries and keys share."""
    products = (x for x in walk(node) if x.op == "scores" and x is not node)
    return node.op in BINDERS and any(
        node.args[0].attr in x.args[1].free & x.args[2].free for x in products
    )


def _split(element: Node, var: Node) -> tuple[Node, Node] | None:
    """Two variables for one, if a reshape has merged axes that play different roles."""
    uses = _uses(element)
    if uses is None or var.attr not in uses.scores:
        return None
    nodes = set(walk(element))
    grouping = None  # heads that share keys are cut apart only once the columns are
    for node in sorted(nodes, key=lambda node: node.serial):
        if node.op != "floordiv" or node.args[0] is not var or not node.args[1].uniform:
            continue
        extent, size = var.args[0], node.args[1]
        if integers.mod(extent, size) is not const(0):
            continue
        high = variable(integers.floordiv(extent, size), f"{var.attr}h")
        low = variable(size, f"{var.attr}l")
        after = _uses(substitute(element, {var.attr: flat_index([high, low], [extent, size])}))
        assert after is not None
        if not {high.attr, low.attr} <= after.scores:
            return high, low
        is_shared = uses.has_lists and low.attr not in after.keys
        if var.attr in uses.keys and (is_shared or integers.mod(var, size) in nodes):
            grouping = grouping or (high, low)
    return grouping


def _groups(variables: list[Node], element: Node, rank: int) -> list[list[Node]]:
    uses = _uses(element)
    if uses is None:
        columns, rows = variables[-1:], variables[-2:-1]
    else:
        columns = [v for v in variables if v.attr in element.free - uses.scores]
        rows = [v for v in variables if v.attr in uses.rows]
        # The values alone may have a batch or heads.
        leading = {f"o{n}" for n in range(rank - 2)}
        outer = variables[: variables.index(rows[0])] if rows else variables
        columns = [v for v in columns if v.attr not in leading or v not in outer] or columns
    rest = [v for v in variables if v not in columns + rows]
    if len(rest) == 1 and rest[0].attr == "o0" and rank >= 3 + bool(columns):
        return [rest, [], rows, columns]
    is_grouped = uses is not None and len(rest) > 2 and rest[-1].attr not in uses.keys
    cut = -2 if is_grouped else -1
    return [rest[:cut], rest[cut:], rows, columns]


def _groupings(variables: list[Node], element: Node, value: Value) -> Iterator[list[list[Node]]]:
    """Those to try, best first. The heads that share a list are the rows of its tiles."""
    usual, uses = _groups(variables, element, value.rank), _uses(element)
    if uses is not None and uses.has_lists:
        stored = sorted(variables, key=lambda v: value.order.index(int(v.attr[1:].rstrip("hl"))))
        rows = [v for v in stored if v.attr in uses.scores - uses.keys]
        rest = [v for v in stored if v not in rows + usual[3]]
        for cut in reversed(range(len(rest) + 1)):
            if cut < len(rest) or len(rest) < 2:
                yield [rest[:cut], rest[cut:], rows, usual[3]]
    yield usual


def index_of(value: Value) -> list[Node]:
    """A variable for each axis of a result."""
    shape = map(sizes.as_size, value.shape)
    return [const(0) if s is const(1) else variable(s, f"o{n}") for n, s in enumerate(shape)]


def element_of(value: Value) -> Node:
    """Its element at those."""
    return resolve(value.at(index_of(value)))


def offset_of(value: Value) -> Node:
    """Of its element at those, in memory."""
    shape, index = [sizes.as_size(size) for size in value.shape], index_of(value)
    return flat_index([index[n] for n in value.order], [shape[n] for n in value.order])


def arrange(value: Value) -> Arranged:
    index = index_of(value)
    variables = [var for var in index if var.op == "var"]
    element = guarded(resolve(value.at(index)))
    if element.per_score:
        for node in filter(_mixes_heads, walk(element)):
            raise refusal(
                "this mixes the scores of several heads, as talking heads do, and a kernel has "
                "those of one head at a time",
                node,
            )
        raise refusal(
            "the result holds a value for each pair of query and key, which is what fusing avoids; "
            "multiply it by the values, or reduce it along the keys",
            element,
        )
    offset, position = offset_of(value), 0
    while position < len(variables):
        var = variables[position]
        if parts := _split(element, var):
            joined = {var.attr: flat_index(parts, [part.args[0] for part in parts])}
            element, offset = substitute(element, joined), substitute(offset, joined)
            variables[position : position + 1] = parts
        else:
            position += 1
    return grouped(element, offset, _groupings(variables, element, value), value.place)


def grouped(
    element: Node, offset: Node, groupings: Iterable[list[list[Node]]], place: Place
) -> Arranged:
    """By the first grouping of its variables in which the result has strides."""
    for groups in groupings:
        extents = tuple(integers.product(var.args[0] for var in group) for group in groups)
        roles: dict[str, Node] = {}
        for name, extent, group in zip(AXES, extents, groups, strict=True):
            own: Sequence[Node] = split_index(variable(extent, name), [x.args[0] for x in group])
            roles |= {var.attr: part for var, part in zip(group, own, strict=True)}
        if strides := integers.linear(substitute(offset, roles)):
            steps = tuple(strides[0].get(n, const(0)) for n in AXES)
            return Arranged(substitute(element, roles), extents, steps)
    with at_place(place):
        raise refusal("no kernel can write this layout; reorder the result outside the function")
