"""Cuts a formula at its products, reductions and concatenations, and writes each part as an op."""

import math

import torch

from attnc._ir import algebra, digits, integers, sizes
from attnc._ir.algebra import apply, at_place, convert, resolve, selected, substitute
from attnc._ir.frames import BATCH, COLUMN, HEAD, ROW, Frame, view_of, whole_rows
from attnc._ir.graph import Graph, Stale, Tensor, fixed
from attnc._ir.nodes import AXES, REDUCTIONS, Node, const, intern, refusal, variable, walk
from attnc._ir.regions import Region
from attnc.torch._trace.dtypes import TYPES
from attnc.torch._trace.gathers import Gathers
from attnc.torch._trace.values import HALVES

_ALL_AXES = frozenset(AXES)
_MAX_UNROLLED = 256
_MAX_GROUP = 4096
_REDUCTION_OPS = {"sum": "attn.sum", "amax": "attn.max", "logsumexp": "attn.logsumexp"}
_NOT_ATTENTION = (
    "this product is neither queries by keys nor weights by values; compute it outside the function"
)


def unrolled(reduction: Node) -> Node | None:
    """A reduction term by term, if it is short."""
    var, body = reduction.args[:2]
    if sizes.example(var.args[0]) > _MAX_UNROLLED:
        return None
    terms = [substitute(body, {var.attr: const(n)}) for n in range(fixed(var.args[0]))]
    empty = -math.inf if reduction.op == "logsumexp" else 0
    return algebra.combine(reduction.op, terms or [convert(const(empty), reduction.kind)])


def _ranking_nan(kth: Node) -> Node:
    """attn.kth_largest takes NaN for minus infinity. Here it has a rank, first or last."""
    var, body, rank = kth.args
    count = algebra.reduce("sum", var, convert(apply("ne", body, body), "float"))
    place = rank if kth.attr == "first" else integers.sub(integers.add(var.args[0], 1), rank)
    ranked = apply("fmin", body, const(math.inf)) if kth.attr == "first" else body
    is_nan = apply("le", convert(apply("max", place, const(1)), "float"), count)
    return apply("select", is_nan, const(math.nan), intern("kth", "float", (var, ranked, rank)))


class Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._tensors: dict[tuple[Node, Frame], Tensor] = {}
        self._gathers = Gathers(graph, self._whole)

    def tensor(self, node: Node, frame: Frame, axes: frozenset[str] = frozenset()) -> Tensor:
        """A float formula as a tensor, which has the frame's sizes at least along `axes`."""
        found = self._outside(node, frame, axes, operand=True)
        if isinstance(found, Node):
            return self.tensor(found, frame, axes)
        if found is None or any(
            x in axes and ours != theirs
            for x, ours, theirs in zip(AXES, found.dims, frame.dims, strict=True)
        ):
            found = self._map(node, frame, axes)
        self._tensors.setdefault((node, frame), found)
        return found

    def cast(self, tensor: Tensor, element: str, node: Node) -> Tensor:
        if tensor.element == element:
            return tensor
        text = f"attn.cast {tensor.name} : {tensor.type} to {element}"
        return self.graph.op(text, tensor.dims, element, node)

    def copy(self, tensor: Tensor) -> Tensor:
        """A sum with zero, since the compiler would see through a plain copy."""
        lines = (
            "^bb0(%element: f32):",
            "  %none = arith.constant 0.0 : f32",
            "  %copied = arith.addf %element, %none : f32",
            "  attn.yield %copied : f32",
        )
        text = f"attn.map {tensor.name} : {tensor.type} -> {tensor.type}"
        return self.graph.op(
            text, tensor.dims, tensor.element, const(0), [(x, None) for x in lines]
        )

    def reduction(self, node: Node, frame: Frame, keepdim: bool = True) -> Tensor:
        rows = self._rows(node, frame)
        dims = (*rows.dims[:COLUMN], "1") if keepdim else rows.dims[:COLUMN]
        if node.op == "kth":
            text = f"attn.kth_largest {rows.name}, {self._rank(node)}"
        else:
            flag = {"amax": " propagate_nan", "logsumexp": " keepdim" * keepdim}.get(node.op, "")
            text = f"{_REDUCTION_OPS[node.op]} {rows.name}{flag}"
        return self.graph.op(f"{text} : {rows.type}", dims, "f32", node)

    def _rank(self, node: Node) -> str:
        rank = node.args[2]
        if not rank.uniform or not node.args[1].per_score:
            raise refusal(
                "only one of a row's top scores can be fused, as in `s.topk(k).values[..., -1:]`",
                node,
            )
        return Region(self.graph, lambda _: None).write_in_graph(rank)

    def _map(self, node: Node, frame: Frame, axes: frozenset[str]) -> Tensor:
        for _ in walk(node, lambda part: self._outside(part, frame) is None):
            pass  # lowers the operands first, so that the region can reuse what they computed
        region = Region(self.graph, lambda part: self._outside(part, frame))
        lines = region.write(node)
        inputs = list(region.inputs)
        wide = {x for t in inputs for x, dim in zip(AXES, t.dims, strict=True) if dim != "1"}
        result = Tensor("", frame.dims_of(axes | node.free | wide), "f32")
        names, types = ", ".join(t.name for t in inputs), ", ".join(t.type for t in inputs)
        operands = f" {names} : {types}" if inputs else ""
        return self.graph.op(
            f"attn.map{operands} -> {result.type}", result.dims, "f32", node, lines
        )

    def _outside(
        self, node: Node, frame: Frame, axes: frozenset[str] = frozenset(), operand: bool = False
    ) -> Tensor | Node | None:
        """The tensor that holds `node`, or a simpler formula for it, or None if it is pointwise."""
        if (node, frame) in self._tensors and not (operand and node.op == "load"):
            return self._tensors[node, frame]
        found: Tensor | Node | None = None
        with at_place(node.place):
            if node.op == "load":
                return self._load(node, frame, axes | node.free, operand)
            if node.op in REDUCTIONS:
                found = self._reduce(node, frame)
            elif node.op in ("scores", "mix", "softmax", "concat"):
                found = getattr(self, f"_{node.op}")(node, frame)
        if isinstance(found, Tensor):
            self._tensors[node, frame] = found
        return found

    def _load(self, node: Node, frame: Frame, axes: frozenset[str], operand: bool) -> Tensor | None:
        view = view_of(node, frame, axes)
        if view is None or not (operand or axes):
            return None
        if (
            not operand
            and (node.kind != "float" or "c" not in axes or frame.keys)
            and any(start is not const(0) for start in view.start)
        ):
            return None  # one look-up table can serve any number of such reads
        dims = frame.dims_of(axes)
        rows = whole_rows(view) if frame.is_partial and "c" in node.free else None
        if rows is None or rows[0] == view:
            return self.graph.input(view, dims)
        whole = self.graph.input(rows[0], (*dims[:COLUMN], str(rows[0].shape[COLUMN].attr)))
        step = f" step {rows[2]}" if rows[2] != 1 else ""
        text = f"attn.slice {whole.name} from {rows[1]} count {dims[COLUMN]}{step} : {whole.type}"
        return self.graph.op(text, dims, whole.element, node)

    def _along(self, var: Node, body: Node, frame: Frame) -> tuple[Node, Frame]:
        """`body` in the frame whose columns `var` runs over."""
        extent = var.args[0]
        if body.per_score:
            inner = frame.along(COLUMN, extent, self.graph.length(extent, "N"))
            inner = inner._replace(keys=True, is_partial=False)
        else:
            inner = frame.with_width(fixed(extent))
        return substitute(body, {var.attr: inner.var(COLUMN)}), inner

    def _rows(self, node: Node, frame: Frame) -> Tensor:
        if "c" in node.free:
            raise refusal(
                "scores can be reduced along the keys only, and other tensors along their columns"
            )
        body, inner = self._along(node.args[0], node.args[1], frame)
        return self.tensor(convert(body, "float"), inner, frozenset("c"))

    def _reduce(self, node: Node, frame: Frame) -> Tensor | Node:
        var, body = node.args[:2]
        small = not body.per_score and node.op != "kth"
        if small and node.kind == "float" and frame.keys and node.free & {"r", "c"} == {"c"}:
            return self._for_each_key(node, frame)
        if small and "c" in node.free and (terms := unrolled(node)):
            return terms
        if node.kind == "float":
            return _ranking_nan(node) if node.attr else self.reduction(node, frame)
        if node.op == "kth":
            raise refusal("needs floats")
        if node.op == "any":
            return apply("lt", const(0.0), algebra.reduce("amax", var, convert(body, "float")))
        return digits.total(var, body) if node.op == "sum" else digits.largest(var, body)

    def _for_each_key(self, node: Node, frame: Frame) -> Node:
        """A reduction of each key's own row, such as its norm, as a table for the scores."""
        keys = frame.along(ROW, frame.extents[COLUMN], frame.dims[COLUMN]).with_width(1)
        table = self.tensor(substitute(node, {"c": keys.var(ROW)}), keys)
        own = zip(map(frame.var, (BATCH, HEAD, COLUMN)), table.dims, strict=False)
        index = [const(0) if dim == "1" else var for var, dim in own]
        return intern("read", "float", [*index, const(0)], table)

    def _softmax(self, node: Node, frame: Frame) -> Tensor | Node:
        element, total = node.args
        along_row = "c" not in total.free and total.args[0].args[0] is frame.extents[COLUMN]
        if along_row and element.per_score == frame.keys:
            row, inner = self._along(total.args[0], total.args[1], frame)
            if row is element and inner == frame:
                scores = self.cast(self.tensor(row, frame, frozenset("c")), "f32", node)
                text = f"attn.softmax {scores.name} : {scores.type}"
                return self.graph.op(text, scores.dims, "f32", node)
        return apply("exp", apply("sub", element, total))

    def _concat(self, node: Node, frame: Frame) -> Tensor | Node:
        index, ends, pieces = algebra.parts_of(node)
        column, count = frame.var(COLUMN), len(pieces)
        if not frame.keys and node.kind == "float" and index.free == {"c"}:
            width, edges = frame.extents[COLUMN].attr, [0, *map(fixed, ends)]
            if index is column:
                edges[-1] = width
                spans = [(edges[n], edges[n + 1] - edges[n], 1) for n in range(count)]
                return self._join(node, frame, spans, "")
            paired = edges == list(range(count + 1)) and width % count == 0
            if paired and index is integers.mod(column, count):
                spans = [(n, width // count, count) for n in range(count)]
                return self._join(node, frame, spans, " interleaved")
        return selected(node)

    def _join(
        self, node: Node, frame: Frame, spans: list[tuple[int, int, int]], how: str
    ) -> Tensor:
        """Each span is the start, count and step of some of the columns."""
        parts = []
        for start, count, step in spans:
            inner = frame.with_width(count, is_partial=True)
            position = integers.add(integers.mul(inner.var(COLUMN), step), start)
            parts.append(self.tensor(substitute(node, {"c": position}), inner, node.free))
        if len({part.dims[:COLUMN] for part in parts}) > 1:
            raise refusal("joins tensors that differ in more than their columns")
        if len({part.element for part in parts}) > 1:
            parts = [self.cast(part, "f32", node) for part in parts]
        names, types = ", ".join(t.name for t in parts), ", ".join(t.type for t in parts)
        dims = *parts[0].dims[:COLUMN], frame.dims[COLUMN]
        return self.graph.op(f"attn.concat {names}{how} : {types}", dims, parts[0].element, node)

    def _whole(self, node: Node, frame: Frame, element: str) -> Tensor:
        return self.cast(self.tensor(node, frame, _ALL_AXES), element, node)

    def _rows_for(self, node: Node, frame: Frame, element: str, queries: Frame) -> Tensor:
        gathered = self._gathers.tensor(node, frame, element, queries.extents[ROW])
        if gathered:
            self.graph.listing.add(queries.dims[:COLUMN])
        return gathered or self._whole(node, frame, element)

    def _shared(self, node: Node, frame: Frame, element: str, queries: Frame) -> Tensor:
        """Keys or values, with each head that a group shares computed once."""
        head, heads = frame.var(HEAD), frame.extents[HEAD]
        groups = [x.args[1] for x in walk(node) if x.op == "floordiv" and x.args[0] is head]
        for size in groups if "h" in node.free else [heads]:
            if not size.uniform or not 1 < sizes.example(size) <= _MAX_GROUP:
                continue
            count = sizes.exact_quotient(heads, const(fixed(size)))
            if resolve(heads) is not heads:
                raise Stale
            if count is None:
                continue
            inner = frame.along(HEAD, count, self.graph.dim(count, "H"))
            member = variable(size, "member")
            first = integers.mul(inner.var(HEAD), size)
            shared = substitute(node, {"h": integers.add(first, member)})
            if member.attr not in shared.free:
                once = self._rows_for(shared, inner, element, queries)
                text = f"attn.repeat_heads {once.name} by {size.attr} : {once.type}"
                return self.graph.op(text, frame.dims, element, node)
        return self._rows_for(node, frame, element, queries)

    def _scores(self, node: Node, frame: Frame) -> Tensor:
        var, query, key, query_row, key_row, precision = node.args
        if "c" in query.free | query_row.free or "r" in key.free | key_row.free:
            query, key = key, query
        if not frame.keys or "c" in query.free or "r" in key.free:
            raise refusal(_NOT_ATTENTION)
        element = self._operand_type(precision.attr)
        rows = frame.with_width(fixed(var.args[0]))
        keys = rows.along(ROW, frame.extents[COLUMN], frame.dims[COLUMN])
        query = substitute(query, {var.attr: rows.var(COLUMN)})
        key = substitute(key, {var.attr: keys.var(COLUMN), "c": keys.var(ROW)})
        a = self._whole(query, rows, element)
        b = self._shared(key, keys, element, frame)
        text = f"attn.matmul {a.name}, {b.name} transpose_b : {a.type}, {b.type}"
        product = self.graph.op(text, frame.dims, "f32", node)
        self.graph.matmuls[product] = True, (*frame.extents, var.args[0])
        return product

    def _mix(self, node: Node, frame: Frame) -> Tensor:
        var, weights, value, precision = node.args
        if value.per_score or frame.keys or "c" in weights.free or "r" in value.free:
            products = [x for x in walk(node) if x.op == "scores"]
            raise refusal(_NOT_ATTENTION, products[0] if value.per_score else node)
        body, scores = self._along(var, weights, frame)
        a = self.tensor(body, scores, _ALL_AXES)
        values = frame.along(ROW, scores.extents[COLUMN], scores.dims[COLUMN])
        value = substitute(value, {var.attr: values.var(ROW)})
        element = self._operand_type(precision.attr)
        b = self._shared(value, values._replace(is_partial=False), element, frame)
        text = f"attn.matmul {a.name}, {b.name} : {a.type}, {b.type}"
        product = self.graph.op(text, frame.dims, "f32", node)
        self.graph.matmuls[product] = False, (*frame.extents, var.args[0])
        return product

    def _operand_type(self, dtype: torch.dtype) -> str:
        if dtype not in (*HALVES, torch.float32):
            raise refusal(
                f"a product of {dtype} tensors would be rounded; cast its operands to "
                "torch.float32, torch.bfloat16 or torch.float16"
            )
        self.graph.multiplies_floats |= dtype == torch.float32
        return TYPES[dtype]
