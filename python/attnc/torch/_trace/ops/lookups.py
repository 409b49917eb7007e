"""Reads at indices that are themselves tensors, and so may be beyond their tables."""

import functools
from typing import Any, NamedTuple

import torch

from attnc._ir import integers, proofs, sizes, uses
from attnc._ir.algebra import apply, resolve
from attnc._ir.nodes import Node, Site, const, current, intern, refusal, walk
from attnc.torch._trace.detaching import detached
from attnc.torch._trace.numbers import is_number, node_of
from attnc.torch._trace.ops import elementwise, factories, layout, ranks, reductions
from attnc.torch._trace.ops.layout import replaced
from attnc.torch._trace.ops.registry import op
from attnc.torch._trace.values import Index, Value, broadcast, cast, kind_of, mistake, narrowed

MAX_SCATTERED = 256


class Lookup:
    """A tensor of indices into an axis of this size. Some ops count negative ones `from_end`."""

    def __init__(self, indices: Value, size: Node, what: str, from_end: bool = False) -> None:
        if kind_of(indices.dtype) != "int":
            raise refusal("an index must hold integers; to select by a mask, use torch.where")
        self._indices, self._size, self._from_end = indices, size, from_end
        self._site = uses.new_site(size, what)

    @classmethod
    def along(cls, table: Value, axis: int, indices: Value, from_end: bool) -> "Lookup":
        if not table.rank:
            raise refusal("a table needs a dimension; unsqueeze it")
        what = f"dimension {axis} of {table.name or 'its table'}"
        return cls(indices, table.shape[axis], what, from_end)

    def _beyond(self, index: Node) -> Node:
        size = resolve(self._size)
        return proofs.outside(index, integers.mul(size, -int(self._from_end)), size)

    @functools.cached_property
    def _is_safe(self) -> bool:
        return proofs.never(self._beyond(self._indices.anywhere()))

    def position(self, at: Index) -> Node:
        index = self._indices.broadcast_at(at)
        if not self._from_end or integers.bounds(index)[0] >= 0 or integers.is_nonnegative(index):
            return index
        # The check sees all its bits, so 32 will do here, which pays for that check.
        is_data = any(x.op in ("load", "to_int") for x in walk(index))
        dtype = torch.int32 if is_data and not self._is_safe else torch.int64
        index = narrowed(index, dtype)
        behind = narrowed(integers.add(index, resolve(self._size)), dtype)
        return apply("select", apply("lt", index, const(0)), behind, index)

    def checked(self, value: Node, at: Index) -> Node:
        if self._is_safe:
            return value
        index = self._indices.broadcast_at(at)
        return uses.checked(value, self._beyond(index), index, self._site)


def gathered(input: Value, indices: dict[int, Value], from_end: bool = False) -> Value:
    """The axes of the indices take their place if they are neighbours, and else come first."""
    lookups = {axis: Lookup.along(input, axis, x, from_end) for axis, x in indices.items()}
    inner = broadcast([index.shape for index in indices.values()])
    kept = [axis for axis in range(input.rank) if axis not in indices]
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    shape = [input.shape[axis] for axis in kept]

    def element(index: Index) -> Node:
        own = index[first : first + len(inner)]
        found = dict(zip(kept, index[:first] + index[first + len(inner) :], strict=True))
        found |= {axis: lookup.position(own) for axis, lookup in lookups.items()}
        result = input.at([found[axis] for axis in range(input.rank)])
        for lookup in lookups.values():
            result = lookup.checked(result, own)
        return result

    return Value([*shape[:first], *inner, *shape[first:]], input.dtype, element)


@op("index_select")
def index_select(input: Value, dim: Any, index: Value) -> Value:
    return gathered(input, {input.axis(dim): layout.flatten(index)})


