"""Sums, extremes and softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnc._ir import algebra
from attnc._ir.narrowing import scores_before_rounding
from attnc._ir.nodes import Node, const, refusal, variable
from attnc.torch._trace.numbers import number
from attnc.torch._trace.ops import elementwise, layout
from attnc.torch._trace.ops.layout import replaced
from attnc.torch._trace.ops.registry import listed, op
from attnc.torch._trace.values import Index, Value, cast, mistake, unrounded_scores, written_cast


class Found(NamedTuple):
    """What max, topk and their like give."""

    values: Value
    indices: Value


def refuse_indices(_: Index) -> Node:
    raise refusal(
        "only the indices of the largest scores can be fused, as `s.topk(k).indices`; choose "
        "others outside the function"
    )


def found(values: Value) -> Found:
    return Found(values, Value(values.shape, torch.int64, refuse_indices))


def _axes(input: Value, dim: Any) -> list[int]:
    """None and an empty list both mean all."""
    if dim is None or not listed((dim,)):
        return list(range(input.rank))
    return sorted({input.axis(d) for d in listed((dim,))}) if input.rank else []


def along(
    input: Value, axis: int, formula: Callable[[Index, Node, Node], Node], size: Node
) -> Value:
    """`formula` gets the result's index, a variable along the axis, and the element there."""
    name = variable(input.shape[axis]).attr

    def element(index: Index) -> Node:
        var = variable(input.shape[axis], name)
        return formula(index, var, input.at(replaced(index, axis, var)))

    return Value(replaced(input.shape, axis, size), input.dtype, element)


def _reduce(name: str, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    axes, dtype = _axes(input, dim), input.dtype

    def reduced(_: Index, var: Node, term: Node) -> Node:
        return algebra.reduce(
            name, var, scores_before_rounding(term, dtype) if name in ("sum", "logsumexp") else term
        )

    for axis in reversed(axes):
        input = along(input, axis, reduced, const(1))
    return input if keepdim else layout.squeeze(input, axes)


@op("sum")
def total(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    terms = written_cast(input, dtype)
    if not dtype.is_floating_point:
        terms = cast(terms, torch.int64)
    return cast(_reduce("sum", terms, dim, keepdim), dtype)


@op("mean")
def mean(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    count = math.prod(number(input.shape[axis]) for axis in _axes(input, dim))
    return elementwise.div(total(input, dim, keepdim, dtype=dtype), count)


@op("var")
def variance(
    input: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    centred = elementwise.sub(input, mean(input, dim, keepdim=True))
    count = math.prod(number(input.shape[axis]) for axis in _axes(input, dim))
    squares = total(elementwise.mul(centred, centred), dim, keepdim)
    freedom = count - (int(unbiased) if correction is None else correction)
    return elementwise.div(squares, max(freedom, 0))


def _root(input: Value, degree: Any) -> Value:
    """With no slope at zero, as PyTorch's norms have none."""
    is_zero = elementwise.compare("eq", input, 0)
    return elementwise.where(is_zero, 0, elementwise.power(input, 1 / degree))


op("std")(lambda *args, **options: _root(variance(*args, **options), 2))


@op("amax")
def amax(input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _reduce("any" if input.dtype == torch.bool else "amax", input, dim, keepdim)


@op("amin")
def amin(input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    flip = elementwise.neg if input.dtype.is_floating_point else elementwise.invert
    return flip(amax(flip(input), dim, keepdim))


def _truth(
    reduce: Callable[..., Value], input: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    result = cast(input, torch.bool)
    if dim is None or listed((dim,)):
        result = reduce(result, dim, keepdim)
    return cast(result, torch.uint8) if input.dtype == torch.uint8 else result


op("any")(functools.partial(_truth, amax))
op("all")(functools.partial(_truth, amin))


@op("logsumexp")
def logsumexp(input: Value, dim: Any, keepdim: bool = False) -> Value:
    return _reduce("logsumexp", elementwise.as_float(input), dim, keepdim)


def _extreme(
    largest: bool, input: Value, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Value | Found:
    if isinstance(dim, Value) or other is not None:
        return elementwise.arithmetic("max" if largest else "min", input, other or dim)
    values = (amax if largest else amin)(input, dim, keepdim)
    return values if dim is None else found(values)


op("max")(functools.partial(_extreme, True))
op("min")(functools.partial(_extreme, False))


@op("vector_norm")
def vector_norm(
    x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    x = cast(x, dtype or x.dtype)
    if ord in (math.inf, -math.inf):
        return (amax if ord > 0 else amin)(elementwise.absolute(x), dim, keepdim)
    if isinstance(ord, str) or ord <= 0:
        raise refusal(f"a norm of order {ord} is not supported")
    powers = total(elementwise.power(x if ord == 2 else elementwise.absolute(x), ord), dim, keepdim)
    return powers if ord == 1 else _root(powers, ord)


@op("norm")
def norm(
    input: Value,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Value:
    if out is not None:
        raise refusal("can't be traced with out=; use its result")
    return vector_norm(input, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype)


@op("linalg_norm")
def matrix_or_vector_norm(
    input: Value, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    """With an order and two dimensions, it is a norm of matrices."""
    axes = [input.axis(d) for d in (range(input.rank) if dim is None else listed((dim,)))]
    if ord in (None, "fro") or len(axes) == 1:
        return norm(input, ord, dim, keepdim, dtype=dtype)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise refusal(f"a norm of order {ord} over {len(axes)} dimensions is not supported")
    summed, compared = axes if ord in (1, -1) else axes[::-1]
    sums = vector_norm(input, 1, summed, keepdim=True, dtype=dtype)
    result = (amax if ord > 0 else amin)(sums, compared, keepdim=True)
    return result if keepdim else layout.squeeze(result, axes)


@op("softmax")
def softmax(input: Value, dim: Any, dtype: Any = None, _stacklevel: int = 0) -> Value:
    scores = unrounded_scores(written_cast(unrounded_scores(input), dtype or input.dtype))
    if dim is None or not scores.dtype.is_floating_point:
        raise mistake("needs floats, and a dimension")
    if not scores.rank:
        return layout.squeeze(softmax(layout.unsqueeze(scores, 0), dim))
    axis = scores.axis(dim)
    return along(
        scores, axis, lambda i, var, x: algebra.softmax(scores.at(i), var, x), scores.shape[axis]
    )


@op("log_softmax")
def log_softmax(input: Value, dim: Any, dtype: Any = None, _stacklevel: int = 0) -> Value:
    scores = unrounded_scores(written_cast(unrounded_scores(input), dtype or input.dtype))
    return elementwise.sub(scores, logsumexp(scores, dim, keepdim=True))
