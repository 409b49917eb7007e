"""Ops that only move elements: each is a map from the result's index to its operand's."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from attnc._ir import integers, sizes
from attnc._ir.algebra import concat, resolve
from attnc._ir.integers import flat_index, split_index
from attnc._ir.nodes import Node, const, refusal
from attnc.torch._trace.numbers import concrete, node_of, number
from attnc.torch._trace.ops.registry import listed, op
from attnc.torch._trace.values import Index, Value, broadcast, cast, mistake, promoted


class Shape(tuple[Any, ...]):
    """Stands in for torch.Size."""

    def numel(self) -> Any:
        return math.prod(self)

    def __hash__(self) -> int:
        """Hashing reads the sizes. einops does without it if it fails, as for PyTorch's symbols."""
        if sys._getframe(1).f_globals.get("__name__") == "einops.einops":
            raise TypeError("a traced shape is not hashable")
        return super().__hash__()


@op("size")
def size(input: Value, dim: Any = None) -> Any:
    shape = Shape(map(number, input.shape))
    return shape if dim is None else shape[input.axis(dim)]


op("numel nelement")(lambda input: size(input).numel())
op("dim ndimension")(lambda input: input.rank)
op("__len__")(lambda input: concrete(size(input, 0)))
op("is_floating_point")(lambda input: input.dtype.is_floating_point)


def replaced(items: Sequence[Node], axis: int, *new: Node) -> Index:
    return (*items[:axis], *new, *items[axis + 1 :])


@op("permute", view=True)
def permute(input: Value, *order: Any, dims: Any = None) -> Value:
    axes = [input.axis(dim) for dim in dims or listed(order)]
    if sorted(axes) != list(range(input.rank)):
        raise mistake(f"{axes} is no order of the axes of a tensor of shape {input}")
    shape = [input.shape[axis] for axis in axes]
    return Value(shape, input.dtype, lambda i: input.at([i[axes.index(n)] for n in sorted(axes)]))


@op("transpose swapaxes swapdims", view=True)
def transpose(input: Value, dim0: Any, dim1: Any) -> Value:
    swap = {input.axis(dim0): input.axis(dim1), input.axis(dim1): input.axis(dim0)}
    return permute(input, [swap.get(axis, axis) for axis in range(input.rank)])


op("t T", view=True)(lambda input: permute(input, list(range(input.rank))[::-1]))
op("mT adjoint", view=True)(lambda input: transpose(input, -2, -1))


