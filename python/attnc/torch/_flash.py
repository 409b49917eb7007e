"""FlashAttention-2's functions on whole sequences, of equal length or packed end to end."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from attnc._errors import InvalidArgumentError
from attnc.torch._eager import detours
from attnc.torch._eager.arguments import RETURN_LSE, Window, as_window
from attnc.torch._eager.dropout import checked_share
from attnc.torch._eager.overlap import check_apart
from attnc.torch._eager.prepared import autocast
from attnc.torch._eager.subclasses import has_kind
from attnc.torch._serve import Extras, attend, check_keywords

_NO_CACHE = (None,) * 7  # from the new keys to cache_leftpad


def _autocast(item: Any) -> Any:
    """Codes stay as they are, and so does what `attend` will refuse."""
    return autocast(item) if isinstance(item, Tensor) and item.dtype.itemsize > 1 else item


def _attend(
    given: tuple[Any, ...],
    settings: tuple[Any, ...],
    dropout_p: float,
    deterministic: bool,
    extras: Extras,
) -> Any:
    dropout = checked_share(dropout_p) if dropout_p else 0.0
    if torch._C._is_any_autocast_enabled():
        check_apart(extras.get("out"), "q, k or v", given[:3])
        given = (*map(_autocast, given[:3]), *given[3:])
    results = attend(given, settings, dropout, deterministic, **extras)
    if settings[RETURN_LSE]:  # FlashAttention's third result is weights, which attnc never stores
        results = [*results[:2], results[0].new_empty(0), *results[2:]]
    return results[0] if len(results) == 1 else tuple(results)


def _whole(name: str, length: Any) -> Any:
    """A traced call keeps a tensor or a symbol, which its op reads."""
    if length is None:
        raise TypeError(f"{name} must be an integer, not None; an estimate will do")
    return length if is_dynamo_compiling() else int(length)


def _unstacked(name: str, tensor: Tensor, rank: int) -> tuple[Tensor, ...]:
    """`name` has a letter for each tensor in the stack."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.ndim != rank or tensor.shape[-3] != len(name):
        tokens = "batch, length" if rank == 5 else "total length"
        raise InvalidArgumentError(
            f"{name} is {list(tensor.shape)}; it must be [{tokens}, {len(name)}, heads, size]"
        )
    return tensor.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """softmax(scale * q k^T) v, as FlashAttention-2's function of this name.

    Args:
        q: [batch, queries, heads, size], float16 or bfloat16, with any strides. Or
            float8_e4m3fn, which gives bfloat16.
        k: [batch, keys, kv heads, size]. Consecutive query heads share each head. It has q's type,
            or holds codes: see `quantize_cache`.
        v: [batch, keys, kv heads, value size], likewise.
        dropout_p: the share of the weights to drop. It follows `torch.manual_seed`.
        softmax_scale: by default, 1 / sqrt(size).
        causal: the last query sees the last key, and each earlier query one key fewer.
        window_size: the keys that a query sees before its own, and after it; -1 or None means all.
        softcap: above 0, a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: float32 [heads] or [batch, heads]. A score falls by slope * distance.
        deterministic: sum the gradients in a fixed order, so that they repeat bit for bit.
        return_attn_probs: return (out, lse, an empty tensor), with float32 [batch, heads, queries].
            A query that sees no key gives zeros, and an LSE of minus infinity. The LSE is that of
            the scores before dropout.
        **extras: see `Extras`.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    if not type(q) is type(k) is type(v) is Tensor and has_kind(["DTensor"], (q, k, v)):
        options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
        args = q, k, v, *options, deterministic, return_attn_probs
        return detours.on_dtensors(flash_attn_func, args, dict(extras))
    given = q, k, v, *_NO_CACHE, None, None, None, alibi_slopes
    scores = (
        softmax_scale,
        causal,
        window_size if type(window_size) is tuple else as_window(window_size),
        softcap,
    )
    settings = "dense", *scores, False, 0, None, None, return_attn_probs
    return _attend(given, settings, dropout_p, deterministic, extras)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_func` for requests of unequal lengths, as FlashAttention-2's function.

    Args:
        q: [total queries, heads, size].
        k: [total keys, kv heads, size], or with block_table [pages, page size, kv heads, size].
        v: likewise.
        cu_seqlens_q: int32 [batch + 1]. Request b has the queries from entry b up to entry b + 1.
        cu_seqlens_k: likewise. With block_table, only the differences count, and with seqused_k
            too it may be None.
        max_seqlen_q: the likely most queries of a request. It only chooses the kernel.
        max_seqlen_k: likewise.
        dropout_p: this and those after it are as for `flash_attn_func`, within each request.
        softmax_scale: by default, 1 / sqrt(size).
        causal: a request's last query sees its last key.
        window_size: the keys that a query sees before its own, and after it; -1 or None means all.
        softcap: above 0, a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: float32 [heads] or [batch, heads].
        deterministic: sum the gradients in a fixed order, so that they repeat bit for bit.
        return_attn_probs: return (out, lse, an empty tensor), with float32 [heads, total queries].
        block_table: int32 [batch, pages of a request].
        **extras: see `Extras`.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    given = q, k, v, *_NO_CACHE, block_table, cu_seqlens_q, cu_seqlens_k, alibi_slopes
    scores = (
        softmax_scale,
        causal,
        window_size if type(window_size) is tuple else as_window(window_size),
        softcap,
    )
    longest = _whole("max_seqlen_q", max_seqlen_q), _whole("max_seqlen_k", max_seqlen_k)
    settings = "varlen", *scores, False, 0, *longest, return_attn_probs
    return _attend(given, settings, dropout_p, deterministic, extras)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_func` on qkv: [batch, length, 3, heads, size]."""
    check_keywords("flash_attn_qkvpacked_func", extras)
    q, k, v = _unstacked("qkv", qkv, 5)
    options = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, dropout_p, *options, return_attn_probs, **extras)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_func` on kv: [batch, keys, 2, kv heads, size]."""
    check_keywords("flash_attn_kvpacked_func", extras)
    k, v = _unstacked("kv", kv, 5)
    options = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, dropout_p, *options, return_attn_probs, **extras)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_varlen_func` on qkv: [total length, 3, heads, size]."""
    check_keywords("flash_attn_varlen_qkvpacked_func", extras)
    q, k, v = _unstacked("qkv", qkv, 4)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    arguments = (*lengths, *options, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, *arguments, **extras)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """`flash_attn_varlen_func` on kv: [total keys, 2, kv heads, size]."""
    check_keywords("flash_attn_varlen_kvpacked_func", extras)
    k, v = _unstacked("kv", kv, 4)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    arguments = (*lengths, *options, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, *arguments, **extras)
