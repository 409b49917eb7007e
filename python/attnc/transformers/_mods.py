"""Mask and score functions. They read tensors and numbers at each call, so each is traced once."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from attnc._errors import InvalidArgumentError

Mod = Callable[..., Any]


def both(first: Mod | None, second: Mod | None) -> Mod | None:
    if first is None or second is None:
        return second if first is None else first
    return lambda b, h, i, j: first(b, h, i, j) & second(b, h, i, j)


def composed(first: Mod | None, second: Mod) -> Mod:
    if first is None:
        return second
    return lambda s, b, h, i, j: second(first(s, b, h, i, j), b, h, i, j)


def shifted(mod: Mod, first_query: int | Tensor, first_key: int) -> Mod:
    return lambda b, h, i, j: mod(b, h, i + first_query, j + first_key)


def unpadded(keep: Tensor) -> Mod:
    return lambda b, h, i, j: keep[b, j]


def same_sequence(of_queries: Tensor, of_keys: Tensor) -> Mod:
    return lambda b, h, i, j: of_queries[b, i] == of_keys[b, j]


def looked_up(name: str, table: Tensor, scores: tuple[int, ...]) -> Mod:
    """An element of a table that broadcasts to the shape `scores`."""
    sizes = (1,) * (4 - table.ndim) + tuple(table.shape)
    if len(sizes) > 4 or any(n not in (1, full) for n, full in zip(sizes, scores, strict=True)):
        raise InvalidArgumentError(
            f"{name} is {list(table.shape)}; it must broadcast to the scores, which are "
            f"[batch, heads, queries, keys] = {list(scores)}"
        )
    table = table.view(sizes)
    by_b, by_h, by_i, by_j = (n > 1 for n in sizes)
    return lambda b, h, i, j: table[
        b if by_b else 0, h if by_h else 0, i if by_i else 0, j if by_j else 0
    ]


def by_group(table: Tensor, heads: int) -> Mod:
    """An element of a table that has one head for each group of `heads`."""
    group = heads // table.shape[1]
    return lambda b, h, i, j: table[b, h // group, i, j]


def one_at_a_time(mod: Mod) -> Mod:
    """Has a function of single indices, which ignores the head, take tensors of them."""

    def each(b: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Any:
        indices = (x.expand_as(j).flatten() for x in (b, b.new_zeros(()), i, j))
        with TransformGetItemToIndex():
            return torch.vmap(mod)(*indices).view(j.shape)

    return each


def added(name: str, table: Tensor, scores: tuple[int, ...]) -> Mod:
    """Transformers hides a key by adding its type's lowest number, which counts as -inf here."""
    if not table.is_floating_point():
        raise InvalidArgumentError(
            f"{name} is {table.dtype}; it must hold floats to add, or a mask's booleans"
        )
    element = looked_up(name, table, scores)
    lowest = max(torch.finfo(table.dtype).min, torch.finfo(torch.bfloat16).min)

    def add(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        bias = element(b, h, i, j).float()
        return torch.where(bias <= lowest, -math.inf, s + bias)

    return add
