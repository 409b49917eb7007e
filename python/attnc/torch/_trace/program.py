"""A traced function as a graph: its text, and how to bind a call's tensors and numbers to it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attnc._handles import FEW_LISTS, MANY_LISTS, Layout, length_class, query_length_class
from attnc._ir import sizes
from attnc._ir.algebra import at_place, convert
from attnc._ir.conditions import conditions_of
from attnc._ir.frames import Frame
from attnc._ir.graph import Graph, Stale, Tensor, View, fixed
from attnc._ir.narrowing import before_rounding
from attnc._ir.nodes import AXES, Node, Place, current, refusal
from attnc.torch._trace.detaching import Thawing
from attnc.torch._trace.dtypes import TYPES
from attnc.torch._trace.lowering import Lowering
from attnc.torch._trace.modes import allows_tf32
from attnc.torch._trace.ops.widened import rounds_widened_weights
from attnc.torch._trace.roles import arrange, index_of
from attnc.torch._trace.selections import SelectionLowering, arrange_selection, is_selection
from attnc.torch._trace.values import Value

MAX_TENSORS = 64
# Of a graph's 64 symbols and 128 scalars, the rest are left to the builder that takes a mod.
_MAX_SYMBOLS, _MAX_SCALARS = 48, 112
Evaluate = Callable[[Node], Any]


class Output(NamedTuple):
    """A result as the caller gets it, and as the kernel writes it."""

    shape: tuple[Node, ...]
    order: Sequence[int]
    dtype: torch.dtype
    tensor: Tensor
    extents: tuple[Node, ...]
    strides: tuple[Node, ...]
    element: Node | None = None  # if it has four axes


def _frame_of(graph: Graph, extents: tuple[Node, ...]) -> Frame:
    batch, heads, rows, columns = extents
    dims = (
        graph.dim(batch, "B"),
        graph.dim(heads, "H"),
        graph.length(rows, "M"),
        str(fixed(columns)),
    )
    return Frame(extents, dims)


def _lower_selection(value: Value, lowering: SelectionLowering) -> Output:
    if value.dtype not in TYPES:
        raise refusal(f"a result is {value.dtype}; give a top-k's indices as int32 or int64")
    element, extents, strides = arrange_selection(value)
    tensor = lowering.result(element, _frame_of(lowering.graph, extents), value.dtype)
    return Output(value.shape, value.order, value.dtype, tensor, extents, strides)


def _lower(value: Value, lowering: Lowering, thawing: Thawing) -> Output:
    if value.dtype not in TYPES or not value.dtype.is_floating_point:
        raise refusal(f"a result is {value.dtype}; it must be float16, bfloat16 or float32")
    graph = lowering.graph
    element, extents, strides = arrange(value)
    element = thawing(before_rounding(element, value.dtype))
    frame = _frame_of(graph, extents)
    is_lse = element.op == "logsumexp" and element.args[1].per_score
    if is_lse and value.dtype == torch.float32 and frame.dims[3] == "1":
        tensor = lowering.reduction(element, frame, keepdim=False)
        return Output(value.shape, value.order, value.dtype, tensor, extents[:3], strides[:3])
    graph.multiplies_floats |= value.dtype == torch.float32 and rounds_widened_weights(element)
    tensor = lowering.tensor(convert(element, "float"), frame, frozenset(AXES))
    tensor = lowering.cast(tensor, TYPES[value.dtype], element)
    return Output(value.shape, value.order, value.dtype, tensor, extents, strides, element)


def _quoted(text: str) -> str:
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def _literal(number: float) -> str:
    """All of a float's digits, so that the default meets the conditions that the number met."""
    digits, mark, exponent = repr(number).partition("e")
    return f"{digits}{'.0' if mark and '.' not in digits else ''}{mark}{exponent}"


