"""Top-k, and the other ops that rank a row."""

from collections.abc import Callable
from typing import Any

import torch

from attnc._ir import algebra, integers, ranking, sizes
from attnc._ir.nodes import Node, const, current, intern, refusal, variable
from attnc._ir.proofs import both
from attnc.torch._trace.detaching import detached
from attnc.torch._trace.numbers import concrete, node_of, number
from attnc.torch._trace.ops import elementwise, layout
from attnc.torch._trace.ops.layout import replaced
from attnc.torch._trace.ops.reductions import Found, along, found, refuse_indices
from attnc.torch._trace.ops.registry import op
from attnc.torch._trace.values import Index, Value, mistake


def _kth(var: Node, row: Node, rank: Node, nan: str = "first") -> Node:
    """Counts from the largest. `nan` says whether NaN comes first or last."""
    return intern("kth", row.kind, (var, row, algebra.resolve(rank)), nan)


def _ranked(
    input: Value, axis: int, rank: Callable[[Node], Node], count: Node, nan: str = "first"
) -> Value:
    if not input.rank:
        raise refusal("needs a dimension; unsqueeze its input")
    return along(input, axis, lambda at, var, x: _kth(var, x, rank(at[axis]), nan), count)


def _from_one(place: Node) -> Node:
    return integers.add(place, 1)


class Ranking:
    """The largest elements of each row. Only scores have whole rows of those, or their indices."""

    def __init__(self, source: Value, axis: int, count: Node, is_sorted: bool) -> None:
        self.source, self.axis, self._count, self._is_sorted = source, axis, count, is_sorted
        self._frozen = detached(source)
        self.key: str = variable(source.shape[axis]).attr  # the name of its nodes' variable
        shape = replaced(source.shape, axis, count)
        self.values = Value(shape, source.dtype, self._value)
        self.indices = TopIndices(self, shape, self._index)
        current().rankings.append(self)

    def _row(self, source: Value, at: Index) -> tuple[Node, Node]:
        var = variable(source.shape[self.axis], self.key)
        return var, ranking.with_head_sums(source.at(replaced(at, self.axis, var)), var)

    def _top(self, var: Node, row: Node, at: Index, index: bool) -> Node:
        count = algebra.resolve(self._count)
        return ranking.top(var, row, at[self.axis], count, self._is_sorted, index)

    def _value(self, at: Index) -> Node:
        var, row = self._row(self.source, at)
        is_whole = row.per_score and not at[self.axis].uniform
        if row.kind == "float" and (is_whole or ranking.head_sums_in(row, var)):
            return self._top(var, row, at, index=False)
        if not self._is_sorted:  # this value's place must be that of its index
            self._is_sorted = True
            current().revision += 1
        return _kth(var, row, _from_one(at[self.axis]))

    def _index(self, at: Index) -> Node:
        var, row = self._row(self._frozen, at)
        if row.kind != "float" or not (row.per_score or ranking.head_sums_in(row, var)):
            return refuse_indices(at)
        count, size = number(algebra.resolve(self._count)), number(var.args[0])
        if not 1 <= count <= size:
            raise mistake(
                f"k is {concrete(count)}, outside dimension {self.axis} of the shape {self.source}"
            )
        return self._top(var, row, at, index=True)

    def sums_heads(self) -> bool:
        var, row = self._row(self.source, tuple(map(variable, self.source.shape)))
        return bool(ranking.head_sums_in(row, var))

    def mask(self) -> Value:
        """Whether each element of the source is chosen."""

        def element(at: Index, var: Node, row: Node) -> Node:
            if not row.per_score or row.kind != "float":
                refuse_indices(at)
            count = algebra.resolve(self._count)
            if number(count) < 0:
                raise mistake(f"k is {concrete(count)}; it must not be negative")
            among = ranking.is_among_top(var, row, at[self.axis], self._frozen.at(at), count)
            return both(algebra.apply("lt", const(0), count), among)

        chosen = along(self._frozen, self.axis, element, self.source.shape[self.axis])
        return Value(chosen.shape, torch.bool, chosen.at)


class TopIndices(Value):
    """The indices of `topk`, which `scatter` turns into a comparison."""

    def __init__(self, owner: Ranking, shape: Any, formula: Callable[[Index], Node]) -> None:
        super().__init__(shape, torch.int64, formula)
        self.ranking = owner


@op("topk")
def topk(input: Value, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Found:
    axis, count = input.axis(dim), sizes.as_size(node_of(k))
    if not largest or not input.rank:
        values = _ranked(elementwise.neg(input), axis, _from_one, count, "last")
        return found(elementwise.neg(values))
    best = Ranking(input, axis, count, bool(sorted))
    return Found(best.values, best.indices)


@op("sort")
def sort(input: Value, dim: Any = -1, descending: bool = False, stable: bool = False) -> Found:
    axis = input.axis(dim)
    values = _ranked(input, axis, _from_one, input.shape[axis] if input.rank else const(1))
    return found(values if descending else layout.flip(values, dim))


@op("kthvalue")
def kthvalue(input: Value, k: Any, dim: Any = -1, keepdim: bool = False) -> Found:
    axis = input.axis(dim)
    size = number(input.shape[axis]) if input.rank else 1
    if not 1 <= k <= size:
        raise mistake(f"k is {concrete(k)}, outside dimension {axis} of the shape {input}")
    rank = node_of(size - k + 1)
    values = _ranked(input, axis, lambda _: rank, const(1))
    return found(values if keepdim else layout.squeeze(values, axis))
