"""scaled_dot_product_attention with an attn_mask or in float32, which goes through the tracer."""

import math
from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError
from attnc._handles import MAX_HEAD_SIZE
from attnc.torch._eager.prepared import check_scale, checked_operands, trains
from attnc.torch._trace import attentions, cache
from attnc.torch._trace.tracer import Call


def _checked(mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a torch.Tensor, not {type(mask).__name__}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InvalidArgumentError(f"attn_mask is {mask.dtype}; it must hold booleans or floats")
    if 0 in mask.stride()[:-2]:  # the kernel needn't examine an expanded mask's repeats
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-2])]
    return mask


def traced_attention(
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    return_lse: bool,
    deterministic: bool,
    schedule: str | None,
) -> Any:
    query, key, value = checked_operands(*operands)
    check_scale(scale)
    for name, size in ("head", query.shape[-1:]), ("value", value.shape[-1:]):
        if math.prod(size) > MAX_HEAD_SIZE:
            raise InvalidArgumentError(
                f"the {name} size is {size[0]}; it must be from 1 to {MAX_HEAD_SIZE}"
            )
    mask = None if mask is None else _checked(mask)
    heads_inside = query.ndim == 4 and query.stride(1) < query.stride(2)
    keeps_lse = bool(return_lse) or trains(query, key, value, query if mask is None else mask)
    args = (
        query,
        key,
        value,
        mask,
        dropout or 0.0,
        bool(causal),
        scale,
        bool(grouped),
        heads_inside,
        keeps_lse,
    )
    call = Call(attentions.scaled_dot_product_attention, args, ())
    results = cache.run("attn_mask", call, schedule, deterministic)
    return results[0] if keeps_lse and not return_lse else results
