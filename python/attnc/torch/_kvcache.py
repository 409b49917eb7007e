"""flash_attn_with_kvcache: attention over a cache, which it may first append to."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from attnc.torch._eager.arguments import Window, as_window
from attnc.torch._serve import Extras, attend


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    **extras: Unpack[Extras],
) -> Any:
    """Attention over a cache, as FlashAttention-2's function of this name. It has no gradient.

    Args:
        q: [batch, queries, heads, size], float16 or bfloat16.
        k_cache: [batch, capacity, kv heads, size], or with block_table [pages, page size, kv heads,
            size], with any strides. It has q's type, or holds codes: see `quantize_cache`.
        v_cache: likewise. A view of the first columns of k_cache is read with it (MLA).
        k: [batch, new keys, kv heads, size], of q's type. It is written into k_cache after
            cache_seqlens, and then attended to. Advancing cache_seqlens is up to the caller.
            With the type of an 8-bit cache, it holds codes, which k_descale doesn't divide.
        v: likewise. With MLA, leave it out.
        rotary_cos: [positions, rotary size / 2]. New key t gets the rotary embedding of position
            cache_seqlens + t. So does query t under a causal mask or a window; otherwise every
            query gets that of cache_seqlens.
        rotary_sin: likewise.
        cache_seqlens: int32 [batch], or one number: the keys in the cache. By default, it is full.
        cache_batch_idx: int32 [batch]: each request's entry in the cache, or in block_table.
        cache_leftpad: int32 [batch]: where its keys begin. cache_seqlens counts the pad.
        block_table: int32 [batch, pages of a request].
        softmax_scale: by default, 1 / sqrt(size).
        causal: a request's last query sees its last key, and each earlier query one key fewer.
        window_size: the keys that a query sees before its own, and after it; -1 or None means all.
        softcap: above 0, a score s becomes softcap * tanh(s / softcap).
        rotary_interleaved: rotate column 2c with 2c + 1, and not c with c + rotary size / 2.
        alibi_slopes: float32 [heads] or [batch, heads]. A score falls by slope * distance.
        num_splits: above 0, the most KV splits of a request.
        return_softmax_lse: return (out, lse), with float32 [batch, heads, queries]. A query that
            sees no key gives zeros, and an LSE of minus infinity.
        cu_seqlens_q: int32 [batch + 1], for requests with unequal numbers of queries. Then q, k, v
            and the result are [total queries, heads, size], and the LSE [heads, total queries].
        max_seqlen_q: with it, the likely most queries of a request. It only chooses the kernel.
        **extras: see `Extras`.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    # fmt: off
    results = attend(
        (q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
         cache_leftpad, block_table, cu_seqlens_q, None, alibi_slopes),
        ("kvcache", softmax_scale, causal,
         window_size if type(window_size) is tuple else as_window(window_size), softcap,
         rotary_interleaved, num_splits, max_seqlen_q, None, return_softmax_lse),
        **extras,
    )
    # fmt: on
    return results[0] if len(results) == 1 else tuple(results)
