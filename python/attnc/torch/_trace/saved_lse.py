"""A call that trains also stores the LSEs that its backward pass would otherwise compute again.

The backward graph is given all that the forward returns. So each LSE that might serve is offered as
one more result, and is taken if the derived graph then has fewer passes over the scores.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence

import torch

from attnc._errors import InvalidGraphError, UnsupportedError
from attnc._handles import backward_passes
from attnc._ir import integers
from attnc._ir.algebra import apply
from attnc._ir.frames import COLUMN, Frame
from attnc._ir.graph import Graph, Stale, Tensor
from attnc._ir.nodes import BINDERS, Node, const, intern, walk
from attnc._ir.regions import Region
from attnc.torch._trace.dtypes import LEAST_FLOAT32
from attnc.torch._trace.lowering import Lowering
from attnc.torch._trace.program import MAX_TENSORS, Output, Program
from attnc.torch._trace.roles import is_pass
from attnc.torch._trace.values import Value


def _pointwise(root: Node) -> Iterator[Node]:
    return walk(root, lambda node: node.op not in BINDERS)


def _is_statistic(node: Node) -> bool:
    return not node.per_score and any(map(is_pass, _pointwise(node)))


def _unshifted(score: Node) -> Node:
    """Without such terms as its row's maximum, which fusion leaves out of the softmax."""
    if score.op not in ("add", "sub"):
        return score
    first, second = score.args
    if _is_statistic(second):
        return _unshifted(first)
    if score.op == "add" and _is_statistic(first):
        return _unshifted(second)
    return apply(score.op, _unshifted(first), _unshifted(second))


def _lses(element: Node) -> Iterator[Node]:
    """Of each softmax, in any spelling, among a result's weights."""
    for mix in (x for x in _pointwise(element) if x.op == "mix"):
        for node in _pointwise(mix.args[1]):
            if node.op in ("softmax", "exp") and node.per_score:
                is_whole = node.op == "softmax"
                key, score = node.args[1].args if is_whole else (mix.args[0], node.args[0])
                yield intern("logsumexp", "float", (key, _unshifted(score)))


def _sinks(element: Node) -> Iterator[Node]:
    """Each `x` of a term `exp(x - shift)` that a whole row of weights shares."""
    for mix in (x for x in _pointwise(element) if x.op == "mix"):
        for node in _pointwise(mix.args[1]):
            if node.op == "exp" and not node.per_score:
                sink = _unshifted(node.args[0])
                if sink.op == "load":
                    yield sink


def _with_sink(lse: Tensor, sink: Node, frame: Frame, lowering: Lowering) -> Tensor:
    """A sink's gradient takes the LSE that counts it as one more key, in just this form."""
    table = lowering.tensor(sink, frame.with_width(1))
    index = [const(0) if dim == "1" else frame.var(n) for n, dim in enumerate(table.dims)]
    keys, own = intern("read", "float", [], lse), intern("read", "float", index, table)
    top = apply("max", apply("max", keys, own), const(LEAST_FLOAT32))
    total = apply("add", *(apply("exp", apply("sub", x, top)) for x in (keys, own)))
    region = Region(lowering.graph, lambda node: lse if node is keys else None)
    lines = region.write(apply("add", top, apply("log", total)))
    text = f"attn.map {lse.name} : {lse.type} -> {lse.type}"
    return lowering.graph.op(text, lse.dims, "f32", sink, lines)


def _as_output(lse: Tensor, of: Output) -> Output:
    batch, heads, rows, _ = of.extents
    strides = integers.mul(heads, rows), rows, const(1)
    shape = (integers.mul(batch, strides[0]),)
    return Output(shape, (0,), torch.float32, lse, (batch, heads, rows), strides)


def _copied(graph: Graph) -> Graph:
    other = copy.copy(graph)
    vars(other).update({name: copy.copy(item) for name, item in vars(graph).items()})
    return other


class Trainable(Program):
    """It is a `Program` like any other, and `for_training` has more results after its own."""

    def __init__(self, results: Sequence[Value], exact: bool = False) -> None:
        super().__init__(results, exact)
        self._longer, self.graph = self.graph, _copied(self.graph)
        self._offers: dict[Tensor, tuple[int, Output]] = {}  # with the result that each serves
        with contextlib.suppress(Stale, UnsupportedError):
            self._offer(self.lowering)
        if self._longer.views.keys() != self.graph.views.keys() or any(
            len(getattr(self._longer, x)) != len(getattr(self.graph, x))
            for x in ("scalars", "symbols")
        ):
            self._offers = {}

    def _offer(self, lowering: Lowering) -> None:
        returned = {x.tensor for x in self.outputs}
        for n, output in enumerate(self.outputs):
            if output.element is None:
                continue
            frame = Frame(output.extents, output.tensor.dims)
            for node in _lses(output.element):
                lse = lowering.reduction(node, frame, keepdim=False)
                if lse.dims != frame.dims[:COLUMN]:
                    continue
                totals = [_with_sink(lse, x, frame, lowering) for x in _sinks(output.element)]
                for tensor in (x for x in (*totals, lse) if x not in returned):
                    self._offers.setdefault(tensor, (n, _as_output(tensor, output)))

    def _with(self, lses: Sequence[Output]) -> Program:
        other = Program.__new__(Program)
        vars(other).update(vars(self), graph=self._longer, outputs=[*self.outputs, *lses])
        return other

    @functools.cached_property
    def saved(self) -> list[tuple[int, Output]]:
        """Each has an entry for each row of the result with that number."""
        views = self.graph.views
        names = tuple(
            tensor.name[1:]
            for (view, _), tensor in views.items()
            if tensor.element[0] in "fb" and self.sources[view.source].twin_of is None
        )
        room = (MAX_TENSORS - len(views) - len(names)) // 2 - len(self.outputs)
        taken: list[tuple[int, Output]] = []

        def passes(offers: list[tuple[int, Output]]) -> int:
            return backward_passes(self._with([x for _, x in offers]).text({}), names)

        for offer in self._offers.values():
            with contextlib.suppress(InvalidGraphError):  # a call that trains says why
                if len(taken) < room and passes([*taken, offer]) < passes(taken):
                    taken.append(offer)
        return taken

    @functools.cached_property
    def for_training(self) -> Program:
        return self._with([x for _, x in self.saved]) if self.saved else self
