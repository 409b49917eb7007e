"""Brings tensors of any rank to the kernels' [batch, heads, length, size], without copying."""

import itertools
import math
from collections.abc import Sequence

from attnc._errors import InvalidArgumentError
from attnc._handles import Layout


def compact(shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
    """A layout with no gaps. `order` lists the dimensions, the outermost first."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return Layout(tuple(shape), tuple(strides))


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """The shape that all broadcast to, if there is one."""
    result = []
    for dim in range(-max(map(len, shapes)), 0):
        sizes = {shape[dim] for shape in shapes if len(shape) >= -dim} - {1}
        if len(sizes) > 1:
            return None
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def expanded(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """`layout`, broadcast to `shape`."""
    extra = len(shape) - len(layout.shape)
    kept = zip(layout.shape, layout.strides, shape[extra:], strict=True)
    return Layout(shape, (0,) * extra + tuple(s if old == new else 0 for old, s, new in kept))


def with_one_batch(layout: Layout, inner: int = 3) -> Layout | None:
    """Merges all but the last `inner` dimensions into one, if a single stride steps over them."""
    shape, strides = expanded(layout, (1,) * (inner + 1 - len(layout.shape)) + layout.shape)
    batch = [(n, s) for n, s in zip(shape[:-inner], strides[:-inner], strict=True) if n != 1]
    for (_, outer), (size, stride) in itertools.pairwise(batch):
        if outer != size * stride and 0 not in shape:
            return None
    return Layout(
        (math.prod(shape[:-inner]), *shape[-inner:]),
        (batch[-1][1] if batch else 0, *strides[-inner:]),
    )


def output_layout(query: Layout, shape: tuple[int, ...]) -> Layout:
    """Orders the dimensions as a dense `query` does, so that a caller's transpose back is free."""
    last = len(shape) - 1
    if query.shape[:-1] == shape[:-1]:
        order = [*sorted(range(last), key=lambda dim: -query.strides[dim]), last]
        pairs = zip(query.shape, query.strides, compact(query.shape, order).strides, strict=True)
        like_query = compact(shape, order)
        if all(n == 1 or given == dense for n, given, dense in pairs) and with_one_batch(
            like_query
        ):
            return like_query
    return compact(shape)


def attention_shapes(
    query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...], grouped: bool
) -> list[tuple[int, ...]]:
    """The three shapes after broadcasting. Grouped heads keep their own counts."""
    shapes = query, key, value

    def refusal(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"query is {list(query)}, key {list(key)} and value {list(value)}: {reason}"
        )

    inner = 3 if grouped else 2
    if min(map(len, shapes)) < inner:
        raise refusal(f"each must be [..., {'heads, ' if grouped else ''}length, size]")
    if query[-1] != key[-1]:
        raise refusal("query and key must have the same last dimension")
    if 0 in (query[-1], value[-1]):
        raise refusal("the last dimensions must not be empty")
    if key[-2] != value[-2]:
        raise refusal("key and value must have the same length")
    if grouped and any(n != query[-3] and (n == 0 or query[-3] % n) for n in (key[-3], value[-3])):
        raise refusal("the heads of key and of value must divide the heads of query")
    leading = broadcast_shape([shape[:-inner] for shape in shapes])
    if leading is None:
        advice = "" if grouped else "; for grouped heads, pass enable_gqa=True"
        raise refusal(f"their leading dimensions don't broadcast{advice}")
    if grouped and query[-3] == 0:
        return [(*leading, 0, *shape[-2:]) for shape in shapes]
    return [leading + shape[-inner:] for shape in shapes]