class Program:
    """Made while the trace is active, and used after it."""

    def __init__(self, results: Sequence[Value], exact: bool = False) -> None:
        trace = current()
        while True:
            bound = len(trace.bindings)
            try:
                self._write(results, exact)
                self._fit_limits(len(results))
            except Stale:
                continue
            if len(trace.bindings) == bound:
                break
        self.sources, self.symbols, self.guards = trace.sources, trace.symbols, trace.guards
        self.device, self.alters_gradients = trace.device, trace.alters_gradients
        self.deterministic, self.checks = trace.deterministic, trace.checks
        self._floats = "tf32" if self.device.type == "cuda" and allows_tf32() else "f32"
        self.views = [view for view, _ in self.graph.views]
        self.conditions = conditions_of(self.graph) if exact else []

    def _write(self, results: Sequence[Value], exact: bool) -> None:
        graph = self.graph = Graph(exact)
        lowering = self.lowering = Lowering(graph)
        selecting = SelectionLowering(graph)
        thawing = Thawing([value.at(index_of(value)) for value in results])
        self.outputs: list[Output] = []
        for value in results:
            with at_place(value.place):
                if current().rankings and is_selection(value):
                    self.outputs.append(_lower_selection(value, selecting))
                    continue
                output = _lower(value, lowering, thawing)
            while any(output.tensor == x.tensor for x in self.outputs):  # a graph returns each once
                output = output._replace(tensor=lowering.copy(output.tensor))
            self.outputs.append(output)
        if not graph.matmuls:
            raise refusal(
                "no result comes from a product of queries and keys, so it isn't attention"
            )
        graph.declare_loose_symbols()
        graph.views = dict(sorted(graph.views.items(), key=lambda item: item[0][0].source))

    def _fit_limits(self, results: int) -> None:
        """The numbers and the tables' sizes that a graph has no room for are compiled in."""
        graph = self.graph
        if (count := len(graph.views) + results) > MAX_TENSORS:
            if len(sources := {view.source for view, _ in graph.views}) + results <= MAX_TENSORS:
                raise refusal(
                    f"reads {len(sources)} tensors as {len(graph.views)} different slices, and a "
                    f"kernel takes {MAX_TENSORS}; use an axis in the place of a loop over them"
                )
            raise refusal(f"needs {count} tensors, and a kernel takes {MAX_TENSORS}; stack some")
        symbols = sorted(graph.symbols.items(), key=lambda item: item[0][0] == "T")
        for node in *list(graph.scalars)[_MAX_SCALARS:], *(x for _, x in symbols[_MAX_SYMBOLS:]):
            sizes.specialize(node)

    def hints(self, evaluate: Evaluate) -> dict[str, int]:
        """A saved graph has the sizes that it was traced at. Others share a class of lengths."""
        graph = self.graph
        if graph.exact:
            return {name: evaluate(extent) for name, extent in graph.symbols.items()}
        hints = {name: length_class(evaluate(graph.symbols[name])) for name in graph.lengths}
        for *lists, queries in sorted(graph.listing):
            hints[queries] = query_length_class(evaluate(graph.symbols[queries]))
            names = [x for dim in lists if (x := dim.rpartition("*")[2]) in graph.symbols]
            count = math.prod(evaluate(graph.symbols[name]) for name in names)
            likely = FEW_LISTS if count < MANY_LISTS else 8 * MANY_LISTS
            hints = {name: 1 if n else likely for n, name in enumerate(names)} | hints
        return hints

    def declarations(self, defaults: Evaluate | None = None) -> list[str]:
        """Of the input tensors, then the scalars."""
        graph = self.graph
        inputs = [f"{tensor.name}: {tensor.type}" for tensor in graph.views.values()]
        for node, scalar in graph.scalars.items():
            whole = node.kind == "int"
            traits = ["positive"] if scalar.positive else []
            if defaults:
                traits.insert(0, f"default = {_literal(defaults(node))}")
            braces = f" {{{', '.join(traits)}}}" if traits else ""
            inputs.append(f"{scalar.name}: {'i32' if whole else 'f32'}{braces}")
        return inputs

    def text(
        self,
        hints: dict[str, int],
        name: str = "attention",
        defaults: Evaluate | None = None,
        locations: bool = False,
    ) -> str:
        """Defaults and locations are left out of what is compiled, so that they cost no compile."""
        graph = self.graph
        results = [output.tensor for output in self.outputs]
        names = ["out", *(f"out{n}" for n in range(1, len(results)))]
        if len(results) > 1 and len(results[1].dims) == 3:
            names[1] = "lse"
        hinted = ", ".join(f"{x} = {n}" for x, n in hints.items())
        products = f" products {self._floats}" if graph.multiplies_floats else ""
        listed = ", ".join(map(_quoted, self.conditions))
        requires = f"\n    requires [{listed}]" if listed else ""

        def located(line: str, place: Place | None) -> str:
            return (
                f"{line} loc({_quoted(place.file)}:{place.line}:1)" if locations and place else line
            )

        return "\n".join(
            [
                f"attn.graph @{name}(",
                ",\n".join(f"    {line}" for line in self.declarations(defaults)) + ")",
                f"    -> ({', '.join(names)}) hints {{{hinted}}}{products}{requires} {{",
                *(f"  {located(*line)}" for line in graph.lines),
                f"  attn.return {', '.join(t.name for t in results)} : "
                + ", ".join(t.type for t in results),
                "}\n",
            ]
        )


def layout_of(view: View, strides: Sequence[int], evaluate: Evaluate) -> tuple[Layout, int]:
    """The view of a source with these strides, and its offset in elements."""

    def distance(index: Sequence[Node]) -> int:
        return sum(int(evaluate(n)) * stride for n, stride in zip(index, strides, strict=True))

    layout = Layout(tuple(map(evaluate, view.shape)), tuple(map(distance, view.steps)))
    return layout, distance(view.start)
