"""Writes a result that is a pointwise function of a top-k as an `attn.top_k`."""

from collections.abc import Iterator

import torch

from attnc._ir import integers, ranking
from attnc._ir.algebra import at_place, substitute
from attnc._ir.faults import guarded, guarded_integer
from attnc._ir.frames import COLUMN, HEAD, ROW, Frame, view_of
from attnc._ir.graph import Graph, Tensor, fixed
from attnc._ir.narrowing import before_rounding
from attnc._ir.nodes import AXES, BINDERS, Node, const, current, intern, refusal, walk
from attnc._ir.regions import Region
from attnc.torch._trace.detaching import frozen, has_gradient
from attnc.torch._trace.dtypes import CODES, TYPES
from attnc.torch._trace.lowering import Lowering
from attnc.torch._trace.roles import Arranged, element_of, grouped, index_of, offset_of
from attnc.torch._trace.values import HALVES, Value, narrowed

_CODES_AT_ONCE = 16


def is_selection(value: Value) -> bool:
    """Whether it takes all of one top-k of each row, in place, and no other pass."""
    element = element_of(value)
    outermost = {x for x in walk(frozen(element), lambda x: x.op not in BINDERS) if x.op in BINDERS}
    if not outermost or any(x.op != "top" for x in outermost):
        return False
    var, score, column, count = next(iter(outermost)).args
    is_whole = count is const(1) or (column in index_of(value) and column.args[:1] == (count,))
    return (
        is_whole
        and all(x.args == (var, score, column, count) for x in outermost)
        and column.free.isdisjoint(score.free)
        and all(x.op != "top" for x in walk(score))
    )


def _groupings(variables: list[Node], top: Node) -> Iterator[list[list[Node]]]:
    """The result's variables as the batch, the head, the query and the column, best first."""
    key, score, column, _ = top.args
    _, queries, keys, query_row, key_row, _ = next(
        x for x in walk(score) if x.op == "scores" and key.attr in x.free
    ).args
    if key.attr not in keys.free | key_row.free:
        queries, keys, query_row = keys, queries, key_row
    free = [x for x in variables if x.attr in queries.free - keys.free]
    rows = [x for x in free if x.attr in query_row.free] or free[-1:]
    rest = [x for x in variables if x not in rows and x is not column]
    shared = {x.args[0] for x in walk(keys) if x.op == "floordiv"}
    is_batch = len(rest) == 1 and rest[0].attr in keys.free and rest[0] not in shared
    cut = 1 if is_batch else -1
    yield [rest[:cut], rest[cut:], rows, [column] if column in variables else []]


def _dtype_of(operand: Node) -> torch.dtype | None:
    return current().sources[operand.attr].dtype if operand.op == "load" else None


def _in_16_bits(node: Node) -> Node | None:
    """16 bits hold 8-bit floats exactly, so a product that widens them further needn't."""
    if node.op != "scores" or node.args[-1].attr in HALVES:
        return None
    types = set(map(_dtype_of, node.args[1:3]))
    half = torch.float16 if torch.float16 in types else torch.bfloat16
    if types.isdisjoint(CODES) or not types <= {*CODES, half}:
        return None
    return intern("scores", "float", (*node.args[:-1], intern("widened", "int", attr=half)))


def arrange_selection(value: Value) -> Arranged:
    element = element_of(value)
    if value.dtype.is_floating_point:
        if has_gradient(element):
            raise refusal(
                "the values of a top-k have no gradient here; detach the scores",
                ranking.tops_in(element)[0],
            )
        element = guarded(before_rounding(element, value.dtype))
    else:
        element = guarded_integer(frozen(element))
    element = ranking.rewritten(element, _in_16_bits)
    variables = [var for var in index_of(value) if var.op == "var"]
    groupings = _groupings(variables, ranking.tops_in(element)[0])
    return grouped(element, offset_of(value), groupings, value.place)