@op("movedim moveaxis", view=True)
def movedim(input: Value, source: Any, destination: Any) -> Value:
    ends = ([input.axis(dim) for dim in listed((dims,))] for dims in (destination, source))
    moved = dict(zip(*ends, strict=True))
    others = (axis for axis in range(input.rank) if axis not in moved.values())
    return permute(input, [moved[n] if n in moved else next(others) for n in range(input.rank)])


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold equally many elements on both sides."""
    left, right = ([n for n, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups: list[tuple[list[int], list[int]]] = []
    while left and right:
        a, b = [left.pop(0)], [right.pop(0)]
        while (x := math.prod(old[n] for n in a)) != (y := math.prod(new[n] for n in b)):
            if not (left if x < y else right):
                return [*groups, (a + left, b + right)]
            a.append(left.pop(0)) if x < y else b.append(right.pop(0))
        groups.append((a, b))
    return [*groups, (left, right)] if left or right else groups


@op("reshape view", view=True)
def reshape(input: Value, *given: Any, shape: Any = None) -> Value:
    new = [node_of(size) for size in (listed(given) if shape is None else shape)]
    have, want = ([sizes.example(size) for size in side] for side in (input.shape, new))
    asked = str(want)
    missing = want.index(-1) if want.count(-1) == 1 and 0 not in want else None
    if missing is not None:
        sizes.specialize(new[missing])
        want[missing] = math.prod(have) // -math.prod(want)
        new[missing] = const(1)
    if math.prod(have) != math.prod(want) or min(want, default=0) < 0:
        raise mistake(f"a tensor of shape {input} can't take the shape {asked}")
    new = [sizes.as_size(size) for size in new]
    groups = _groups(have, want)
    for size in input.shape:
        sizes.as_size(size)
    for before, after in groups:
        ours, theirs = [input.shape[n] for n in before], [resolve(new[n]) for n in after]
        for shared in list(ours):
            if shared in theirs:
                ours.remove(shared)
                theirs.remove(shared)
        if missing is not None and missing in after:
            quotient = sizes.exact_quotient(integers.product(ours), integers.product(theirs))
            new[missing] = quotient or const(want[missing])
        else:
            sizes.equate(integers.product(ours), integers.product(theirs))

    def element(index: Index) -> Node:
        result = [const(0)] * input.rank
        for before, after in groups:
            flat = flat_index([index[n] for n in after], [resolve(new[n]) for n in after])
            parts = split_index(flat, [input.shape[n] for n in before])
            for axis, part in zip(before, parts, strict=True):
                result[axis] = part
        return input.at(result)

    return Value(new, input.dtype, element)


op("view_as reshape_as", view=True)(lambda input, other: reshape(input, size(other)))


@op("flatten", view=True)
def flatten(input: Value, start_dim: Any = 0, end_dim: Any = -1) -> Value:
    shape, first, last = size(input), input.axis(start_dim), input.axis(end_dim) + 1
    return reshape(input, [*shape[:first], math.prod(shape[first:last]), *shape[last:]])


@op("unflatten", view=True)
def unflatten(input: Value, dim: Any, sizes: Any) -> Value:
    shape, axis = size(input), input.axis(dim)
    return reshape(input, [*shape[:axis], *sizes, *shape[axis + 1 :]])


@op("unsqueeze", view=True)
def unsqueeze(input: Value, dim: Any) -> Value:
    axis = input.axis(dim, extra=1)
    shape = [*input.shape[:axis], const(1), *input.shape[axis:]]
    return Value(shape, input.dtype, lambda index: input.at(replaced(index, axis)))


@op("squeeze", view=True)
def squeeze(input: Value, dim: Any = None) -> Value:
    axes = range(input.rank) if dim is None else [input.axis(d) for d in listed((dim,))]
    kept = [n for n, s in enumerate(input.shape) if n not in axes or not sizes.equate(s, const(1))]

    def element(index: Index) -> Node:
        given = dict(zip(kept, index, strict=True))
        return input.at([given.get(axis, const(0)) for axis in range(input.rank)])

    return Value([input.shape[n] for n in kept], input.dtype, element)


@op("expand broadcast_to", view=True)
def expand(input: Value, *given: Any, size: Any = None) -> Value:
    shape = [node_of(extent) for extent in size or listed(given)]
    for axis in range(-min(input.rank, len(shape)), 0):
        if sizes.example(shape[axis]) == -1:
            sizes.specialize(shape[axis])
            shape[axis] = input.shape[axis]
    result = broadcast([input.shape, shape])
    if [sizes.example(s) for s in result] != [sizes.example(s) for s in shape]:
        raise mistake(f"a tensor of shape {input} can't expand to that shape")
    return Value(result, input.dtype, input.broadcast_at)


op("expand_as", view=True)(lambda input, other: expand(input, size(other)))


@op("repeat tile")
def repeat(input: Value, *given: Any, dims: Any = None) -> Value:
    counts = [sizes.as_size(node_of(count)) for count in dims or listed(given)]
    counts = [const(1)] * (input.rank - len(counts)) + counts
    old = [const(1)] * (len(counts) - input.rank) + list(input.shape)

    def element(index: Index) -> Node:
        own = zip(index, old, counts, strict=True)
        return input.broadcast_at(
            tuple(i if n is const(1) else integers.mod(i, resolve(s)) for i, s, n in own)
        )

    return Value(list(map(integers.mul, old, counts)), input.dtype, element)


@op("repeat_interleave")
def repeat_interleave(
    input: Value, repeats: Any, dim: Any = None, *, output_size: Any = None
) -> Value:
    if isinstance(repeats, Value):
        raise refusal("the result's size would depend on a tensor's contents; pass a number")
    source = flatten(input) if dim is None else input
    axis, count = source.axis(dim or 0), sizes.as_size(node_of(repeats))
    if output_size is not None and output_size != size(source, axis) * repeats:
        raise mistake("output_size isn't the size of the result")
    return Value(
        replaced(source.shape, axis, integers.mul(source.shape[axis], count)),
        source.dtype,
        lambda i: source.at(replaced(i, axis, integers.floordiv(i[axis], resolve(count)))),
    )


@op("flip")
def flip(input: Value, *given: Any, dims: Any = None) -> Value:
    axes = [input.axis(dim) for dim in dims or listed(given)]

    def element(index: Index) -> Node:
        own = enumerate(zip(index, input.shape, strict=True))
        return input.at(
            [integers.sub(integers.sub(s, 1), i) if n in axes else i for n, (i, s) in own]
        )

    return Value(input.shape, input.dtype, element)


@op("cat concat concatenate")
def cat(tensors: Sequence[Value], dim: Any = 0) -> Value:
    first, dtype = tensors[0], promoted(tensors)
    axis, pieces = first.axis(dim), [cast(tensor, dtype) for tensor in tensors]
    edges = [const(0)]
    for piece in pieces:
        others = zip(replaced(first.shape, axis), replaced(piece.shape, axis), strict=False)
        if piece.rank != first.rank or not all(sizes.equate(*pair) for pair in others):
            raise mistake(f"the shapes {first} and {piece} differ outside dimension {axis}")
        edges.append(integers.add(edges[-1], piece.shape[axis]))

    def element(index: Index) -> Node:
        starts = [resolve(edge) for edge in edges]
        elements = [
            piece.at(replaced(index, axis, integers.sub(index[axis], start)))
            for piece, start in zip(pieces, starts, strict=False)
        ]
        return concat(index[axis], starts[1:], elements)

    return Value(replaced(first.shape, axis, edges[-1]), dtype, element)


@op("stack")
def stack(tensors: Sequence[Value], dim: Any = 0) -> Value:
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)
