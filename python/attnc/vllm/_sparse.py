"""Sparse MLA, as in DeepSeek V3.2: each token attends to the latents that vLLM's indexer lists."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

from attnc._handles import MANY_LISTS
from attnc.torch import flash_mla_with_kvcache, write_cache
from attnc.vllm._common import Builder, Requests
from attnc.vllm._latent import CachedLatents, LatentBackend

# DeepSeek's row: 512 e4m3 codes, a float32 scale for each 128 of them, and 64 bfloat16.
_PACKED = "fp8_ds_mla"
_CODES, _SCALES, _TAIL = slice(512), slice(512, 528), slice(528, 656)
_PACKED_HEAD_SIZE = 576
_WIDEST_TILE = 128  # of vLLM's kernel that turns positions into slots


@dataclass
class SparseStep:
    """To vLLM all tokens decode, so that it asks for no other form of attention."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    requests: Tensor  # of each token
    pages: Tensor
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class SparseImpl(CachedLatents):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *args: Any,
        indexer: Any = None,
        topk_indices_buffer: Tensor | None = None,
        index_group_builder: Any = None,  # lets vLLM's own back ends share their slots
        **others: Any,
    ) -> None:
        super().__init__(*args, **others)
        self._indexer, self._lists = indexer, topk_indices_buffer

    @property
    def topk_indices_buffer(self) -> Any:
        """A layer with no indexer reads an earlier one's. vLLM replaces a draft model's."""
        return self._lists if self._indexer is None else self._indexer.topk_indices_buffer

    @topk_indices_buffer.setter
    def topk_indices_buffer(self, lists: Tensor) -> None:
        self._indexer, self._lists = None, lists

    def record_logical_topk_ready(self) -> None:
        """The lists are read on the stream that wrote them, so nothing waits."""

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache_dtype != _PACKED:
            given = kv_c_normed, k_pe, kv_cache, slot_mapping
            super().do_kv_cache_update(*given, kv_cache_dtype, k_scale)
        elif kv_cache.numel():
            slots, pool = slot_mapping.flatten(), kv_cache.view(torch.uint8)[:, :, None]
            codes = pool[..., _CODES].view(torch.float8_e4m3fn)
            scales, tail = pool[..., _SCALES].view(torch.float32), pool[..., _TAIL].view(k_pe.dtype)
            write_cache(kv_c_normed[: len(slots), None], None, codes, None, slots, k_descale=scales)
            write_cache(k_pe[: len(slots)], None, tail, None, slots)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, ...], cache: Tensor, attn_metadata: SparseStep, layer: Any
    ) -> tuple[Tensor, None]:
        q = q if isinstance(q, Tensor) else torch.cat(q, -1)
        lists = self.topk_indices_buffer[: len(q)]
        slots = triton_convert_req_index_to_global_index(
            attn_metadata.requests[: len(q)],
            attn_metadata.pages,
            lists,
            BLOCK_SIZE=cache.shape[1],
            NUM_TOPK_TOKENS=lists.shape[1],
            BLOCK_N=math.gcd(lists.shape[1], _WIDEST_TILE),
        )
        return self.attend(q, cache, slots), None

    def attend(self, q: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        out, _ = flash_mla_with_kvcache(
            q[None],
            cache[:, :, None],
            block_table=None,
            cache_seqlens=None,
            head_dim_v=self.rank,
            tile_scheduler_metadata=None,
            softmax_scale=self.scale,
            is_fp8_kvcache=self.kv_cache_dtype == _PACKED,
            indices=slots[None],
        )
        return out[0]


class SparseBuilder(Builder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        # The indexer wants the requests that decode first, and leaves it to this back end to ask.
        self.reorder_batch_threshold = 1 + vllm_config.num_speculative_tokens
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._requests = torch.zeros(most, dtype=torch.int32, device=device)  # kept, for replays
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseStep:
        step = self.requests(common_attn_metadata)
        requests = common_attn_metadata.token_to_req_indices(self._requests)
        return SparseStep(step.tokens, len(step.lengths), step.tokens, requests, step.pages)

    def warm_up(self, layer: Any, samples: list[Requests]) -> None:
        impl, spec = layer.impl, self.kv_cache_spec
        shape = SparseBackend.get_kv_cache_shape(
            1, spec.block_size, 1, impl.head_size, impl.kv_cache_dtype
        )
        cache, slot = self.zeros(*shape, dtype=spec.dtype), self.zeros(1, dtype=torch.int64)
        rows = self.zeros(1, impl.rank), self.zeros(1, 1, impl.head_size - impl.rank)
        impl.do_kv_cache_update(*rows, cache, slot, impl.kv_cache_dtype, layer._k_scale)
        for tokens in {1, min(MANY_LISTS, len(self._requests))}:
            slots = self.zeros(tokens, impl.topk_indices_buffer.shape[1], dtype=torch.int32) - 1
            impl.attend(self.zeros(tokens, impl.num_heads, impl.head_size), cache, slots)


class SparseBackend(LatentBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *LatentBackend.supported_kv_cache_dtypes,  # 8-bit ones are declined below, with the way out
        _PACKED,
    ]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, block_size, _TAIL.stop if cache_dtype_str == _PACKED else head_size

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        """The indexer's, whose cache shares these pages. The least is also vLLM's default."""
        return [MultipleOf(64)]

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """vLLM's indexer doesn't."""
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        if kv_cache_dtype == _PACKED and (head_size, dtype) != (_PACKED_HEAD_SIZE, torch.bfloat16):
            return f"{_PACKED} needs a bfloat16 model with latents of {_PACKED_HEAD_SIZE} columns"
        if kv_cache_dtype != _PACKED and (kv_cache_dtype or "").startswith("fp8"):
            return f"an FP8 cache for sparse MLA must be --kv-cache-dtype {_PACKED}"
        config = get_current_vllm_config_or_none()
        if config and getattr(config.attention_config, "hisparse_config", None) is not None:
            return "HiSparse not supported"
        return super().supports_combination(head_size, dtype, kv_cache_dtype, *others)
