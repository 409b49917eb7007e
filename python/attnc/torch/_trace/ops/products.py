"""Matrix products, however they are spelled."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from attnc._ir import algebra
from attnc._ir.narrowing import before_rounding
from attnc._ir.nodes import Node, const, current, intern, refusal, variable
from attnc.torch._trace.ops import elementwise, layout
from attnc.torch._trace.ops.registry import checked, listed, op
from attnc.torch._trace.ops.widened import widened_dot
from attnc.torch._trace.values import (
    HALVES,
    Index,
    Value,
    broadcast,
    mistake,
    promoted,
    written_cast,
)


def autocast(value: Value) -> Value:
    kind = current().device.type
    enabled = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    if enabled and value.dtype in (*HALVES, torch.float32):
        return written_cast(value, torch.get_autocast_dtype(kind))
    return value


def _contract(
    operands: Sequence[Value], labels: Sequence[Sequence[str]], kept: Sequence[str]
) -> Value:
    """Multiplies two tensors, and sums over the one label that isn't kept."""
    operands = [autocast(operand) for operand in operands]
    dtype = promoted(operands)
    if not dtype.is_floating_point:
        raise refusal(f"a product of {dtype} tensors is not supported")
    given: dict[str, list[list[Node]]] = {}
    for operand, own in zip(operands, labels, strict=True):
        for label, size in zip(own, operand.shape, strict=True):
            given.setdefault(label, []).append([size])
    extents = {label: broadcast(shapes)[0] for label, shapes in given.items()}
    [summed] = [label for label in extents if label not in kept]
    name = variable(extents[summed]).attr

    def element(index: Index) -> Node:
        var = variable(algebra.resolve(extents[summed]), name)
        at = dict(zip(kept, index, strict=True)) | {summed: var}
        factors = [
            algebra.convert(operand.broadcast_at(tuple(at[label] for label in own)), "float")
            for operand, own in zip(operands, labels, strict=True)
        ]
        rows = [
            next((at[x] for x in reversed(kept) if x in own and x not in other), const(0))
            for own, other in (labels, labels[::-1])
        ]
        if dtype not in HALVES:
            return widened_dot(var, factors[0], factors[1], rows, dtype)
        precision = intern("precision", "int", attr=dtype)
        a, b = (before_rounding(factor, dtype, lambda x: name in x.free) for factor in factors)
        return algebra.dot(var, a, b, rows, precision)

    return Value([extents[label] for label in kept], dtype, element)


@op("__matmul__ matmul bmm mm")
def matmul(input: Value, other: Value) -> Value:
    if input.rank == 1 or other.rank == 1:
        if other.rank == 1:
            return dot(input, other)
        return layout.squeeze(matmul(layout.unsqueeze(input, 0), other), -2)
    if min(input.rank, other.rank) == 0 or layout.size(input, -1) != layout.size(other, -2):
        raise mistake(f"can't multiply the shapes {input} and {other}")
    batch = [str(axis) for axis in range(max(input.rank, other.rank) - 2)]
    labels = [*batch, "i", "k"][-input.rank :], [*batch, "k", "j"][-other.rank :]
    return _contract((input, other), labels, [*batch, "i", "j"])


op("__rmatmul__")(lambda input, other: matmul(other, input))


@op("dot vecdot mv")
def dot(input: Value, other: Value, dim: Any = -1) -> Value:
    terms = elementwise.mul(input, other)
    return checked("sum", terms, dim, dtype=terms.dtype)


@op("outer")
def outer(input: Value, vec2: Value) -> Value:
    return elementwise.mul(layout.unsqueeze(input, 1), vec2)


@op("baddbmm")
def baddbmm(input: Value, batch1: Value, batch2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    product = elementwise.mul(matmul(batch1, batch2), alpha)
    return product if beta == 0 else checked("add", product, elementwise.mul(input, beta))


@op("linear")
def linear(*_: Any, **__: Any) -> Value:
    raise refusal("a projection is no part of attention; apply it outside the fused function")


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise mistake(f"'{term}' doesn't label a tensor with {rank} dimensions")
    return [*before, *(str(axis) for axis in range(-hidden, 0)), *after]


@op("einsum")
def einsum(equation: str, *given: Any) -> Value:
    operands: list[Value] = listed(given)
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(operands):
        raise mistake(f"'{equation}' doesn't have {len(operands)} operands")
    labels = [_labels(t, x.rank) for t, x in zip(left.split(","), operands, strict=True)]
    every = [label for own in labels for label in own]
    hidden = {label for label in every if label.startswith("-")}
    if not arrow:
        right = "..." + "".join(sorted(x for x in set(every) - hidden if every.count(x) == 1))
    kept = _labels(right, len(right.replace("...", "")) + len(hidden) * ("..." in right))
    if not set(kept) <= set(every) or any(len(set(own)) < len(own) for own in [*labels, kept]):
        raise refusal(f"'{equation}' repeats a label in one tensor, or has one in the result alone")
    summed = [label for label in dict.fromkeys(every) if label not in kept]
    one_sum = len(operands) == 2 and len(summed) == 1 and every.count(summed[0]) == 2
    if one_sum and any(every.count(label) == 1 for label in kept):
        return _contract(operands, labels, kept)
    aligned = []
    for operand, own in zip(operands, labels, strict=True):
        missing = [label for label in kept + summed if label not in own]
        for _ in missing:
            operand = layout.unsqueeze(operand, -1)
        aligned.append(layout.permute(operand, [(own + missing).index(x) for x in kept + summed]))
    result = functools.reduce(elementwise.mul, aligned)
    if summed and not result.dtype.is_floating_point and result.dtype != torch.int64:
        raise refusal(f"a sum of {result.dtype} products is not supported; cast to torch.int64")
    return checked("sum", result, list(range(len(kept), result.rank))) if summed else result
