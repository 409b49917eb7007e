"""FlashMLA's functions: DeepSeek's latent attention, to a paged cache or to chosen keys."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from attnc import _library as c
from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import (
    FEW_LISTS,
    MANY_LISTS,
    Attention,
    Format,
    Layout,
    compile_attention,
    forgetters,
    length_class,
)
from attnc.torch._eager.arguments import check_plain, expect, heads_first
from attnc.torch._eager.launcher import DTYPES, Launcher, constant, place_of, refuse_gradients
from attnc.torch._eager.layouts import compact
from attnc.torch._eager.overlap import check_apart
from attnc.torch._kvcache import flash_attn_with_kvcache
from attnc.torch._merge import merge_attention

P = ParamSpec("P")
R = TypeVar("R")
_Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None
_View = tuple[torch.dtype, Layout, int]  # and its offset in bytes
_HALVES = torch.bfloat16, torch.float16
_BYTES = torch.uint8, torch.int8, torch.float8_e4m3fn


class _Row(NamedTuple):
    """A quantized token: e4m3 codes, a scale for each group of them, and a bf16 tail."""

    codes: int
    group: int
    scale: torch.dtype
    tail: int
    # In bytes. With none, a page has its tokens' scales at its end, in 8 bytes each.
    scales_at: int | None
    tail_at: int


# By the head size and the bytes of a token: DeepSeek V3.2's, V4's and V4.1's.
_ROWS = {
    (576, 656): _Row(512, 128, torch.float32, 64, 512, 528),
    (512, 584): _Row(448, 64, torch.uint8, 64, None, 448),
    (512, 528): _Row(512, 32, torch.uint8, 0, 512, 0),
}


class FlashMLASchedMeta:
    """Stands for FlashMLA's plan. Each call plans on the device, so it holds nothing."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """What `flash_mla_with_kvcache` takes as `tile_scheduler_metadata` and `num_splits`."""
    return FlashMLASchedMeta(), None


