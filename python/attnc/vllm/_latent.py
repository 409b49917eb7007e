"""Multi-head latent attention (MLA).

A request of few queries attends to the cached latents as they are. For one of many it is cheaper to
project them up to keys and values, a bounded slice of its context at a time.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)

from attnc._errors import UnsupportedError
from attnc.torch import flash_attn_varlen_func, merge_attention, write_cache
from attnc.vllm._common import MEAN_LENGTHS, Backend, Builder, Requests, as_stored, descale

_FEW_QUERIES = 64
_MAX_LATENT_SIZE = 576
# The arguments of a layer that follow from the others, or that vLLM itself applies.
_IMPLIED = {
    "attn_type",
    "kv_sharing_target_layer_name",
    "num_kv_heads",
    "q_lora_rank",
    "qk_head_dim",
    "qk_rope_head_dim",
}


@dataclass
class Slice:
    """Cached tokens of some requests, end to end: where each request's begin, and their places."""

    starts: Tensor
    pages: Tensor
    rows: Tensor


@dataclass
class LatentStep:
    """The requests of few queries come first. vLLM reads the fields up to `decode`."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    decode: Requests
    prefill: Requests | None = None
    context: list[Slice] = field(default_factory=list)


class CachedLatents(MLAAttentionImpl):
    """A layer's sizes, and how it writes its cache."""

    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        *,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        if unknown := [x for x in others if x not in _IMPLIED and others[x] is not None]:
            raise UnsupportedError(
                f"attnc's back end doesn't apply {', '.join(unknown)} in latent attention; choose "
                "another --attention-backend"
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.rank, self.project = kv_cache_dtype, kv_lora_rank, kv_b_proj
        self.sizes = qk_nope_head_dim, v_head_dim
        self._is_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # says that the scale is 1
    ) -> None:
        if not kv_cache.numel():
            return
        slots, scale = slot_mapping.flatten(), descale(k_scale, kv_cache_dtype)
        latents, rotary = kv_c_normed[: len(slots), None], k_pe[: len(slots)]
        pool = as_stored(kv_cache, kv_cache_dtype)[:, :, None]
        if self.rank == self.head_size:
            write_cache(latents, None, pool, None, slots, k_descale=scale)
        else:  # as keys and values, which saves joining them
            parts = pool[..., : self.rank], pool[..., self.rank :]
            write_cache(latents, rotary, *parts, slots, k_descale=scale, v_descale=scale)


class LatentImpl(CachedLatents):
    def forward_mqa(
        self, q: Tensor | tuple[Tensor, ...], cache: Tensor, attn_metadata: LatentStep, layer: Any
    ) -> tuple[Tensor, None]:
        keys = as_stored(cache, self.kv_cache_dtype)[:, :, None]
        scale = descale(layer._k_scale, self.kv_cache_dtype)
        out = attn_metadata.decode.attend(
            q if isinstance(q, Tensor) else torch.cat(q, -1),
            keys,
            keys[..., : self.rank],
            softmax_scale=self.scale,
            k_descale=scale,
            v_descale=scale,
            batch_invariant=self._is_invariant,
        )
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        step, context = attn_metadata.prefill, attn_metadata.context
        assert step is not None

        def attend(latents: Tensor, rotary: Tensor, starts: Tensor, **options: Any) -> Any:
            heads = self.project(latents)[0].view(len(latents), self.num_heads, -1)
            k, v = heads.split(self.sizes, -1)
            k = torch.cat((k, rotary.expand(-1, self.num_heads, -1)), -1)
            lengths = step.starts, starts, step.most_queries, step.most_keys
            return flash_attn_varlen_func(q, k, v, *lengths, softmax_scale=self.scale, **options)

        out = output.view(len(q), self.num_heads, -1)
        if not context:
            attend(kv_c_normed, k_pe, step.starts, causal=True, out=out)
            return
        total, lse, _ = attend(kv_c_normed, k_pe, step.starts, causal=True, return_attn_probs=True)
        for part in context:
            rows = as_stored(cache, self.kv_cache_dtype)[part.pages, part.rows]
            if (scale := descale(k_scale, self.kv_cache_dtype)) is not None:
                rows = (rows.float() * scale).to(q.dtype)
            latents, rotary = rows[:, : self.rank].contiguous(), rows[:, None, self.rank :]
            more, its_lse, _ = attend(latents, rotary, part.starts, return_attn_probs=True)
            target = out if part is context[-1] else None
            total, lse = merge_attention([total, more], [lse, its_lse], out=target)