@op("embedding")
def embedding(
    input: Value,
    weight: Value,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,  # of max_norm
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if kind_of(input.dtype) != "int":
        raise refusal("needs the indices first; call torch.nn.functional.embedding")
    if max_norm is not None:
        raise refusal("max_norm would change the table; leave it out")
    if scale_grad_by_freq or sparse:
        current().alters_gradients = "an embedding with scale_grad_by_freq or sparse"
    if padding_idx is None or not weight.dtype.is_floating_point:
        return gathered(weight, {0: input})
    rows = layout.size(weight, 0)
    if not -rows <= padding_idx < rows:
        raise mistake(f"padding_idx is outside a table of shape {weight}")
    padding = node_of(padding_idx + rows if padding_idx < 0 else padding_idx)

    def entry(index: Index) -> Node:
        x = weight.at(index)
        is_padding = apply("eq", index[0], resolve(padding))
        return apply("select", is_padding, intern("detach", "float", [x]), x)

    table = Value(weight.shape, weight.dtype, entry)
    table.name = weight.name
    return gathered(table, {0: input})


@op("gather")
def gather(input: Value, dim: Any, index: Value, *, sparse_grad: bool = False) -> Value:
    if sparse_grad:
        current().alters_gradients = "gather with sparse_grad"
    return _taken(input, input.axis(dim), index, from_end=False)


def _taken(input: Value, axis: int, index: Value, from_end: bool) -> Value:
    others = zip(index.shape, input.shape, strict=False)
    if index.rank != input.rank or not all(
        n == axis or sizes.at_most(*pair) for n, pair in enumerate(others)
    ):
        raise mistake(f"an index of shape {index} doesn't fit a tensor of shape {input}")
    lookup = Lookup.along(input, axis, index, from_end)

    def element(at: Index) -> Node:
        return lookup.checked(input.at(replaced(at, axis, lookup.position(at))), at)

    return Value(index.shape, input.dtype, element)


@op("take_along_dim")
def take_along_dim(input: Value, indices: Value, dim: Any = None) -> Value:
    if dim is None:
        return gather(layout.flatten(input), 0, layout.flatten(indices))
    axis = input.axis(dim)
    if not 0 < input.rank == indices.rank:
        raise mistake(f"an index of shape {indices} doesn't fit a tensor of shape {input}")
    others = broadcast([replaced(x.shape, axis, const(1)) for x in (input, indices)])
    input, indices = (
        Value(replaced(others, axis, x.shape[axis]), x.dtype, x.broadcast_at)
        for x in (input, indices)
    )
    return _taken(input, axis, indices, from_end=True)


def _hits(indices: Value, count: Any) -> Value:
    return elementwise.compare("eq", layout.unsqueeze(indices, -1), factories.arange(count))


@op("one_hot")
def one_hot(tensor: Value, num_classes: Any = -1) -> Value:
    if num_classes < 0:
        raise refusal("the result's size would depend on a tensor's contents; pass num_classes")
    lookup = Lookup(tensor, node_of(num_classes), "the classes")
    hits = _hits(tensor, num_classes)
    result = Value(hits.shape, torch.bool, lambda at: lookup.checked(hits.at(at), at[:-1]))
    return cast(result, torch.int64)


class Scatter(NamedTuple):
    """`lists` name places along an axis of this size. `mask` is true there, and `hits` reads it."""

    lists: Value
    axis: int
    size: Node
    site: Site
    mask: Value
    hits: Value


@op("scatter")
def scatter(input: Value, dim: Any, index: Value, value: Any = None, *, src: Any = None) -> Value:
    axis, value = input.axis(dim), value if src is None else src
    if (
        isinstance(index, ranks.TopIndices)
        and (axis, layout.size(input)) == (index.ranking.axis, layout.size(index.ranking.source))
        and (is_number(value) or index.ranking.values in (value, value.detaches))
        and not index.ranking.sums_heads()
    ):
        best = index.ranking
        source = best.source if value is best.values else detached(best.source)
        new = cast(value, input.dtype) if is_number(value) else source
        return elementwise.where(best.mask(), new, input)
    if isinstance(value, Value):
        raise refusal("only a number can be scattered; scatter a tensor outside the function")
    others = replaced(index.shape, axis), replaced(input.shape, axis)
    if not 0 < index.rank == input.rank or not all(map(sizes.equate, *others)):
        raise refusal(f"the index must have the sizes of {input} outside dimension {axis}")
    size, count = layout.size(input, axis), layout.size(index, axis)
    is_short = 0 < count <= MAX_SCATTERED
    hits = _hits(index, size) if is_short else cast(one_hot(index, size), torch.bool)
    hits = layout.movedim(reductions.amax(hits, axis), -1, axis)
    for step in ("min", "max") if is_short else ():  # tiles are still skipped by these
        hits = _with_extreme_checked(hits, index, axis, step)
    mask, hits = hits, Value(hits.shape, torch.bool, hits.at)
    site = uses.new_site(input.shape[axis], f"dimension {axis} of its table")
    current().scatters.append(Scatter(index, axis, input.shape[axis], site, mask, hits))
    return elementwise.masked_fill(input, hits, value)


def _with_extreme_checked(hits: Value, indices: Value, axis: int, step: str) -> Value:
    places = [const(n) for n in range(sizes.specialize(indices.shape[axis]))]

    def extreme(at: Index) -> Node:
        each = (indices.at(replaced(at, axis, place)) for place in places)
        return functools.reduce(functools.partial(apply, step), each)

    extremes = Value(replaced(indices.shape, axis, const(1)), indices.dtype, extreme)
    lookup = Lookup(extremes, hits.shape[axis], f"dimension {axis} of its table")
    return Value(hits.shape, torch.bool, lambda at: lookup.checked(hits.at(at), at))
