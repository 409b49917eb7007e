"""The attention function. It runs in each layer, so it only picks a call and makes it."""

from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc.torch import flash_attn_func, flash_attn_with_kvcache, scaled_dot_product_attention
from attnc.torch._eager.prepared import autocast
from attnc.transformers import _mods
from attnc.transformers._mask import FEW_QUERIES, Mask
from attnc.transformers._options import check_options
from attnc.transformers._selection import Selection
from attnc.transformers._sparse import as_lists, attend_to_lists, gathering_pays
from attnc.transformers._terms import NO_WINDOW

_HALVES = torch.float16, torch.bfloat16
_WIDEST_HEAD = 512


def in_halves(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    if query.dtype not in _HALVES:
        raise UnsupportedError(
            f"this model's attention is in {query.dtype}; load it with dtype=torch.bfloat16 or "
            "torch.float16, or run it under torch.autocast"
        )
    return query, key, value


def _given_by_user(table: Any, scores: tuple[int, ...]) -> tuple[Mask, _mods.Mod | None]:
    """A dense mask and its score function. As in eager attention, it alone says what is visible."""
    if not isinstance(table, Tensor):
        raise UnsupportedError(
            f"attention_mask is a {type(table).__name__}; pass a tensor of [batch, keys], or one "
            "of [batch, heads, queries, keys]"
        )
    shape = scores[0], 1, scores[2], scores[3]
    if table.dtype != torch.bool:
        return Mask(shape, settles_window=True), _mods.added("attention_mask", table, scores)
    visible = _mods.looked_up("attention_mask", table, scores)
    return Mask(shape, settles_window=True, custom=visible), None


def _has_window(module: object) -> bool:
    """A layer passes its own window on for FlashAttention. In eager attention, the mask decides."""
    return any(hasattr(x, "sliding_window") for x in (module, getattr(module, "config", None)))


def _trains(*inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in inputs if isinstance(x, Tensor))


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    score_mod: _mods.Mod | None,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
    deterministic: bool,
    trains: bool,
    with_lse: bool,
) -> Any:
    """Makes the cheapest call that applies it all. `with_lse` gives a tuple, with that second."""
    queries, keys = query.shape[2], key.shape[2]
    cached = mask.lengths is not None or (queries <= FEW_QUERIES and queries < keys)
    if cached and not (dropout or trains):
        left_pads = mask.left_pads if score_mod is None else None  # they would shift its keys
        return flash_attn_with_kvcache(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            cache_seqlens=mask.lengths,
            cache_leftpad=left_pads,
            softmax_scale=scale,
            causal=mask.causal,
            window_size=mask.window,
            softcap=softcap,
            return_softmax_lse=with_lse,
            sinks=sinks,
            score_mod=score_mod,
            mask_mod=mask.mod if left_pads is None else None,
        )

    if mask.used is not None or mask.lengths is not None:
        keys = mask.keys_in_use()
        key, value = key[:, :, :keys], value[:, :, :keys]
    plain = mask.mod is None and score_mod is None and sinks is None and mask.window == NO_WINDOW
    if (
        plain
        and not (softcap or deterministic or with_lse)
        and (queries == keys or not mask.causal)
    ):
        out = scaled_dot_product_attention(
            query, key, value, None, dropout, mask.causal, scale, enable_gqa=True
        )
        return out.transpose(1, 2).contiguous()
    return flash_attn_func(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        dropout,
        softmax_scale=scale,
        causal=mask.causal,
        window_size=mask.window,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=with_lse,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask.mod,
    )


def _selected(
    selection: Selection, query: Tensor, key: Tensor
) -> tuple[Mask | Tensor, Tensor | None]:
    """The mask and the lists to apply. Where a mask is quicker, the model builds it after all."""
    if selection.built is not None:
        return selection.built, None
    batch, _, queries, keys = selection.shape
    if gathering_pays(selection.lists, query, key):
        return Mask((batch, 1, queries, keys), settles_window=True), selection.lists
    visible = _mods.by_group(selection.booleans(), query.shape[1])
    return Mask((batch, 1, queries, keys), settles_window=True, custom=visible), None


def _one_sink(s_aux: Tensor | None, sinks: Tensor | None, heads: int) -> Tensor | None:
    """For a head's sink and a query's own."""
    if s_aux is None:
        return sinks
    if s_aux.shape != (heads,):
        raise InvalidArgumentError(f"s_aux is {list(s_aux.shape)}; it must be [{heads}]")
    return s_aux[:, None, None] if sinks is None else sinks.logaddexp(s_aux[:, None, None])


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """For a sink of each query's own. The kernels take only one for each head."""
    return (out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(out.dtype).contiguous()


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Selection | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    deterministic: bool | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """For `transformers.AttentionInterface`.

    It takes [batch, heads, length, size], and gives a contiguous [batch, length, heads, size] and
    no weights.

    Raises:
        attnc.UnsupportedError: for an option that it can't apply.
    """
    if isinstance(attention_mask, Selection):  # it has the tokens of those blocks
        options.pop("block_indices", None)
    check_options(options)
    query, key, value = in_halves(query, key, value)
    batch, heads, queries, _ = query.shape
    key_batch, _, keys, size = value.shape
    if size > _WIDEST_HEAD:
        raise UnsupportedError(
            f"{type(module).__name__} has heads of size {size}, and attnc takes up to "
            f"{_WIDEST_HEAD}; give that part of the model another attn_implementation"
        )
    if batch == 1 != key_batch:  # learned queries, as in a pooling head
        batch, query = key_batch, query.expand(key_batch, -1, -1, -1)
    scores = batch, heads, queries, keys
    if sinks is not None and sinks.shape != (batch, heads, queries, 1):
        raise InvalidArgumentError(
            f"sinks is {list(sinks.shape)}; it must be {[batch, heads, queries, 1]}, with one for "
            "each query"
        )

    score_mod = None
    if isinstance(attention_mask, Selection):
        attention_mask, indices = _selected(attention_mask, query, key)
    if isinstance(attention_mask, Mask) and attention_mask.written():
        attention_mask = attention_mask.dense()
    if isinstance(attention_mask, Mask):
        mask = attention_mask
        mask.check(batch, queries, keys)
    elif attention_mask is None:  # `module.is_causal` means nothing to eager attention
        mask = Mask((batch, 1, queries, keys), causal=bool(is_causal))
    else:
        mask, score_mod = _given_by_user(attention_mask, scores)
    if sliding_window is not None and not mask.settles_window and not _has_window(module):
        mask = mask.windowed(sliding_window)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = mask.packed(cu_seq_lens_q, cu_seq_lens_k, query, keys)
    if position_bias is not None:
        score_mod = _mods.composed(score_mod, _mods.added("position_bias", position_bias, scores))
    if indices is not None:
        chosen = as_lists(indices, scores), mask, score_mod, scaling, softcap or 0.0
        sink = _one_sink(s_aux, sinks, heads)
        return attend_to_lists(query, key, value, *chosen, sink, dropout, bool(deterministic)), None

    trains = _trains(query, key, value, s_aux, sinks, position_bias, attention_mask)
    settings = scaling, softcap or 0.0, s_aux, dropout, bool(deterministic), trains
    results = _run(query, key, value, mask, score_mod, *settings, sinks is not None)
    return results if sinks is None else _with_sinks(results[0], results[1], sinks), None
