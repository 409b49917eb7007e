"""FlashAttention-3's functions, run by attnc.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and, without a cache, `num_splits` tune
FlashAttention-3's own schedule and leave its results alone. attnc chooses a schedule itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError
from attnc.torch import _flash, _kvcache
from attnc.torch._eager.arguments import NO_WINDOW, Window, expect
from attnc.torch._merge import merge_attention, rounded_into
from attnc.torch._provided.conventions import forward_only, window_of
from attnc.torch._provided.latent import are_adjacent, as_latent, joined
from attnc.torch._provided.rotary import positions_of, rotated_at, split_qkv

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def _applied(qkv: tuple[Tensor, Tensor, Tensor], descales: _Descales) -> _Descales:
    """Only codes are scaled. Engines pass a layer's scales beside 16-bit tensors too."""
    q, k, v = (scale if _holds_codes(x) else None for x, scale in zip(qkv, descales, strict=True))
    return q, k, v


def _holds_codes(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype.itemsize == 1


def _scores(
    scale: float | None, causal: bool, window: Window, chunk: int, cap: float, descales: _Descales
) -> dict[str, Any]:
    """The options that all the functions share, under attnc's names."""
    return {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": window_of(window),
        "attention_chunk": chunk,
        "softcap": cap,
        "q_descale": descales[0],
        "k_descale": descales[1],
        "v_descale": descales[2],
    }


def _attend(
    function: Callable[..., Any], qkv: tuple[Tensor, ...], qv: Tensor | None, descales: _Descales
) -> Any:
    """Gives the output, or a pair of that and the LSE."""

    def call() -> Any:
        results = function(
            *(qkv if qv is None else as_latent(qkv[0], qkv[1], qkv[2], qv, descales))
        )
        return results[:2] if isinstance(results, tuple) else results

    if qv is None and not any(_holds_codes(x) for x in qkv):
        return call()
    return forward_only("a call with qv or FP8", call, (*qkv, qv))


def _packed(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of [batch, length, heads, size], and their offsets."""
    expect("a tensor without offsets", x, ["batch", "length", "heads", "size"], [x.dtype])
    starts = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
    return x.flatten(0, 1), starts * x.shape[1]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As attnc's. `qv` adds qv v^T to the products, and `return_attn_probs` gives (out, lse)."""
    descales = _applied((q, k, v), (q_descale, k_descale, v_descale))
    function = functools.partial(
        _flash.flash_attn_func,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
        **_scores(softmax_scale, causal, window_size, attention_chunk, softcap, descales),
    )
    return _attend(function, (q, k, v), qv, descales)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """On [batch, length, 3, heads, size], or [batch, length, num_heads_q + 2 kv heads, size]."""
    q, k, v = split_qkv(qkv, num_heads_q)
    options = None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    hints = 1, None, deterministic, sm_margin
    return flash_attn_func(q, k, v, softmax_scale, causal, *options, *hints, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on packed sequences. A side with no offsets is [batch, length, ...]."""
    batches = q.shape[:2] if cu_seqlens_q is None else None
    longest_q = q.shape[-3] if max_seqlen_q is None else max_seqlen_q
    longest_k = k.shape[-3] if max_seqlen_k is None else max_seqlen_k
    if cu_seqlens_q is None:
        (q, cu_seqlens_q), qv = _packed(q), None if qv is None else _packed(qv)[0]
    if cu_seqlens_k is None:
        (k, cu_seqlens_k), v = _packed(k), _packed(v)[0]
    descales = _applied((q, k, v), (q_descale, k_descale, v_descale))
    function = functools.partial(
        _flash.flash_attn_varlen_func,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=longest_q,
        max_seqlen_k=longest_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
        **_scores(softmax_scale, causal, window_size, attention_chunk, softcap, descales),
    )
    results = _attend(function, (q, k, v), qv, descales)
    if batches is None:
        return results
    if not return_attn_probs:
        return results.unflatten(0, batches)
    return results[0].unflatten(0, batches), results[1].unflatten(1, batches).transpose(0, 1)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As attnc's. `rotary_seqlens` stands in for cache_seqlens as the first rotary position.

    `return_softmax_lse` gives (out, lse) and two empty tensors, in the place of KV splits' sums.
    """
    descales = _applied((q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    scores = _scores(softmax_scale, causal, window_size, attention_chunk, softcap, descales)
    packs_only_queries = cu_seqlens_q is not None and cu_seqlens_k_new is None
    if k is not None and v is not None and packs_only_queries and k.ndim == 4:
        (k, cu_seqlens_k_new), v = _packed(k), _packed(v)[0]
    if rotary_cos is not None and rotary_sin is not None and k is not None:
        if rotary_cos.itemsize == 1:
            rotary_cos, rotary_sin = rotary_cos.float(), rotary_sin.float()
        first = cache_seqlens if rotary_seqlens is None else rotary_seqlens
        # The kernel rotates at cache_seqlens, and neither FP8 queries nor latent keys.
        if first is not None and (qv is not None or q.itemsize == 1 or first is not cache_seqlens):
            advances = bool(causal or attention_chunk or scores["window_size"] != NO_WINDOW)
            new_offsets = cu_seqlens_q if cu_seqlens_k_new is None else cu_seqlens_k_new
            angles = rotary_cos, rotary_sin, rotary_interleaved
            q = rotated_at(q, positions_of(q, first, cu_seqlens_q, advances), *angles)
            k = rotated_at(k, positions_of(k, first, new_offsets), *angles)
            rotary_cos = rotary_sin = None
    keys, values, copied = k_cache, v_cache, False
    if qv is not None:
        if (k is None) != (v is None):
            raise InvalidArgumentError("pass both k and v to append them, or neither")
        q, keys, values = as_latent(q, k_cache, v_cache, qv, descales)
        if k is not None and v is not None:
            k, v, copied = joined(v, k, ("v", "k")), None, not are_adjacent(v_cache, k_cache)
    tables = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    results = _kvcache.flash_attn_with_kvcache(
        *(q, keys, values, k, v, rotary_cos, rotary_sin),
        *tables,
        rotary_interleaved=rotary_interleaved,
        num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        **scores,
    )
    if copied:
        with torch.no_grad():
            v_cache.copy_(values)
            k_cache.copy_(keys[..., values.shape[-1] :])
    if not return_softmax_lse:
        return results
    return *results, results[1].new_empty(0), results[1].new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges [parts, batch, queries, heads, size] by LSEs of [parts, batch, queries, heads]."""
    dtype = out_dtype or out_partial.dtype
    direct = out if dtype == out_partial.dtype else None
    merged, lse = merge_attention(out_partial.unbind(), lse_partial.mT.unbind(), out=direct)
    if direct is None:
        merged = rounded_into(out, merged.to(dtype), lse, [out_partial, lse_partial])
    return merged, lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An int32 tensor with no entries: each call schedules its work from its own lengths."""
    return torch.empty(0, dtype=torch.int32, device=cache_seqlens.device)