class SelectionLowering(Lowering):
    """It reads 8-bit floats and pages where they lie, since it reads all the keys many times."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._tops: dict[str, tuple[Tensor, Tensor]] = {}

    def result(self, element: Node, frame: Frame, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return self.cast(self.tensor(element, frame, frozenset(AXES)), TYPES[dtype], element)
        element = narrowed(element, dtype)
        region = Region(self.graph, lambda part: self._outside(part, frame))
        lines = region.write(element, TYPES[dtype])
        names, types = (", ".join(getattr(t, x) for t in region.inputs) for x in ("name", "type"))
        text = f"attn.map {names} : {types} -> {Tensor('', frame.dims, TYPES[dtype]).type}"
        return self.graph.op(text, frame.dims, TYPES[dtype], element, lines)

    def _outside(
        self, node: Node, frame: Frame, axes: frozenset[str] = frozenset(), operand: bool = False
    ) -> Tensor | Node | None:
        with at_place(node.place):
            if node.op == "top":
                return self._top(node, frame)[node.kind == "int"]
            if frame.keys and ranking.is_head_sum(node, "c"):
                return self._sum_heads(node, frame)
        return super()._outside(node, frame, axes, operand)

    def _top(self, node: Node, frame: Frame) -> tuple[Tensor, Tensor]:
        var, score, _, count = node.args
        keys = frame.along(COLUMN, var.args[0], self.graph.length(var.args[0], "N"))
        keys = keys._replace(keys=True)
        scores = self.tensor(substitute(score, {var.attr: keys.var(COLUMN)}), keys, frozenset(AXES))
        order = " sorted" if node.attr else ""
        text = f"attn.top_k {scores.name} count {fixed(count)}{order} : {scores.type}"
        if text not in self._tops:
            values, indices = (f"%{self.graph.unique(x)}" for x in ("values", "indices"))
            self.graph.lines.append((f"{values}, {indices} = {text}", node.place))
            self.graph.listing.add(frame.dims[:COLUMN])
            self._tops[text] = Tensor(values, frame.dims, "f32"), Tensor(indices, frame.dims, "i32")
        return self._tops[text]

    def _sum_heads(self, node: Node, frame: Frame) -> Tensor:
        var, term = node.args
        for product in (x for x in walk(term) if x.op == "scores"):
            if var.attr in product.args[1].free & product.args[2].free:
                raise refusal("heads whose scores are added up must share their keys", node)
        count = fixed(var.args[0])
        extent = integers.mul(frame.extents[HEAD], count)
        heads = frame.along(HEAD, extent, self.graph.dim(extent, "H"))
        head = heads.var(HEAD)
        moved = {"h": integers.floordiv(head, count), var.attr: integers.mod(head, count)}
        terms = self.tensor(substitute(term, moved), heads, frozenset(AXES))
        text = f"attn.sum_heads {terms.name} by {count} : {terms.type}"
        return self.graph.op(text, frame.dims, "f32", node)

    def _rows_for(self, node: Node, frame: Frame, element: str, queries: Frame) -> Tensor:
        for part in walk(node):
            if part.op == "floordiv" and part.args[0] is frame.var(ROW) and part.args[1].uniform:
                fixed(part.args[1])  # TMA copies pages of a known size
        gathered = self._gathers.tensor(node, frame, element, const(1))
        return gathered or self._whole(node, frame, element)

    def _whole(self, node: Node, frame: Frame, element: str) -> Tensor:
        dtype = _dtype_of(node)
        view = view_of(node, frame, frozenset(AXES)) if dtype in CODES else None
        if not view or element == "f32" or fixed(frame.extents[COLUMN]) % _CODES_AT_ONCE:
            return super()._whole(node, frame, element)
        codes = self.graph.input(view._replace(source=_as_codes(node.attr)), frame.dims)
        text = f"attn.dequantize {codes.name} : {codes.type} to {element}"
        return self.graph.op(text, frame.dims, element, node)


def _as_codes(number: int) -> int:
    """The source that is this one's 8-bit floats, as they are."""
    sources = current().sources
    given = sources[number]
    codes = given._replace(element=CODES[given.dtype], is_converted=False)
    for known, source in enumerate(sources):
        if all(a is b for a, b in zip(source, codes, strict=True)):
            return known
    sources.append(codes)
    return len(sources) - 1
