"""Attention with keys and values for each head: a decoder's over pages, and an encoder's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionType,
    CommonAttentionMetadata,
)

from attnc._errors import UnsupportedError
from attnc._handles import MAX_HEAD_SIZE
from attnc.torch import flash_attn_varlen_func, write_cache
from attnc.vllm._common import MEAN_LENGTHS, Backend, Builder, Requests, as_stored, descale


def _first(rows: Tensor, count: int) -> Tensor:
    """A view costs the host a few microseconds, and most steps need none."""
    return rows if rows.shape[0] == count else rows[:count]


class PagedImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)  # some models set it again as they run
        self.kv_cache_dtype = kv_cache_dtype
        self.is_encoder = attn_type == AttentionType.ENCODER_ONLY
        self.may_look_ahead: bool = get_current_vllm_config().attention_config.use_non_causal
        side = -1 if sliding_window is None else sliding_window - 1
        self._options: dict[str, Any] = {
            "window_size": (side, side),
            "softcap": logits_soft_cap or 0.0,
            "sinks": sinks,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        if alibi_slopes is not None:
            self._options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)
        self._views: tuple[Tensor, Tensor, Tensor] | None = None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.is_encoder or not kv_cache.numel():
            return
        rows = _first(key, slot_mapping.shape[0]), _first(value, slot_mapping.shape[0])
        write_cache(*rows, *self._pools(kv_cache), slot_mapping, **self._descales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Requests | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("attnc's back end doesn't quantize its output")
        if (step := attn_metadata) is None:  # vLLM is measuring its memory
            return output.zero_()
        q, out = _first(query, step.tokens), _first(output, step.tokens)
        options: dict[str, Any] = {**self._options, "softmax_scale": self.scale, "out": out}
        if self.is_encoder:
            k, v = _first(key, step.tokens), _first(value, step.tokens)
            lengths = step.starts, step.starts, step.most_queries, step.most_queries
            flash_attn_varlen_func(q, k, v, *lengths, **options)
        else:
            k, v = self._pools(kv_cache)
            step.attend(q, k, v, **options, **self._descales(layer))
        return output

    def _pools(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Making these views takes as long as a launch, so they are kept."""
        if self._views is None or self._views[0] is not cache:
            keys, values = as_stored(cache, self.kv_cache_dtype).transpose(1, 2).chunk(2, -1)
            self._views = cache, keys, values
        return self._views[1:]

    def _descales(self, layer: Any) -> dict[str, Any]:
        return {
            "k_descale": descale(layer._k_scale, self.kv_cache_dtype),
            "v_descale": descale(layer._v_scale, self.kv_cache_dtype),
        }


class PagedBuilder(Builder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Requests:
        return self.requests(common_attn_metadata)

    def warm_up(self, layer: Any, samples: list[Requests]) -> None:
        impl, spec = layer.impl, self.kv_cache_spec
        heads = impl.num_kv_heads, impl.head_size
        shape = PagedBackend.get_kv_cache_shape(1, spec.block_size, *heads)
        cache, slot = self.zeros(*shape, dtype=spec.dtype), self.zeros(1, dtype=torch.int64)
        if impl.is_encoder:
            samples = [replace(step, tokens=n) for step in samples for n in MEAN_LENGTHS]
        elif impl.may_look_ahead:
            samples = samples + [replace(step, causal=False) for step in samples]
        for step in samples:
            q = self.zeros(step.tokens, impl.num_heads, impl.head_size)
            k, v = self.zeros(2, step.tokens, *heads)
            impl.do_kv_cache_update(layer, k, v, cache, slot)
            impl.forward(layer, q, k, v, cache, step, torch.empty_like(q))


class PagedBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[PagedImpl]:
        return PagedImpl

    @staticmethod
    def get_builder_cls() -> type[PagedBuilder]:
        return PagedBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """A row is a key and its value. After 0.26, vLLM gives every back end this shape."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def indexes_kv_by_block_stride(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE and head_size % 8 == 0  # others would be copied

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