def _quantized_views(row: _Row, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[_View]:
    """Of the codes, the scales and any tail."""
    (pages, size, _, width), (page, token, _, step) = shape, strides
    if step != 1 or (size > 1 and token != width) or (pages > 1 and page % 4):
        raise UnsupportedError("each page of a quantized cache must be contiguous, and aligned")
    apart = row.scales_at is None
    token = width - 8 * apart

    def view(dtype: torch.dtype, columns: int, stride: int, offset: int) -> _View:
        steps = page // dtype.itemsize, 0, stride // dtype.itemsize, 1
        return dtype, Layout((pages, 1, size, columns), steps), offset

    scales_at = size * token if row.scales_at is None else row.scales_at
    views = [
        view(torch.float8_e4m3fn, row.codes, token, 0),
        view(row.scale, row.codes // row.group, 8 if apart else token, scales_at),
    ]
    return views + [view(torch.bfloat16, row.tail, token, row.tail_at)] * bool(row.tail)


def _by_token(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    """[tokens, heads, ...] as a request of one query for each token."""
    return Layout((*shape[:2], 1, *shape[2:]), (*strides[:2], 0, *strides[2:]))


@functools.lru_cache(maxsize=2048)
def _prepared(
    device: torch.device,
    value_size: int,
    scale: float,
    with_max: bool,
    invariant: bool,
    *tensors: _Description,
) -> tuple[Launcher, list[int]]:
    """Also the offset of each of the kernel's tensors that lies in the cache."""
    q, cache, counts, lists, sinks, out = tensors
    assert q
    assert cache
    assert lists
    (tokens, heads, size), dtype = q[0], q[2]
    page_size, key_format, tail = cache[0][1], Format(), 0
    if cache[2] in _BYTES:
        if not (row := _ROWS.get((size, cache[0][3]))) or dtype != torch.bfloat16:
            known = ", ".join(f"{width} at head size {n}" for n, width in _ROWS)
            raise UnsupportedError(
                f"the cache has {cache[0][3]} bytes a token, and q is {dtype} of size {size}; "
                f"attnc reads {known}, with bfloat16 queries"
            )
        views, tail = _quantized_views(row, *cache[:2]), row.tail
        key_format = Format(c.CODES_E4M3, c.SCALES_GROUP, row.group, DTYPES[row.scale])
    else:
        views = [(dtype, heads_first(Layout(*cache[:2])), 0)]

    results = [(*(out[:2] if out else compact((tokens, heads, value_size))), dtype)]
    results += [(*compact((tokens, heads)), torch.float32)] * (1 + with_max)
    written = [(kind, _by_token(shape, strides)) for shape, strides, kind in results]
    attention = Attention(
        dtype=DTYPES[dtype],
        causal=c.CAUSAL_NONE,
        head_size=size,
        value_size=value_size,
        group_size=heads,
        value_group_size=heads,
        return_lse=True,
        positive_scale=scale >= torch.finfo(torch.float32).tiny,
        query_length_hint=1,
        key_length_hint=length_class(lists[0][2]),
        batch_hint=0 if tokens >= MANY_LISTS else FEW_LISTS,
        sinks=sinks is not None,
        key_layout=c.KEYS_CHOSEN,
        page_size=0 if with_max else page_size,
        key_format=key_format,
        value_format=key_format,
        latent=True,
        batch_invariant=invariant,
        used_keys=counts is not None,
        tail_size=tail,
        like_flash_mla=True,
        return_max_scores=with_max,
    )
    inputs = [
        (dtype, _by_token(*q[:2])),
        *(view[:2] for view in views),
        *((x[2], Layout(*x[:2])) for x in (counts, lists, sinks) if x),
    ]
    kernel = compile_attention(attention, place_of(device), None)
    launcher = Launcher(kernel, device, inputs + written, [scale], results[out is not None :])
    return launcher, [view[2] for view in views]


forgetters.append(_prepared.cache_clear)


def _attend(
    q: Tensor,
    cache: Tensor,
    counts: Tensor | None,
    lists: Tensor,
    sinks: Tensor | None,
    out: Tensor | None,
    settings: tuple[int, float, bool, bool],
) -> list[Tensor]:
    """`q` is [tokens, heads, size], `cache` has pages, and `lists` is [tokens, 1, count]."""
    given = q, cache, counts, lists, sinks, out
    launcher, offsets = _prepared(
        q.device,
        *settings,
        *(x if x is None else (tuple(x.shape), x.stride(), x.dtype) for x in given),
    )
    addresses = [
        q.data_ptr(),
        *(cache.data_ptr() + offset for offset in offsets),
        *(x.data_ptr() for x in given[2:] if x is not None),
    ]
    results = launcher.launch(addresses, not any(address & 15 for address in addresses))
    if out is None:
        return results
    increment_version(out)
    return [out, *results]


def _check_tensors(function: str, required: dict[str, Tensor], **optional: Tensor | None) -> None:
    present = required | {name: x for name, x in optional.items() if x is not None}
    for name, tensor in present.items():
        check_plain(name, tensor, "q", required["q"])
        if tensor.requires_grad:
            refuse_gradients(f"{function}, though it has one for the same math through fuse")
    if (out := present.pop("out", None)) is not None:
        check_apart(out, "an input", list(present.values()))


def _check_options(q: Tensor, value_size: int, sinks: Tensor | None, out: Tensor | None) -> None:
    if not 1 <= value_size <= q.shape[-1] or not q.shape[-2]:
        raise InvalidArgumentError(
            f"q is {list(q.shape)}, and the value size {value_size}; there must be a head, and "
            "values of 1 to all of its columns"
        )
    if sinks is not None:
        expect("attn_sink", sinks, [q.shape[-2]], [torch.float32])
    if out is not None:
        expect("out", out, [*q.shape[:-1], value_size], [q.dtype])


def _between_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, which an eager program needn't import Dynamo for."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        untraced: Callable[P, R] = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
        return untraced(*args, **kwargs)

    return call


@_between_graphs
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each query attends to the rows that its list names. Gives (out, max_logits, lse).

    Args:
        q: [queries, heads, size], bfloat16 or float16, with any number of heads.
        kv: [keys, 1, size]. Each row's first `d_v` columns are its value.
        indices: int32 [queries, 1, count]. One that is negative, or past the keys, is padding.
        attn_sink: float32 [heads], one more score in each softmax. The statistics leave it out.
        topk_length: int32 [queries], how many of each list's entries count.
        out: receives the result, and is returned.

    The statistics are float32 [queries, heads], in natural log. An empty list gives zeros, a
    `max_logits` of minus infinity, and an `lse` of plus infinity.
    """
    _check_tensors(
        "flash_mla_sparse_fwd",
        {"q": q, "kv": kv, "indices": indices},
        out=out,
        attn_sink=attn_sink,
        topk_length=topk_length,
    )
    expect("q", q, ["queries", "heads", "size"], _HALVES)
    expect("kv", kv, ["keys", 1, q.shape[2]], [q.dtype])
    expect("indices", indices, [len(q), 1, "count"], [torch.int32])
    if topk_length is not None:
        expect("topk_length", topk_length, [len(q)], [torch.int32])
    _check_options(q, d_v, attn_sink, out)
    settings = d_v, constant("sm_scale", sm_scale), True, False
    out, lse, largest = _attend(q, kv[None], topk_length, indices, attn_sink, out, settings)
    return out, largest, lse


def _attend_to_cache(
    prefix: str,
    q: Tensor,
    cache: Tensor,
    counts: Tensor | None,
    lists: Tensor,
    sinks: Tensor | None,
    out: Tensor | None,
    settings: tuple[int, float, bool, bool],
) -> tuple[Tensor, Tensor]:
    batch, queries, heads, size = q.shape
    width = "bytes" if cache.dtype in _BYTES else size
    expect(f"{prefix}k_cache", cache, ["pages", "page size", 1, width], [q.dtype, *_BYTES])
    if not cache.shape[1]:
        raise InvalidArgumentError(f"{prefix}k_cache has pages of no tokens")
    expect(f"{prefix}indices", lists, [batch, queries, "count"], [torch.int32])
    if counts is not None:
        expect(f"{prefix}topk_length", counts, [batch], [torch.int32])
        counts = counts[:, None].expand(batch, queries).flatten()
    if out is not None and batch > 1 < queries and out.stride(0) != queries * out.stride(1):
        raise InvalidArgumentError("out must have one stride from each token to the next")
    own = out if out is None else out.flatten(0, 1)
    lists = lists.flatten(0, 1)[:, None]
    result, lse = _attend(q.flatten(0, 1), cache, counts, lists, sinks, own, settings)
    return (
        torch.unflatten(result, 0, (batch, queries)) if out is None else out,
        lse.view(batch, queries, heads).mT,
    )


@_between_graphs
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decoding from a paged latent cache, whole or by lists. Gives (out, lse).

    Args:
        q: [batch, queries, heads, size], bfloat16 or float16.
        k_cache: [pages, page size, KV heads, size]. Each row's first `head_dim_v` columns are its
            value. With `is_fp8_kvcache`, its last axis is a token's 656, 584 or 528 bytes.
        block_table, cache_seqlens, causal: as in `flash_attn_with_kvcache`, without `indices`.
        tile_scheduler_metadata, num_splits: unused.
        indices: int32 [batch, queries, count], each a key's page * page size + its place there.
            One that is negative, or past the pool, is padding. The rest need `indices` too:
        attn_sink: float32 [heads], one more score in each softmax. The LSE leaves it out.
        extra_k_cache, extra_indices_in_kvcache: more keys under the same softmax.
        topk_length, extra_topk_length: int32 [batch], how many of each list's entries count.

    The LSE is float32 [batch, heads, queries]. An empty list gives zeros, and plus infinity there.
    """
    extras = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
    _check_tensors(
        "flash_mla_with_kvcache",
        {"q": q, "k_cache": k_cache},
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        out=out,
    )
    expect("q", q, ["batch", "queries", "heads", "size"], _HALVES)
    _check_options(q, head_dim_v, attn_sink, out)
    if bool(is_fp8_kvcache) != (k_cache.dtype in _BYTES):
        raise InvalidArgumentError(
            f"k_cache is {k_cache.dtype}, and is_fp8_kvcache is {is_fp8_kvcache}; make them agree"
        )
    if indices is None:
        if is_fp8_kvcache or any(x is not None for x in (attn_sink, topk_length, *extras)):
            raise InvalidArgumentError(
                "is_fp8_kvcache, attn_sink, topk_length and the extra keys need indices"
            )
        if block_table is None or cache_seqlens is None:
            raise InvalidArgumentError("without indices, pass block_table and cache_seqlens")
        results: tuple[Tensor, Tensor] = flash_attn_with_kvcache(
            q,
            k_cache,
            k_cache[..., :head_dim_v],
            cache_seqlens=cache_seqlens,
            block_table=block_table,
            softmax_scale=softmax_scale,
            causal=causal,
            return_softmax_lse=True,
            batch_invariant=enable_batch_invariant,
            out=out,
        )
        return results
    if causal:
        raise InvalidArgumentError("indices take no causal mask; leave hidden keys out of them")
    scale = (
        q.shape[3] ** -0.5 if softmax_scale is None else constant("softmax_scale", softmax_scale)
    )
    settings = head_dim_v, scale, False, bool(enable_batch_invariant)
    if all(x is None for x in extras):
        return _attend_to_cache("", q, k_cache, topk_length, indices, attn_sink, out, settings)
    if extra_k_cache is None or extra_indices_in_kvcache is None:
        raise InvalidArgumentError("extra_k_cache and extra_indices_in_kvcache go together")

    first, lse = _attend_to_cache("", q, k_cache, topk_length, indices, attn_sink, None, settings)
    second, extra = _attend_to_cache(
        "extra_",
        q,
        extra_k_cache,
        extra_topk_length,
        extra_indices_in_kvcache,
        None,
        None,
        settings,
    )
    if attn_sink is None:
        merged, total = merge_attention([first, second], [lse, extra], out=out)
    else:  # the first part has given the sink its share
        lse, extra = (x.masked_fill(x == math.inf, -math.inf) for x in (lse, extra))
        with_sink = lse.logaddexp(attn_sink.clamp(max=torch.finfo(torch.float32).max)[:, None])
        merged, _ = merge_attention([first, second], [with_sink, extra], out=out)
        total = lse.logaddexp(extra)
    return merged, total.masked_fill(total == -math.inf, math.inf)
