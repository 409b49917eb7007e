"""From the arguments of FlashAttention's functions to the standard graph's options and inputs."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc import _library as c
from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import Layout, length_class, query_length_class
from attnc.torch._eager.arguments import (
    FLOATS,
    Feed,
    Given,
    Settings,
    as_given,
    expect,
    heads_first,
    result_type,
    sides_of,
)
from attnc.torch._eager.formats import BYTE_CODES, block_sizes, packed_bits, scalar_scale, stored_as
from attnc.torch._eager.launcher import DTYPES, constant, refuse_gradients
from attnc.torch._eager.layouts import compact
from attnc.torch._eager.subclasses import start_of

_MAX_SIZE = 2**29
_DECODE = length_class(1)  # the most queries that get a decoding schedule
_SHORT, _SHORT_MEAN = 256, 192  # packed sequences of up to this mean length are tuned as short
_SMALLEST_FLOAT, _LARGEST_FLOAT = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
_INTEGERS = (torch.int32,)


def _starts_with(whole: Tensor, part: Tensor) -> bool:
    """Whether `part` is a view of the first columns of `whole`."""
    axes = zip(whole.shape, whole.stride(), part.stride(), strict=False)
    return (
        (start_of(part), part.dtype, part.shape[:-1])
        == (start_of(whole), whole.dtype, whole.shape[:-1])
        and part.shape[-1] <= whole.shape[-1]
        and all(size == 1 or ours == theirs for size, ours, theirs in axes)
    )


class Translation:
    """Checks shapes and types. `feeds` and `scalars` are under the graph's names."""

    def __init__(self, given: Given, settings: Settings) -> None:
        self._given, self._settings = given, settings
        self.options: dict[str, Any] = {}
        self.feeds: dict[str, Feed] = {}
        self.scalars: dict[str, float] = {}
        self._read_queries()
        self._read_keys()
        self._read_formats()
        self._read_lengths()
        self._read_scores()
        self._read_dropout()
        self._read_new_keys()
        self._choose_hints()

    def _expect(
        self, field: str, shape: Sequence[int | str], dtypes: Sequence[torch.dtype]
    ) -> Tensor:
        tensor: Tensor = getattr(self._given, field)
        expect(self._settings.label(field), tensor, shape, dtypes)
        return tensor

    def _feed(
        self, name: str, field: str, shape: Sequence[int | str], dtypes: Sequence[torch.dtype]
    ) -> bool:
        """Passes an argument on, if it is there. One with heads gets them before its tokens."""
        if getattr(self._given, field) is None:
            return False
        tensor = self._expect(field, shape, dtypes)
        layout = heads_first(as_given(tensor)) if tensor.ndim > 2 else as_given(tensor)
        self.feeds[name] = Feed(field, tensor.dtype, layout)
        return True

    def _feed_offsets(self, stem: str, field: str) -> None:
        (step,) = self._expect(field, [self.batch + 1], _INTEGERS).stride()
        starts = Feed(field, torch.int32, Layout((self.batch,), (step,)))
        self.feeds[f"{stem}_starts"] = starts
        self.feeds[f"{stem}_ends"] = starts._replace(offset=step * torch.int32.itemsize)

    def _read_queries(self) -> None:
        q, offsets = self._given.q, self._given.cu_seqlens_q
        has_cache = self._settings.function == "kvcache" or self._given.block_table is not None
        if q.dtype not in (torch.float16, torch.bfloat16, torch.float8_e4m3fn) and (
            has_cache or q.dtype != torch.float32
        ):
            raise UnsupportedError(
                f"{q.dtype} queries are not supported; cast them to torch.bfloat16, torch.float16 "
                "or torch.float8_e4m3fn"
            )
        tokens = ["batch", "queries"] if offsets is None else ["total queries"]
        self._feed("q", "q", [*tokens, "heads", "size"], [q.dtype])
        self.batch = q.shape[0] if offsets is None else max(offsets.numel() - 1, 0)
        if offsets is not None:
            self._feed_offsets("query", "cu_seqlens_q")
            used = self._feed("queries_used", "seqused_q", [self.batch], _INTEGERS)
            self.options["used_queries"] = used
        self._half = result_type(q)
        self.options |= {"dtype": DTYPES[self._half], "packed_queries": offsets is not None}
        self.options["int8_products"] = bool(self._settings.int8_qk)
        if self._settings.trains and (self._settings.int8_qk or q.dtype != self._half):
            refuse_gradients("int8_qk" if self._settings.int8_qk else "FP8 queries")

    def _read_keys(self) -> None:
        given, function = self._given, self._settings.function
        q, k, v = given.q, given.keys, given.values
        rows: list[int | str] = [self.batch, "keys"]
        if given.block_table is not None:
            layout, rows = c.KEYS_PAGED, ["pages", "page size"]
        elif function == "varlen":
            layout, rows = c.KEYS_PACKED, ["total keys"]
        elif function == "kvcache":
            layout = c.KEYS_CACHE
            if given.cache_batch_idx is not None or k.shape[:1] > (self.batch,):
                rows[0] = "slots"
        else:  # only a cache gets the decoding schedules, and a cache has no gradient
            settings = self._settings
            serves = not (
                settings.trains or settings.dropout or settings.int8_qk or settings.descale_block
            )
            decodes = serves and k.ndim == 4 and q.shape[1] <= _DECODE < k.shape[1]
            layout = c.KEYS_CACHE if decodes else c.KEYS_DENSE
        dtypes = self._half, *BYTE_CODES, torch.uint8
        self._feed("k", "keys", [*rows, "heads", "size"], dtypes)
        self._feed("v", "values", [*k.shape[:-1], "size"], dtypes)
        if 0 in (q.shape[-2], k.shape[-2]) or q.shape[-2] % k.shape[-2]:
            raise InvalidArgumentError(
                f"q has {q.shape[-2]} heads and {self._settings.label('keys')} has {k.shape[-2]}; "
                "the first must be a positive multiple of the second"
            )
        self.capacity = k.shape[-3]
        if layout == c.KEYS_PAGED:
            slots = self.batch if given.cache_batch_idx is None else "slots"
            self._feed("page_table", "block_table", [slots, "pages of a request"], _INTEGERS)
            self.capacity *= given.block_table.shape[1]
        self.options |= {
            "key_layout": layout,
            "page_size": k.shape[1] if layout == c.KEYS_PAGED else 0,
            "group_size": q.shape[-2] // k.shape[-2],
            "value_group_size": 0,
            "latent": v.shape[-1] < k.shape[-1] and _starts_with(k, v),
        }

    def _read_formats(self) -> None:
        given, label, size = self._given, self._settings.label, self._given.q.shape[-1]
        packed = [x for x in ("keys", "values") if getattr(given, x).dtype == torch.uint8]
        bits = packed_bits(label(packed[0]), getattr(given, packed[0]), size) if packed else 0
        latent = self.options["latent"]
        of_values = "k_descale" if latent and given.v_descale is None else "v_descale"
        scales = getattr(given, of_values)
        by_head, blocks = (
            (self.batch, given.keys.shape[-2]),
            block_sizes(self._settings.descale_block),
        )
        queries = stored_as(given.q, bits, "q_descale", given.q_descale, by_head, blocks[0])
        keys = stored_as(given.keys, bits, "k_descale", given.k_descale, by_head, blocks[1])
        if latent and keys.format.scales in (c.SCALES_TOKEN, c.SCALES_GROUP):
            if not isinstance(scales, Tensor) or not _starts_with(given.k_descale, scales):
                raise InvalidArgumentError(
                    "the values are the keys' first columns, so k_descale serves both; leave "
                    "v_descale out"
                )
            values = keys._replace(size=keys.size * given.values.shape[-1] // given.keys.shape[-1])
        else:
            values = stored_as(given.values, bits, of_values, scales, by_head, blocks[1])
        if any(blocks) and all(x.format.scales != c.SCALES_BLOCK for x in (queries, keys, values)):
            raise InvalidArgumentError(
                "descale_block is given, but no descale is [batch, heads, blocks]; leave it out"
            )
        if keys.size != size or 0 in (size, values.size):
            raise InvalidArgumentError(
                f"q has size {size}, {label('keys')} {keys.size} and {label('values')} "
                f"{values.size}; the first two must be equal, and none may be 0"
            )
        fields = "q_descale", "k_descale", of_values
        for letter, stored, field in zip("qkv", (queries, keys, values), fields, strict=True):
            scales = getattr(given, field)
            if stored.scales is not None:
                self.feeds[f"{letter}_scales"] = Feed(field, scales.dtype, stored.scales)
            elif scales is not None:
                self.scalars[f"{letter}_scale"] = scalar_scale(field, scales)
        self.value_size = values.size
        self.options |= {
            "head_size": size,
            "value_size": values.size,
            "query_format": queries.format,
        }
        self.options |= {"key_format": keys.format, "value_format": values.format}

    def _read_lengths(self) -> None:
        given, layout, each = self._given, self.options["key_layout"], [self.batch]
        if layout == c.KEYS_PAGED and given.seqused_k is not None:
            self._feed("key_lengths", "seqused_k", each, _INTEGERS)
        elif given.cu_seqlens_k is not None:
            self._feed_offsets("key", "cu_seqlens_k")
            self.options["used_keys"] = self._feed("keys_used", "seqused_k", each, _INTEGERS)
            if layout == c.KEYS_PAGED:
                self.options["key_lengths"] = c.LENGTHS_OFFSETS
        elif isinstance(given.cache_seqlens, Tensor):
            self._feed("key_lengths", "cache_seqlens", each, _INTEGERS)
        elif layout != c.KEYS_DENSE:
            length = self.capacity if given.cache_seqlens is None else int(given.cache_seqlens)
            self.options["key_lengths"] = c.LENGTHS_SAME
            self.scalars["key_length"] = length
        self.options["slots"] = self._feed("slots", "cache_batch_idx", each, _INTEGERS)
        self.options["left_pads"] = self._feed("left_pads", "cache_leftpad", each, _INTEGERS)
        if layout == c.KEYS_CACHE and not self.options["slots"]:  # the first slots are in use
            for name in self.feeds.keys() & {"k", "v", "k_scales", "v_scales"}:
                shape, strides = self.feeds[name].layout
                narrowed = Layout((self.batch, *shape[1:]), strides)
                self.feeds[name] = self.feeds[name]._replace(layout=narrowed)

    def _read_scores(self) -> None:
        given, settings, heads = self._given, self._settings, self._given.q.shape[-2]
        scale = (
            given.q.shape[-1] ** -0.5
            if settings.scale is None
            else constant("softmax_scale", settings.scale)
        )
        if not math.fabs(scale) <= _LARGEST_FLOAT:
            raise InvalidArgumentError(f"softmax_scale is {scale}; it must be finite as a float32")
        softcap = 0.0 if settings.softcap is None else constant("softcap", settings.softcap)
        if not softcap <= _LARGEST_FLOAT:
            raise InvalidArgumentError(f"softcap is {softcap}; it must be finite, or 0 for none")
        if len(settings.window) != 2:
            raise InvalidArgumentError(
                f"window_size is {settings.window}; it must be (left, right), with -1 for no limit"
            )
        left, right = (max(-_MAX_SIZE, min(n, _MAX_SIZE)) for n in sides_of(settings.window))
        if max(left, right) < -1:  # one such side counts the other way, and two mean no window
            left = right = -1
        causal = bool(settings.causal) or right == 0
        if (chunk := operator.index(settings.chunk or 0)) < 0:
            raise InvalidArgumentError(
                f"attention_chunk is {chunk}; it must be 0 for none, or more"
            )
        self._is_local = causal or (left, right, chunk) != (-1, -1, 0)
        by_request = given.alibi_slopes is not None and given.alibi_slopes.ndim == 2
        slopes = [self.batch, heads] if by_request else [heads]
        self.scalars |= {"scale": scale, "softcap": softcap}
        self.scalars |= {"window_left": left, "window_right": right}
        self.options |= {
            "positive_scale": scale >= _SMALLEST_FLOAT,
            "align_bottom_right": True,
            "causal": c.CAUSAL_BOTTOM_RIGHT if causal else c.CAUSAL_NONE,
            "window_left": -1 if left == -1 else 0,
            "window_right": -1 if right == -1 or causal else 0,
            "chunk_size": min(chunk, _MAX_SIZE),
            "softcap": softcap > 0,
            "alibi": self._feed("slopes", "alibi_slopes", slopes, [torch.float32]),
            "slopes_by_request": by_request,
        }
        if self._feed("sinks", "sinks", [heads], FLOATS):
            self.options |= {"sinks": True, "sink_dtype": DTYPES[given.sinks.dtype]}

    def _read_dropout(self) -> None:
        if not self._settings.dropout:
            return
        if self._settings.batch_invariant:
            raise UnsupportedError(
                "dropout depends on a request's place in the batch, so it can't be "
                "batch_invariant; leave one of them out"
            )
        self.options["dropout"], self.scalars["dropout"] = 1, self._settings.dropout

    def _feed_new(self, name: str, cache: str, shape: Sequence[int | str], codes: bool) -> None:
        """`codes`: the rows have their cache's type, and the kernel gets them `widened`."""
        dtype = getattr(self._given, cache).dtype if codes else self._half
        if codes and dtype not in BYTE_CODES:
            raise InvalidArgumentError(
                f"k holds 8-bit codes, but v_cache is {dtype}; pass both k and v as {self._half}"
            )
        if self._feed(name, f"new_{cache}", shape, [dtype]) and codes:
            layout = heads_first(compact(getattr(self._given, f"new_{cache}").shape))
            self.feeds[name] = self.feeds[name]._replace(dtype=self._half, layout=layout)

    def _read_new_keys(self) -> None:
        given, added = self._given, 0
        q, k, v, latent = given.q, given.new_keys, given.new_values, self.options["latent"]
        if (k is None) != (v is None) and not (latent and v is None):
            raise InvalidArgumentError("pass both k and v to append them, or neither")
        if k is not None:
            if given.cache_seqlens is None:
                raise InvalidArgumentError("k is appended after cache_seqlens; pass those too")
            tokens = [q.shape[0]] if q.ndim == 3 else [self.batch, "new keys"]
            if given.cu_seqlens_k_new is not None:
                self._feed_offsets("new", "cu_seqlens_k_new")
                self.options["packed_new_keys"], tokens = True, ["total new keys"]
            codes = self.options["append_codes"] = k.dtype == given.keys.dtype in BYTE_CODES
            self._feed_new("k_new", "keys", [*tokens, given.keys.shape[2], q.shape[-1]], codes)
            self._feed_new("v_new", "values", [*k.shape[:-1], self.value_size], codes)
            if latent and v is not None and not _starts_with(k, v):
                raise InvalidArgumentError(
                    "v_cache is the first columns of k_cache, so k fills both; leave v out"
                )
            self.options["append"], added = True, k.shape[1] if k.ndim == 4 else 0
        if not 0 <= (length := self.scalars.get("key_length", 0)) <= self.capacity - added:
            raise InvalidArgumentError(
                f"{added} new keys after a length of {length} don't lie within a cache that holds "
                f"{self.capacity}; check cache_seqlens"
            )
        if given.rotary_cos is not None or given.rotary_sin is not None:
            self._read_rotary()

    def _read_rotary(self) -> None:
        cos = self._given.rotary_cos
        if cos is None or self._given.rotary_sin is None or self._given.new_keys is None:
            raise InvalidArgumentError(
                "rotary_cos and rotary_sin rotate q and the new keys; pass both of them, and k"
            )
        self._feed("cos", "rotary_cos", ["positions", "rotary size / 2"], FLOATS)
        self._feed("sin", "rotary_sin", cos.shape, [cos.dtype])
        if cos.shape[0] < self.capacity or cos.shape[1] == 0:
            raise InvalidArgumentError(
                f"rotary_cos is {list(cos.shape)}; it needs a row for each of the {self.capacity} "
                "positions in the cache"
            )
        self.options |= {
            "rotary": c.ROTARY_INTERLEAVED if self._settings.interleaved else c.ROTARY_HALF,
            "rotary_size": 2 * cos.shape[1],
            "angle_dtype": DTYPES[cos.dtype],
            "hold_query_positions": not self._is_local,
        }

    def _has_short_sequences(self) -> bool:
        """Whether most packed sequences fit in a tile or two, however long the longest is."""
        if self.options["key_layout"] != c.KEYS_PACKED or self._settings.batch_invariant:
            return False
        tokens = max(len(self._given.q), len(self._given.keys))
        return bool(tokens <= _SHORT_MEAN * self.batch)

    def _choose_hints(self) -> None:
        settings, q = self._settings, self._given.q
        queries = q.shape[-3] if settings.longest_queries is None else settings.longest_queries
        keys = self.capacity if settings.longest_keys is None else settings.longest_keys
        if settings.batch_invariant:  # passes over the keys' rows take their schedules from this
            keys = _MAX_SIZE
        serves = self.options["key_layout"] != c.KEYS_DENSE and not settings.trains
        query_hint = (query_length_class if serves else length_class)(int(queries))
        key_hint = length_class(int(keys))
        if self._has_short_sequences():
            query_hint, key_hint = min(query_hint, _SHORT), min(key_hint, _SHORT)
        self.options |= {
            "query_length_hint": query_hint,
            "key_length_hint": key_hint,
            "return_lse": bool(settings.return_lse or settings.trains),
            "return_key_weights": bool(settings.return_key_weights),
            "batch_invariant": bool(settings.batch_invariant),
        }
