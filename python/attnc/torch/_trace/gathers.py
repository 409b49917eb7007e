"""Decides where chosen keys and values are gathered as the kernel reads them, and writes that."""

from collections.abc import Callable

from attnc._ir import chosen, integers, sizes
from attnc._ir.algebra import apply, resolve, selected, substitute
from attnc._ir.frames import COLUMN, ROW, Frame
from attnc._ir.graph import Graph, Tensor
from attnc._ir.nodes import Node, const, current, refusal, walk
from attnc._ir.regions import Region

# A copy costs more than it saves, unless more queries than this share each of its rows.
_FEW_QUERIES = 128
# A copy that is so many times the size of its sources and the queries is one for each query.
_MOST_GROWTH = 8


def _elements_read(node: Node) -> Node:
    """Of the tensors that a formula reads."""
    sources = sorted({x.attr for x in walk(node) if x.op == "load"})
    total = const(0)
    for source in sources:
        total = integers.add(total, integers.product(current().sources[source].shape))
    return resolve(total)


def _exceeds(a: Node, b: Node) -> bool:
    return sizes.decide(apply("lt", b, a))


def _is_picked(node: Node) -> bool:
    """Whether its rows' places differ from one batch or head to the next, by no stride."""
    indices = (x for load in walk(node) if load.op == "load" for x in load.args)
    return any(
        "r" in x.free and not x.free.isdisjoint("bh") and integers.linear(x) is None
        for x in indices
    )


class Gathers:
    """`lower` gives a formula as a tensor of the whole frame, and of some type."""

    def __init__(self, graph: Graph, lower: Callable[[Node, Frame, str], Tensor]) -> None:
        self._graph, self._lower = graph, lower
        self._written: list[tuple[Node, Frame, Tensor]] = []

    def tensor(self, node: Node, frame: Frame, element: str, queries: Node) -> Tensor | None:
        """None for rows that are better read as they lie, or copied."""
        is_listed = chosen.reads_list(node, "r")
        if not is_listed and not _is_picked(node):
            return None
        if known := self._leading_columns(node, frame, element):
            return known
        copied, read = integers.product(frame.extents), _elements_read(node)
        if not (is_listed and not _exceeds(queries, const(_FEW_QUERIES))) and not _exceeds(
            copied, read
        ):
            return None
        rows = chosen.rows_of(node)
        if rows and not _exceeds(integers.product(rows.extents), read):
            self._written.append((node, frame, self._write(rows, frame, element, node)))
            return self._written[-1][2]
        own = integers.add(read, integers.product(frame.along(ROW, queries, "").extents))
        if _is_picked(node) and _exceeds(copied, integers.mul(own, _MOST_GROWTH)):
            size = sizes.example(copied) * (4 if element == "f32" else 2)
            raise refusal(
                f"these keys or values would be copied for each query, which takes {size:,} bytes; "
                "work on them before they are indexed, or on the scores",
                node,
            )
        return None

    def _leading_columns(self, node: Node, frame: Frame, element: str) -> Tensor | None:
        """Values that are all or the first of the keys' columns are read with them."""
        for keys, own, tensor in self._written:
            width = frame.extents[COLUMN].attr
            if (
                own.extents[:COLUMN] == frame.extents[:COLUMN]
                and tensor.element == element
                and width <= own.extents[COLUMN].attr
                and substitute(keys, {"c": frame.var(COLUMN)}) is node
            ):
                text = f"attn.slice {tensor.name} from 0 count {width} : {tensor.type}"
                is_whole = tensor.dims == frame.dims
                return tensor if is_whole else self._graph.op(text, frame.dims, element, node)
        return None

    def _write(self, rows: chosen.Rows, frame: Frame, element: str, node: Node) -> Tensor:
        graph = self._graph
        dims = (*(graph.dim(extent, "T") for extent in rows.extents), frame.dims[COLUMN])
        source = self._lower(
            rows.element, Frame((*rows.extents, frame.extents[COLUMN]), dims), element
        )
        region = Region(graph, lambda part: selected(part) if part.op == "concat" else None)
        batch = apply("select", rows.exists, rows.place[0], const(-1))
        result = Tensor("", frame.dims, element)
        text = f"attn.gather {source.name} chosen : {source.type} -> {result.type}"
        return graph.op(text, frame.dims, element, node, region.write_place(batch, *rows.place[1:]))