class LatentBuilder(Builder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # whose requests all have few queries

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        self.reorder_batch_threshold = max(_FEW_QUERIES, 1 + vllm_config.num_speculative_tokens)
        # The two forms round differently, so batch invariance takes one for all.
        self._projects = not envs.VLLM_BATCH_INVARIANT
        self._room = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(vllm_config)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def _has_many(self, queries: int) -> bool:
        return self._projects and queries > self.reorder_batch_threshold

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentStep:
        step, every = common_attn_metadata, self.requests(common_attn_metadata)
        counts = step.query_start_loc_cpu.diff().tolist()
        few = next((n for n, count in enumerate(counts) if self._has_many(count)), None)
        if few is None or not every.causal:
            decode = replace(every, most_queries=self.rounded(max(counts, default=1)))
            return LatentStep(every.tokens, len(counts), every.tokens, 0, decode)

        tokens, longest = sum(counts[:few]), self.rounded(max(counts[:few], default=1))
        tables = every.starts[: few + 1], every.lengths[:few], every.pages[:few]
        decode = Requests(tokens, longest, every.most_keys, *tables)
        tables = every.starts[few:] - tokens, every.lengths[few:], every.pages[few:]
        prefill = Requests(every.tokens - tokens, every.most_queries, every.most_keys, *tables)
        lengths = step.seq_lens_cpu_upper_bound[few : len(counts)].tolist()
        context = self._slices(prefill, sum(lengths) - sum(counts[few:]))
        return LatentStep(every.tokens, few, tokens, len(counts) - few, decode, prefill, context)

    def _slices(self, step: Requests, most: int) -> list[Slice]:
        """Cuts the requests' earlier tokens, end to end, to the room that vLLM has set aside.

        The host knows only that there are at `most` so many. Any spare rows belong to no request.
        """
        if most <= 0:
            return []
        earlier = (step.lengths - step.starts.diff()).clamp(min=0)
        starts = torch.cat((earlier.new_zeros(1), earlier.cumsum(0, dtype=torch.int32)))
        size, slices = self.kv_cache_spec.block_size, []
        for first in range(0, most, self._room):
            tokens = torch.arange(first, min(first + self._room, most), device=self.device)
            request = torch.searchsorted(starts[1:-1], tokens, right=True)
            position = (tokens - starts[request]).where(tokens < starts[-1], 0)
            own = (starts - first).clamp(0, len(tokens))
            slices.append(Slice(own, step.pages[request, position // size], position % size))
        return slices

    def warm_up(self, layer: Any, samples: list[Requests]) -> None:
        impl, spec, scale = layer.impl, self.kv_cache_spec, layer._k_scale
        cache = self.zeros(1, spec.block_size, impl.head_size, dtype=spec.dtype)
        rotary, zero = impl.head_size - impl.rank, self.zeros(1, dtype=torch.int64)
        rows = self.zeros(1, impl.rank), self.zeros(1, 1, rotary)
        impl.do_kv_cache_update(*rows, cache, zero, impl.kv_cache_dtype, scale)
        for step in samples:
            if not self._has_many(step.most_queries):
                q = self.zeros(1, impl.num_heads, impl.head_size)
                impl.forward_mqa(q, cache, LatentStep(1, 1, 1, 0, step), layer)
                continue
            for tokens in MEAN_LENGTHS:
                rows = self.zeros(tokens, impl.rank), self.zeros(tokens, 1, rotary)
                q = self.zeros(tokens, impl.num_heads, impl.sizes[0] + rotary)
                for context in [], [Slice(step.starts, zero, zero)]:
                    out = self.zeros(tokens, impl.num_heads * impl.sizes[1])
                    whole = LatentStep(tokens, 0, 0, 1, step, step, context)
                    impl.forward_mha(q, *rows, cache, whole, scale, out)


class LatentBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[CachedLatents]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return LatentBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_LATENT_SIZE and head_size % 8 == 0

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """The host's counts of queries divide the batch."""
        return False

    @classmethod
    def is_mla(cls) -> bool:
        return True
