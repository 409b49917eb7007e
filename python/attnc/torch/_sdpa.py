"""scaled_dot_product_attention. All of it runs at each call, so it does little but one look-up."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc._handles import forgetters, length_class
from attnc.torch._eager import detours
from attnc.torch._eager.derivations import Derivations
from attnc.torch._eager.dropout import checked_share
from attnc.torch._eager.launcher import constant
from attnc.torch._eager.prepared import PreparedAttention, autocast, check_kinds

_MAX_PREPARED = 2048
_prepared: dict[tuple[object, ...], PreparedAttention] = {}
_derivations = Derivations(_prepared)
_similar = _derivations.bases
forgetters.extend((_prepared.clear, _similar.clear))
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def _prepare(
    inputs: tuple[Tensor, Tensor, Tensor], description: tuple[Any, ...]
) -> PreparedAttention:
    keys, values, similar = description[4], description[8], None
    if len(_prepared) >= _MAX_PREPARED:
        _prepared.clear()
    if len(keys) == len(values) == 4 and keys[2] == values[2]:
        sizes = keys[:2], keys[3], values[:2], values[3], length_class(keys[2])
        similar = sizes, description[:4], description[6:8], description[10:]
        if base := _similar.get(similar):
            return _derivations.add(description, base.for_keys(*inputs[1:]))
    dropout, causal, scale, grouped, return_lse, schedule = description[12:]
    _prepared[description] = prepared = PreparedAttention(
        inputs,
        dropout=dropout,
        causal=bool(causal),
        scale=scale,
        grouped=bool(grouped),
        return_lse=bool(return_lse),
        schedule=schedule,
    )
    if similar and not prepared.broadcasts:
        if len(_similar) >= _MAX_PREPARED:
            _similar.clear()
        _similar[similar] = prepared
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
        query: [..., heads, queries, size], float16 or bfloat16, with any strides.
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
    if attn_mask is not None:
        from attnc.torch._masked import masked_attention

        options = dropout_p, is_causal, scale, enable_gqa, return_lse, deterministic, schedule
        masked: Tensor = masked_attention((query, key, value), attn_mask, *options)
        return masked
    try:
        if _is_any_autocast_enabled():
            query, key, value = autocast(query), autocast(key), autocast(value)
        if query.is_neg() or key.is_neg() or value.is_neg():  # a sign that isn't in memory yet
            query, key, value = query.resolve_neg(), key.resolve_neg(), value.resolve_neg()
        trains = query.requires_grad or key.requires_grad or value.requires_grad
        trains = trains and torch.is_grad_enabled()
        # fmt: off
        description = (
            query.shape, query.stride(), query.dtype, query.device,
            key.shape, key.stride(), key.dtype, key.device,
            value.shape, value.stride(), value.dtype, value.device,
            dropout_p, is_causal, scale, enable_gqa, return_lse or trains, schedule,
        )
        # fmt: on
        prepared = _prepared.get(description)
    except (AttributeError, RuntimeError, TypeError):
        check_kinds(query, key, value)
        raise
    if prepared is None:
        prepared = _prepare((query, key, value), description)
    if trains:  # the backward pass reads the LSE
        out, lse = prepared.run_recorded(query, key, value, bool(deterministic))
        return (out, lse) if return_lse else out
    return prepared.run(query, key, value)
