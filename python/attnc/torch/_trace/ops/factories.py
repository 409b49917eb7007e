"""Tensors made from nothing. They take no memory, so where they are placed doesn't matter."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from attnc._ir import integers, sizes
from attnc._ir.algebra import apply
from attnc._ir.nodes import const, refusal
from attnc.torch._trace.numbers import concrete, node_of
from attnc.torch._trace.ops import elementwise, layout
from attnc.torch._trace.ops.registry import check_placement, listed, op
from attnc.torch._trace.values import HALVES, Value, as_value, cast, mistake, promoted, written_cast


@op("full")
def full(size: Any, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Value:
    check_placement(placement)
    dtype = dtype or as_value(fill_value).dtype
    fill_value = cast(fill_value, torch.int64) if dtype == torch.uint8 else fill_value
    element = written_cast(fill_value, dtype)
    shape = [sizes.as_size(node_of(extent)) for extent in size]
    return Value(shape, element.dtype, lambda _: element.at(()))


@op("full_like")
def full_like(input: Value, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Value:
    return full(layout.size(input), fill_value, dtype=dtype or input.dtype, **placement)


@op("new_full")
def new_full(
    input: Value, size: Any, fill_value: Any, *, dtype: Any = None, **placement: Any
) -> Value:
    return full(size, fill_value, dtype=dtype or input.dtype, **placement)


def _filled(value: float, *given: Any, size: Any = None, **options: Any) -> Value:
    return full(listed(given) if size is None else size, value, **options)


def _new_filled(value: float, input: Value, *given: Any, dtype: Any = None, **rest: Any) -> Value:
    return _filled(value, *given, dtype=dtype or input.dtype, **rest)


for _name, _value in ("ones", 1.0), ("zeros", 0.0), ("empty", 0.0):
    op(_name)(functools.partial(_filled, _value))
    op(f"new_{_name}")(functools.partial(_new_filled, _value))
    op(f"{_name}_like")(functools.partial(full_like, fill_value=_value))
op("fill")(lambda input, value: full_like(input, value))
op("zero")(functools.partial(full_like, fill_value=0))
op("scalar_tensor")(
    lambda s, dtype=None, **placement: full(
        (), s, dtype=dtype or torch.get_default_dtype(), **placement
    )
)


@op("arange")
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, **placement: Any
) -> Value:
    check_placement(placement)
    if end is None:
        start, end = 0, start
    if step == 0 or (end < start if step > 0 else end > start):
        raise mistake("the step doesn't lead from the start to the end")
    natural = promoted((start, end, step))
    if natural.is_floating_point and dtype and not dtype.is_floating_point:
        if any(concrete(x) % 1 for x in (start, end, step)):
            raise refusal(f"needs whole numbers for {dtype}")
        return arange(*(int(concrete(x)) for x in (start, end, step)), dtype=dtype)
    if natural.is_floating_point:
        count = const(math.ceil(concrete((end - start) / step)))
    else:
        stride = concrete(step)
        span = node_of(end - start if stride > 0 else start - end)
        count = integers.floordiv(integers.add(span, abs(stride) - 1), abs(stride))
    positions = Value([sizes.as_size(count)], torch.int64, lambda index: index[0])
    wide = cast(positions, torch.float32) if natural in HALVES else positions
    return written_cast(elementwise.add(elementwise.mul(wide, step), start), dtype or natural)


def _triangle(lower: bool, input: Value, diagonal: Any = 0) -> Value:
    offset = node_of(diagonal)

    def kept(index: Any) -> Any:
        edge = integers.add(index[0], offset)
        return apply("le", index[1], edge) if lower else apply("le", edge, index[1])

    if input.rank < 2:
        raise mistake(f"needs a matrix, not a tensor of shape {input}")
    inside = Value(input.shape[-2:], torch.bool, kept)
    if input.dtype == torch.bool:
        return elementwise.logical("and", inside, input)
    return elementwise.where(inside, input, 0)


tril = op("tril")(functools.partial(_triangle, True))
op("triu")(functools.partial(_triangle, False))


def is_causal_bias(item: object) -> bool:
    """Whether it is from torch.nn.attention.bias: a tensor whose memory means nothing."""
    module = sys.modules.get("torch.nn.attention.bias")
    return isinstance(item, getattr(module, "CausalBias", ()))


def causal_bias(member: Callable[[str], Any]) -> Value:
    """The mask that a CausalBias with these members stands for."""
    rows, columns = member("seq_len_q"), member("seq_len_kv")
    diagonal = columns - rows if member("variant").name == "LOWER_RIGHT" else 0
    return tril(full((rows, columns), True), diagonal)


@op("fill_diagonal")
def fill_diagonal(input: Value, fill_value: Any) -> Value:
    if input.rank != 2:
        raise refusal("is supported for matrices only; use masked_fill")
    return elementwise.masked_fill(input, eye(*layout.size(input), dtype=torch.bool), fill_value)


@op("meshgrid")
def meshgrid(*given: Any, indexing: str | None = None) -> tuple[Value, ...]:
    tensors = listed(given)
    shape = [layout.size(tensor).numel() for tensor in tensors]
    grids = [
        layout.expand(layout.reshape(tensor, [-1] + [1] * (len(shape) - 1 - n)), shape)
        for n, tensor in enumerate(tensors)
    ]
    swapped = indexing == "xy" and len(grids) > 1
    return tuple(layout.transpose(grid, 0, 1) if swapped else grid for grid in grids)


@op("eye")
def eye(n: Any, m: Any = None, *, dtype: Any = None, **placement: Any) -> Value:
    check_placement(placement)
    shape = [sizes.as_size(node_of(size)) for size in (n, n if m is None else m)]
    diagonal = Value(shape, torch.bool, lambda index: apply("eq", *index))
    return cast(diagonal, dtype or torch.get_default_dtype())
