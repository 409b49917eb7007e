"""scaled_dot_product_attention. All of it runs at each call, so it does little but one look-up."""

from operator import itemgetter
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc._handles import length_class
from attnc.torch._eager import calls, detours
from attnc.torch._eager.dropout import checked_share
from attnc.torch._eager.launcher import are_transforms_active, constant
from attnc.torch._eager.prepared import PreparedAttention, autocast, check_kinds

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


class _Description(NamedTuple):
    """All that a prepared call depends on. A warm call makes a plain tuple, which is quicker."""

    query_shape: torch.Size
    query_strides: tuple[int, ...]
    query_dtype: torch.dtype
    query_device: torch.device
    key_shape: torch.Size
    key_strides: tuple[int, ...]
    key_dtype: torch.dtype
    key_device: torch.device
    value_shape: torch.Size
    value_strides: tuple[int, ...]
    value_dtype: torch.dtype
    value_device: torch.device
    dropout: float
    causal: object
    scale: float | None
    grouped: object
    return_lse: object
    schedule: str | None


_GROWING = "key_shape", "key_strides", "value_shape", "value_strides"
_steady_fields = itemgetter(*(n for n, x in enumerate(_Description._fields) if x not in _GROWING))


def _prepare(
    query: Tensor, key: Tensor, value: Tensor, description: tuple[Any, ...]
) -> PreparedAttention:
    keys, values, similar = key.shape, value.shape, None
    if len(keys) == len(values) == 4 and keys[2] == values[2]:
        sizes = keys[:2], keys[3], values[:2], values[3], length_class(keys[2])
        similar = sizes, _steady_fields(description)
        if base := calls.find_base(similar):
            derived: PreparedAttention = base.for_keys(key, value)
            calls.add_derived(description, derived)
            return derived
    call = _Description(*description)
    prepared = PreparedAttention(
        (query, key, value),
        dropout=call.dropout,
        causal=bool(call.causal),
        scale=call.scale,
        grouped=bool(call.grouped),
        return_lse=bool(call.return_lse),
        schedule=call.schedule,
    )
    calls.add(description, prepared, None if prepared.broadcasts else similar)
    return prepared


@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: Literal[False] = False,
    deterministic: bool = False,
    schedule: str | None = None,
) -> Tensor: ...


@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: Literal[True],
    deterministic: bool = False,
    schedule: str | None = None,
) -> tuple[Tensor, Tensor]: ...


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: bool = False,
    deterministic: bool = False,
    schedule: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * query @ key.mT) @ value, as torch.nn.functional's function of this name.

    Args:
        query: [..., heads, queries, size], float16, bfloat16 or float32, with any strides.
        key: [..., heads, keys, size]. Leading dimensions broadcast.
        value: [..., heads, keys, value size].
        attn_mask: broadcasts to the scores. True marks those that are visible; floats are added.
        dropout_p: the share of the weights to drop. It follows `torch.manual_seed`.
        is_causal: query i sees keys 0 to i.
        scale: by default, 1 / sqrt(size).
        enable_gqa: key and value may have fewer heads, each shared by consecutive query heads.
        return_lse: also return each row's log-sum-exp, as float32 [..., heads, queries].
        deterministic: sum the gradients in a fixed order, so that they repeat bit for bit.
        schedule: fields of the kernel's schedule to fix, such as "blockM=128,blockN=64".

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    plain = type(query) is type(key) is type(value) is Tensor
    if is_dynamo_compiling() or not plain or not (attn_mask is None or type(attn_mask) is Tensor):
        named = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        named |= {"enable_gqa": enable_gqa, "return_lse": return_lse}
        more = {"deterministic": deterministic, "schedule": schedule}
        args = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        result: Tensor | None = detours.rerouted(
            "sdpa", scaled_dot_product_attention, args, named | more
        )
        if result is not None:
            return result
    if dropout_p:
        dropout_p = checked_share(dropout_p)
    if scale is not None:
        scale = constant("scale", scale)
    if attn_mask is not None or getattr(query, "dtype", None) is torch.float32:
        from attnc.torch._traced_sdpa import traced_attention

        options = dropout_p, is_causal, scale, enable_gqa, return_lse, deterministic, schedule
        if attn_mask is not None or autocast(query) is query:
            traced: Tensor = traced_attention((query, key, value), attn_mask, *options)
            return traced
    try:
        if _is_any_autocast_enabled():
            query, key, value = autocast(query), autocast(key), autocast(value)
        if query.is_neg() or key.is_neg() or value.is_neg():  # a sign that isn't in memory yet
            query, key, value = query.resolve_neg(), key.resolve_neg(), value.resolve_neg()
        trains = query.requires_grad or key.requires_grad or value.requires_grad
        trains = (trains and torch.is_grad_enabled()) or are_transforms_active()
        # fmt: off
        description = (
            query.shape, query.stride(), query.dtype, query.device,
            key.shape, key.stride(), key.dtype, key.device,
            value.shape, value.stride(), value.dtype, value.device,
            dropout_p, is_causal, scale, enable_gqa, return_lse or trains, schedule,
        )
        # fmt: on
        prepared: PreparedAttention | None = calls.find(description)
    except (AttributeError, RuntimeError, TypeError):
        check_kinds(query, key, value)
        raise
    if prepared is None:
        prepared = _prepare(query, key, value, description)
    if trains:  # the backward pass reads the LSE
        out, lse = prepared.run_recorded(query, key, value, bool(deterministic))
        return (out, lse) if return_lse else out
    return prepared.run(query, key, value)
