"""Slices, and reads at indices that are themselves tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from attnc._trace import integers, sizes
from attnc._trace.algebra import apply, resolve
from attnc._trace.nodes import Node, const, refusal, variable
from attnc._trace.numbers import concrete, is_number, node_of, number
from attnc._trace.ops import elementwise, factories, layout, reductions
from attnc._trace.ops.layout import replaced
from attnc._trace.ops.registry import listed, op
from attnc._trace.values import Index, Value, as_value, broadcast, cast, kind_of, mistake


def _end(given: Any, default: Node, size: Node) -> Node:
    if given is None:
        return default
    end = node_of(given)
    if sizes.at_most(const(0), end):
        return end if sizes.at_most(end, size) else size
    end = integers.add(end, size)
    return end if sizes.at_most(const(0), end) else const(0)


def _sliced(input: Value, axis: int, part: slice) -> Value:
    size, step = input.shape[axis], 1 if part.step is None else concrete(part.step)
    if step <= 0:
        raise mistake("a slice's step must be positive")
    start, stop = _end(part.start, const(0), size), _end(part.stop, size, size)
    span = integers.sub(stop, start) if sizes.at_most(start, stop) else const(0)
    count = sizes.as_size(integers.floordiv(integers.add(span, step - 1), step))

    def element(index: Index) -> Node:
        position = integers.add(integers.mul(index[axis], step), resolve(start))
        return input.at(replaced(index, axis, position))

    return Value(replaced(input.shape, axis, count), input.dtype, element)


@op("select", view=True)
def select(input: Value, dim: Any, index: Any) -> Value:
    axis, position = input.axis(dim), node_of(index)
    size = input.shape[axis]
    if not sizes.at_most(const(0), position):
        position = integers.add(position, size)
    if not sizes.at_most(const(0), position) or sizes.at_most(size, position):
        raise mistake(f"index {concrete(index)} is outside dimension {axis} of the shape {input}")
    return Value(
        replaced(input.shape, axis),
        input.dtype,
        lambda i: input.at([*i[:axis], resolve(position), *i[axis:]]),
    )


def _from_end(position: Node, size: Node) -> Node:
    """Python's meaning for a negative index."""
    if integers.bounds(position)[0] >= 0 or integers.is_nonnegative(position):
        return position
    return apply("select", apply("lt", position, const(0)), integers.add(position, size), position)


def _gathered(input: Value, indices: dict[int, Value]) -> Value:
    """The axes of the indices take their place if they are neighbours, and else come first."""
    if any(kind_of(index.dtype) != "int" for index in indices.values()):
        raise refusal("an index must hold integers; to select by a mask, use torch.where")
    inner = broadcast([index.shape for index in indices.values()])
    kept = [axis for axis in range(input.rank) if axis not in indices]
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    shape = [input.shape[axis] for axis in kept]

    def element(index: Index) -> Node:
        own = index[first : first + len(inner)]
        found = dict(zip(kept, index[:first] + index[first + len(inner) :], strict=True))
        for axis, positions in indices.items():
            found[axis] = _from_end(positions.broadcast_at(own), input.shape[axis])
        return input.at([found[axis] for axis in range(input.rank)])

    return Value([*shape[:first], *inner, *shape[first:]], input.dtype, element)


@op("__getitem__", view=True)
def getitem(input: Value, key: Any) -> Value:
    items = list(key) if isinstance(key, tuple) else [key]
    spare = input.rank - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise mistake(f"too many indices for a tensor of shape {input}")
    axis, indices = 0, {}
    for item in items:
        if item is ...:
            axis += spare
            continue
        if is_number(item) and not isinstance(item, bool):
            input = select(input, axis, item)
            continue
        if item is None:
            input = layout.unsqueeze(input, axis)
        elif isinstance(item, slice):
            input = _sliced(input, axis, item)
        elif isinstance(item, list):
            indices[axis] = layout.stack([as_value(position) for position in item])
        else:
            indices[axis] = as_value(item)
        axis += 1
    return _gathered(input, indices) if indices else input


def _mask_of(items: tuple[Any, ...], rank: int) -> Value | None:
    """The mask of a key such as `[..., mask]` or `[:, mask]`, lined up with the last axis."""
    parts = [n for n, item in enumerate(items) if item is not ... and item != slice(None)]
    mask = items[parts[0]] if len(parts) == 1 else None
    if not isinstance(mask, Value) or mask.dtype != torch.bool:
        return None
    before, after = items[: parts[0]], items[parts[0] + 1 :]
    for _ in range(len(after) if ... in before else rank - len(before) - mask.rank):
        mask = layout.unsqueeze(mask, -1)
    return mask


@op("__setitem__")
def setitem(input: Value, key: Any, value: Any) -> Value:
    """Gives the tensor as it is afterwards."""
    new = cast(value, input.dtype)
    items = key if isinstance(key, tuple) else (key,)
    if new.rank == 0 and (mask := _mask_of(items, input.rank)):
        return elementwise.masked_fill(input, mask, new)
    if any(isinstance(item, Value | list) for item in items):
        raise refusal("assignment at tensor indices is not supported; use torch.where")

    def positions(axis: int) -> Value:
        return getitem(Value(input.shape, torch.int64, lambda index: index[axis]), key)

    targets = [positions(axis) for axis in range(input.rank)]
    new = layout.expand(new, layout.size(targets[0]))

    def element(index: Index) -> Node:
        own = [variable(size) for size in new.shape]
        found = {var.attr: const(0) for var in own}
        extents = {var.attr: var.args[0] for var in own}
        inside = const(True)
        for position, target in zip(index, targets, strict=True):
            slopes, start = integers.linear(target.at(own)) or ({}, const(0))
            name, step = next(iter(slopes.items()), ("", const(1)))
            offset = integers.sub(position, start)
            found[name] = integers.floordiv(offset, step)
            tests = [apply("eq", integers.mod(offset, step), const(0))]
            if not integers.is_below(found[name], extents.get(name, const(1))):
                tests += [apply("le", start, position)]
                tests += [apply("lt", found[name], extents.get(name, const(1)))]
            for test in tests:
                inside = apply("and", inside, test)
        return apply("select", inside, new.at([found[var.attr] for var in own]), input.at(index))

    return Value(input.shape, input.dtype, element)


