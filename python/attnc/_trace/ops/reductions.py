"""Sums, extremes, softmax and top-k."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnc._trace import algebra, integers, sizes
from attnc._trace.nodes import Node, const, intern, refusal, variable
from attnc._trace.numbers import node_of, number
from attnc._trace.ops import elementwise, layout
from attnc._trace.ops.layout import replaced
from attnc._trace.ops.registry import listed, op
from attnc._trace.values import Index, Value, cast, mistake


class Found(NamedTuple):
    """What max, topk and their like give."""

    values: Value
    indices: Value


def _refuse_indices(_: Index) -> Node:
    raise refusal(
        "its indices can't be fused; compare with its values, as in "
        "`s < s.topk(k).values[..., -1:]`, or choose the indices outside the function"
    )


def _found(values: Value) -> Found:
    return Found(values, Value(values.shape, torch.int64, _refuse_indices))


class TopIndices(Value):
    """The indices of `topk`. Only `scatter` can use them."""

    def __init__(self, source: Value, along: int, values: Value) -> None:
        super().__init__(values.shape, torch.int64, _refuse_indices)
        self.source, self.along, self.values = source, along, values


def _axes(input: Value, dim: Any) -> list[int]:
    if dim is None or dim == ():
        return list(range(input.rank))
    return sorted({input.axis(d) for d in listed((dim,))}) if input.rank else []


def _along(
    input: Value, axis: int, formula: Callable[[Index, Node, Node], Node], size: Node
) -> Value:
    """`formula` gets the result's index, a variable along the axis, and the element there."""
    name = variable(input.shape[axis]).attr

    def element(index: Index) -> Node:
        var = variable(input.shape[axis], name)
        return formula(index, var, input.at(replaced(index, axis, var)))

    return Value(replaced(input.shape, axis, size), input.dtype, element)


def _reduce(name: str, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    axes = _axes(input, dim)
    for axis in reversed(axes):
        input = _along(input, axis, lambda _, var, x: algebra.reduce(name, var, x), const(1))
    return input if keepdim else layout.squeeze(input, axes)


@op("sum")
def total(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    natural = input.dtype if input.dtype.is_floating_point else torch.int64
    return _reduce("sum", cast(input, dtype or natural), dim, keepdim)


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
    correction: Any = None,
) -> Value:
    centred = elementwise.sub(input, mean(input, dim, keepdim=True))
    count = math.prod(number(input.shape[axis]) for axis in _axes(input, dim))
    squares = total(elementwise.mul(centred, centred), dim, keepdim)
    return elementwise.div(squares, count - (int(unbiased) if correction is None else correction))


op("std")(lambda *args, **options: elementwise.function("sqrt", variance(*args, **options)))


@op("amax")
def amax(input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _reduce("any" if input.dtype == torch.bool else "amax", input, dim, keepdim)


@op("amin")
def amin(input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    flip = elementwise.logical_not if input.dtype == torch.bool else elementwise.neg
    return flip(amax(flip(input), dim, keepdim))


op("any")(lambda input, dim=None, keepdim=False: amax(cast(input, torch.bool), dim, keepdim))
op("all")(lambda input, dim=None, keepdim=False: amin(cast(input, torch.bool), dim, keepdim))
logsumexp = op("logsumexp")(functools.partial(_reduce, "logsumexp"))


def _extreme(
    largest: bool, input: Value, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Value | Found:
    if isinstance(dim, Value) or other is not None:
        return elementwise.arithmetic("max" if largest else "min", input, other or dim)
    values = (amax if largest else amin)(input, dim, keepdim)
    return values if dim is None else _found(values)


op("max")(functools.partial(_extreme, True))
op("min")(functools.partial(_extreme, False))


@op("norm")
def norm(
    input: Value,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Value:
    input = cast(input, dtype or input.dtype)
    p = 2 if p in (None, "fro") else p
    if p == math.inf:
        return amax(elementwise.absolute(input), dim, keepdim)
    if isinstance(p, str) or p <= 0:
        raise refusal(f"a norm of order {p} is not supported")
    powers = elementwise.power(input if p == 2 else elementwise.absolute(input), p)
    return elementwise.power(total(powers, dim, keepdim), 1 / p)


op("vector_norm")(lambda x, ord=2, *args, **options: norm(x, ord, *args, **options))


@op("softmax")
def softmax(input: Value, dim: Any, dtype: Any = None, _stacklevel: int = 0) -> Value:
    scores = cast(input, dtype or input.dtype)
    if dim is None or not scores.dtype.is_floating_point:
        raise mistake("needs floats, and a dimension")
    axis = scores.axis(dim)
    return _along(
        scores, axis, lambda i, var, x: algebra.softmax(scores.at(i), var, x), scores.shape[axis]
    )


@op("log_softmax")
def log_softmax(input: Value, dim: Any, dtype: Any = None, _stacklevel: int = 0) -> Value:
    scores = cast(input, dtype or input.dtype)
    return elementwise.sub(scores, logsumexp(scores, dim, keepdim=True))


def _ranked(input: Value, axis: int, rank: Callable[[Node], Node], count: Node) -> Value:
    def element(index: Index, var: Node, x: Node) -> Node:
        return intern("kth", x.kind, (var, x, algebra.resolve(rank(index[axis]))))

    return _along(input, axis, element, count)


@op("topk")
def topk(input: Value, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Found:
    if not largest:
        return _found(elementwise.neg(topk(elementwise.neg(input), k, dim).values))
    axis, count = input.axis(dim), sizes.as_size(node_of(k))
    values = _ranked(input, axis, lambda n: integers.add(n, 1), count)
    return Found(values, TopIndices(input, axis, values))


@op("sort")
def sort(input: Value, dim: Any = -1, descending: bool = False, stable: bool = False) -> Found:
    values = topk(input, layout.size(input, dim), dim).values
    return _found(values if descending else layout.flip(values, dim))


@op("kthvalue")
def kthvalue(input: Value, k: Any, dim: Any = -1, keepdim: bool = False) -> Found:
    axis = input.axis(dim)
    rank = node_of(number(input.shape[axis]) - k + 1)
    values = _ranked(input, axis, lambda _: rank, const(1))
    return _found(values if keepdim else layout.squeeze(values, axis))
