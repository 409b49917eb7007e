"""What the back ends for ordinary and for latent attention share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)

from attnc._errors import UnsupportedError
from attnc.torch import flash_attn_varlen_func

_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_CODES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
# A step's longest request is rounded up to one of these, so that there are few kernels to compile.
_QUERY_LENGTHS = 1, 64, 1024, 8192
# Packed keys get another kernel where their mean length is short: one length on each side of that.
MEAN_LENGTHS = 1, 256


def as_stored(cache: Tensor, cache_dtype: str) -> Tensor:
    """vLLM keeps FP8 as bytes."""
    return cache.view(_CODES[cache_dtype]) if cache_dtype in _CODES else cache


def descale(scale: Tensor, cache_dtype: str) -> Tensor | None:
    return scale if cache_dtype in _CODES else None


@dataclass
class Requests:
    """Those of one step. The tables are vLLM's own, which it changes in place between replays.

    The two lengths only choose a kernel, so a CUDA graph is right for any requests that fit it.
    """

    tokens: int
    most_queries: int
    most_keys: int
    starts: Tensor
    lengths: Tensor
    pages: Tensor
    causal: bool = True

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Any:
        """To the requests' pages of two pools."""
        return flash_attn_varlen_func(
            q,
            keys,
            values,
            self.starts,
            None,
            self.most_queries,
            self.most_keys,
            causal=self.causal,
            block_table=self.pages,
            seqused_k=self.lengths,
            **options,
        )


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *_HALVES, *_CODES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        """Any size is right, but vLLM would give a layer with a window the smallest."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        if kv_cache_dtype in _CODES and head_size % 16:
            return "an FP8 cache needs a head size that is a multiple of 16"
        if _HALVES.get(kv_cache_dtype or "auto", dtype) != dtype:
            return "a 16-bit cache must have the model's type"
        config = get_current_vllm_config_or_none()
        model = config and config.model_config
        if model and (model.is_diffusion or model.rswa_window is not None):
            return "a mask that differs by request not supported"
        if config and config.parallel_config.decode_context_parallel_size > 1:
            return "decode context parallelism not supported"
        return None


class Builder(AttentionMetadataBuilder):
    """vLLM makes one for each group of layers as it starts, so this also compiles their kernels."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._query_lengths = sorted({*_QUERY_LENGTHS, 1 + vllm_config.num_speculative_tokens})
        self._most_keys: int = vllm_config.model_config.max_model_len
        most = self.rounded(vllm_config.scheduler_config.max_num_batched_tokens)
        starts = torch.arange(2, dtype=torch.int32, device=device)
        tables = starts, starts[1:], starts.new_zeros(1, 1)
        samples = [
            Requests(1, n, self._most_keys, *tables) for n in self._query_lengths if n <= most
        ]
        with torch.no_grad():
            for name in layer_names:
                self.warm_up(vllm_config.compilation_config.static_forward_context[name], samples)

    @abstractmethod
    def warm_up(self, layer: Any, samples: list[Requests]) -> None:
        """Calls each kernel that the layer may need. A sample has one token, in page 0."""

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.vllm_config.model_config.dtype
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def rounded(self, queries: int) -> int:
        return next((n for n in self._query_lengths if queries <= n), self._query_lengths[-1])

    def requests(self, step: CommonAttentionMetadata) -> Requests:
        if isinstance(step.causal, Tensor):
            raise UnsupportedError(
                "only some of this model's requests are causal, and attnc's back end has one mask "
                "for all; choose another --attention-backend"
            )
        most = self.rounded(step.max_query_len), self._most_keys
        tables = step.query_start_loc, step.seq_lens, step.block_table_tensor
        return Requests(step.num_actual_tokens, *most, *tables, step.causal)