@op("narrow", view=True)
def narrow(input: Value, dim: Any, start: Any, length: Any) -> Value:
    rest = _sliced(input, input.axis(dim), slice(start, None))
    return _sliced(rest, input.axis(dim), slice(length))


@op("split split_with_sizes", view=True)
def split(input: Value, split_size_or_sections: Any, dim: Any = 0) -> tuple[Value, ...]:
    axis, widths = input.axis(dim), split_size_or_sections
    total = number(input.shape[axis])
    if is_number(widths):
        count = max(1, -(-sizes.example(input.shape[axis]) // sizes.example(node_of(widths))))
        last = total - (count - 1) * widths
        widths = [widths] * (count - 1) + [widths if last == widths else last]
        if not 0 < last <= split_size_or_sections:
            raise mistake(f"can't split a tensor of shape {input} in this way")
    if sum(widths) != total:
        raise mistake(f"the sizes don't add up to dimension {axis} of the shape {input}")
    return tuple(narrow(input, axis, sum(widths[:n]), width) for n, width in enumerate(widths))


@op("chunk", view=True)
def chunk(input: Value, chunks: Any, dim: Any = 0) -> tuple[Value, ...]:
    total, count = input.shape[input.axis(dim)], concrete(chunks)
    width = sizes.exact_quotient(total, const(count))
    return split(
        input, number(width or integers.floordiv(integers.add(total, count - 1), count)), dim
    )


@op("unbind", view=True)
def unbind(input: Value, dim: Any = 0) -> tuple[Value, ...]:
    count = sizes.specialize(input.shape[input.axis(dim)])
    return tuple(select(input, dim, n) for n in range(count))


op("index_select")(lambda input, dim, index: _gathered(input, {input.axis(dim): index}))
op("embedding")(lambda input, weight, *_, **options: _embedding(input, weight, options))


def _embedding(input: Value, weight: Value, options: dict[str, Any]) -> Value:
    if options.get("max_norm") is not None:
        raise refusal("max_norm would change the table; leave it out")
    return _gathered(weight, {0: input})


@op("gather")
def gather(input: Value, dim: Any, index: Value) -> Value:
    axis = input.axis(dim)
    others: Sequence[tuple[Node, Node]] = list(zip(index.shape, input.shape, strict=False))
    if index.rank != input.rank or not all(
        n == axis or sizes.at_most(*pair) for n, pair in enumerate(others)
    ):
        raise mistake(f"an index of shape {index} doesn't fit a tensor of shape {input}")
    return Value(index.shape, input.dtype, lambda i: input.at(replaced(i, axis, index.at(i))))


@op("take_along_dim")
def take_along_dim(input: Value, indices: Value, dim: Any) -> Value:
    axis = input.axis(dim)
    others = broadcast([replaced(x.shape, axis, const(1)) for x in (input, indices)])
    input, indices = (
        Value(replaced(others, axis, x.shape[axis]), x.dtype, x.broadcast_at)
        for x in (input, indices)
    )
    return gather(input, axis, indices)


@op("one_hot")
def one_hot(tensor: Value, num_classes: Any = -1) -> Value:
    if num_classes < 0:
        raise refusal("the result's size would depend on a tensor's contents; pass num_classes")
    hits = elementwise.compare("eq", layout.unsqueeze(tensor, -1), factories.arange(num_classes))
    return cast(hits, torch.int64)


@op("scatter")
def scatter(input: Value, dim: Any, index: Value, value: Any = None, *, src: Any = None) -> Value:
    axis, value = input.axis(dim), value if src is None else src
    if (
        isinstance(index, reductions.TopIndices)
        and (axis, layout.size(input)) == (index.along, layout.size(index.source))
        and (value is index.values or is_number(value))
    ):
        least = narrow(index.values, axis, -1, 1)
        new = index.source if value is index.values else cast(value, input.dtype)
        return elementwise.where(elementwise.compare("lt", index.source, least), input, new)
    if isinstance(value, Value):
        raise refusal("only a number can be scattered; scatter a tensor outside the function")
    hits = reductions.amax(cast(one_hot(index, layout.size(input, axis)), torch.bool), axis)
    hits = layout.movedim(hits, -1, axis)
    if layout.size(hits) != layout.size(input):
        raise refusal(f"the index must have the sizes of {input} outside dimension {axis}")
    return elementwise.masked_fill(input, hits, value)


@op("roll")
def roll(input: Value, shifts: Any, dims: Any) -> Value:
    for shift, dim in zip(listed((shifts,)), listed((dims,)), strict=True):
        axis = input.axis(dim)
        cut = -shift % number(input.shape[axis])
        halves = _sliced(input, axis, slice(cut, None)), _sliced(input, axis, slice(cut))
        input = layout.cat(halves, axis)
    return input
