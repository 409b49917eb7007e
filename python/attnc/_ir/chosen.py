"""Keys or values that a list picks, as a source and the place of each row in it."""

from typing import NamedTuple

from attnc._ir import algebra, integers, sizes
from attnc._ir.algebra import apply, at_place, parts_of, rebuild, resolve, substitute
from attnc._ir.graph import Stale
from attnc._ir.nodes import AXES, BINDERS, Kind, Node, const, current, variable, walk

_ROW_AXES = frozenset(AXES[:3])


class Rows(NamedTuple):
    """`element` is in the source's own frame, and the rest in that of the rows."""

    element: Node
    extents: tuple[Node, ...]
    place: tuple[Node, ...]
    exists: Node  # any other row is zeros


class _Unlike(Exception):
    """Rows that share a place would differ."""


def is_list(index: Node, key: str, kind: Kind = "int") -> bool:
    """Whether an index is read from a tensor, by the variable `key`."""
    return index.kind == kind and any(x.op == "load" and key in x.free for x in walk(index))


def reads_list(operand: Node, key: str) -> bool:
    return any(is_list(x, key) for load in walk(operand) if load.op == "load" for x in load.args)


def is_looked_up(operand: Node, column: frozenset[str]) -> bool:
    """Whether an operand's rows, or a run of them, come wholly from look-ups that have checks."""
    if operand.op == "concat" and operand.args[0].free.isdisjoint(column):
        return any(is_looked_up(piece, column) for piece in parts_of(operand)[2])
    parts = list(walk(operand, lambda x: x.op != "checked"))
    return any(x.op == "checked" for x in parts) and not any(
        x.op == "load" and x.free > column for x in parts
    )


class _Indices:
    """Gives a variable to each index through which a formula depends on its row."""

    def __init__(self) -> None:
        self.variables: dict[Node, Node] = {}
        self._done: dict[Node, Node] = {}

    def replace(self, node: Node, extent: Node | None = None) -> Node:
        """`extent` is that of the axis that it indexes, if it does."""
        if node.free.isdisjoint(_ROW_AXES):
            return node
        if node.kind == "int" and node.free <= _ROW_AXES:
            for index, var in self.variables.items():
                if not (rest := integers.sub(node, index)).free:
                    return integers.add(var, rest)
            if extent := extent or _extent_of(node):
                self._join_sizes(node, resolve(extent))
                return self.variables.setdefault(node, variable(resolve(extent)))
        if node.op == "var":
            raise _Unlike
        if node not in self._done:
            extents: list[Node | None] = [None] * len(node.args)
            if node.op == "load":
                extents[:] = current().sources[node.attr].shape
            elif node.op == "concat":
                extents[0] = parts_of(node)[1][-1]
            args = list(map(self.replace, node.args, extents))
            with at_place(node.place):
                self._done[node] = rebuild(node, args)
        return self._done[node]

    def _join_sizes(self, index: Node, extent: Node) -> None:
        """One list counts from the end of two tables alike only if they share their size."""
        for other, var in self.variables.items():
            size = var.args[0]
            if (
                index.op == other.op == "select"
                and size is not extent
                and sizes.equate(size, extent)
            ):
                raise Stale


def _extent_of(index: Node) -> Node | None:
    """Of a batch or a head, or of a part of one."""
    if "r" in index.free or index.op not in ("var", "floordiv", "mod"):
        return None
    if index.op == "var":
        return index.args[0]
    whole, divisor = _extent_of(index.args[0]), index.args[1]
    if whole is None or not divisor.uniform:
        return None
    return (
        divisor
        if index.op == "mod"
        else integers.floordiv(integers.add(whole, integers.sub(divisor, 1)), divisor)
    )


def _picks_a_table(node: Node) -> bool:
    """The list may then go past the end of one, whose size is no bound for it."""
    if node.op != "select" or node.kind != "float" or not is_list(node.args[0], "r", "bool"):
        return False
    sources = current().sources
    shapes = [
        {tuple(map(resolve, sources[x.attr].shape)) for x in walk(arm) if x.op == "load"}
        for arm in node.args[1:]
    ]
    return shapes[0] != shapes[1] and not any(x.kind == "float" for x in walk(node.args[0]))


def _joined(node: Node) -> Rows:
    """Lists end to end, as one list into their sources end to end."""
    index, ends, pieces = parts_of(node)
    parts = list(map(_rows_of, pieces))
    if len({(x.extents[:2], x.place[:2]) for x in parts}) > 1:
        raise _Unlike
    starts = [const(0)]
    for part in parts:
        starts.append(integers.add(starts[-1], part.extents[2]))
    row = variable(starts[-1], "r")
    elements = [
        substitute(part.element, {"r": integers.sub(row, start)})
        for part, start in zip(parts, starts, strict=False)
    ]
    rows = [integers.add(part.place[2], start) for part, start in zip(parts, starts, strict=False)]
    return Rows(
        algebra.concat(row, starts[1:], elements),
        (*parts[0].extents[:2], starts[-1]),
        (*parts[0].place[:2], algebra.concat(index, ends, rows)),
        algebra.concat(index, ends, [part.exists for part in parts]),
    )


def _rows_of(node: Node) -> Rows:
    if node.op == "concat" and node.args[0].free == {"r"} and not is_list(node.args[0], "r"):
        return _joined(node)
    if node.op == "select" and "c" not in node.args[0].free:
        test, yes, no = node.args
        for holds, kept, other in (test, yes, no), (algebra.negation(test), no, yes):
            if other is const(0.0):
                rows = _rows_of(kept)
                return rows._replace(exists=apply("and", holds, rows.exists))

    if any(map(_picks_a_table, walk(node))):
        raise _Unlike
    found = _Indices()
    for part in walk(node):  # these give each index its extent
        if part.op in ("load", "concat") and "c" in part.free:
            found.replace(part)
    element = found.replace(node)
    indices = sorted(found.variables, key=lambda index: "r" in index.free)
    extents, place, axes = [], [], dict[str, Node]()
    for name, group in zip(AXES, (indices[:-2], indices[-2:-1], indices[-1:]), strict=False):
        variables = [found.variables[index] for index in group]
        shape = [var.args[0] for var in variables]
        extents.append(integers.product(shape))
        place.append(integers.flat_index(group, shape))
        own = integers.split_index(variable(extents[-1], name), shape)
        axes |= {var.attr: part for var, part in zip(variables, own, strict=True)}
    return Rows(substitute(element, axes), tuple(extents), tuple(place), const(True))


def rows_of(node: Node) -> Rows | None:
    """For the formula of keys or values. None if a row is more than a row of some source."""
    try:
        rows = _rows_of(node)
    except _Unlike:
        return None
    parts = (part for index in (*rows.place, rows.exists) for part in walk(index))
    return None if any(part.op in BINDERS for part in parts) else rows
