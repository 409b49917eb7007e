"""Subscripts, and the ops that cut a tensor into slices."""

from typing import Any

import torch

from attnc._ir import integers, sizes
from attnc._ir.algebra import apply, resolve
from attnc._ir.nodes import Node, const, refusal, variable
from attnc.torch._trace.numbers import concrete, is_number, node_of, number
from attnc.torch._trace.ops import elementwise, layout
from attnc.torch._trace.ops.layout import replaced
from attnc.torch._trace.ops.lookups import gathered
from attnc.torch._trace.ops.registry import listed, op
from attnc.torch._trace.values import Index, Value, as_value, mistake, written_cast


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
    return gathered(input, indices, from_end=True) if indices else input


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
    new = written_cast(value, input.dtype)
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
    size = layout.size(input, dim) if input.rank else -1
    start = number(node_of(start))
    if not -size <= start <= size or not 0 <= length <= (size if start >= 0 else 0) - start:
        raise mistake(f"reaches beyond dimension {input.axis(dim)} of the shape {input}")
    return _part(input, dim, start, length)


def _part(input: Value, dim: Any, start: Any, length: Any) -> Value:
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
    return tuple(_part(input, axis, sum(widths[:n]), width) for n, width in enumerate(widths))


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


@op("roll")
def roll(input: Value, shifts: Any, dims: Any = ()) -> Value:
    if not listed((dims,)):
        return layout.reshape(roll(layout.flatten(input), shifts, 0), layout.size(input))
    for shift, dim in zip(listed((shifts,)), listed((dims,)), strict=True):
        axis = input.axis(dim)
        if layout.size(input).numel() == 0 or not input.rank:
            return input
        cut = -shift % number(input.shape[axis])
        halves = _sliced(input, axis, slice(cut, None)), _sliced(input, axis, slice(cut))
        input = layout.cat(halves, axis)
    return input
