"""Attention on PyTorch's tensors: CUDA ones run a generated kernel, CPU ones the interpreter."""

import importlib
from typing import TYPE_CHECKING

import torch

from attnc._versions import check_version

check_version("torch", torch.__version__)

from attnc.torch import _routing
from attnc.torch._backend import registration as _registration
from attnc.torch._eager import detours as _detours
from attnc.torch._eager.step import Step
from attnc.torch._sdpa import scaled_dot_product_attention

_detours.rerouted, _detours.on_dtensors = _routing.rerouted, _routing.on_dtensors
_registration.register()

if TYPE_CHECKING:
    from attnc.torch._aten import use_as_flash_attention
    from attnc.torch._backend.report import compile_report
    from attnc.torch._compile.ops import register_ops
    from attnc.torch._flash import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
    )
    from attnc.torch._flash_mla import (
        flash_mla_sparse_fwd,
        flash_mla_with_kvcache,
        get_mla_metadata,
    )
    from attnc.torch._flex import flex_attention
    from attnc.torch._fuse import fuse
    from attnc.torch._fused_function import Fused
    from attnc.torch._kvcache import flash_attn_with_kvcache
    from attnc.torch._merge import merge_attention
    from attnc.torch._provided.modules import provide_flash_attn
    from attnc.torch._quantize import dequantize_cache, quantize_cache
    from attnc.torch._write import write_cache

__all__ = [
    "Fused",
    "Step",
    "compile_report",
    "dequantize_cache",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flex_attention",
    "fuse",
    "get_mla_metadata",
    "merge_attention",
    "provide_flash_attn",
    "quantize_cache",
    "register_ops",
    "scaled_dot_product_attention",
    "use_as_flash_attention",
    "write_cache",
]

# Each is imported on first use, so that a program waits only for what it calls.
_MODULES = {name: "_flash" for name in __all__ if name.endswith("_func")} | {
    "Fused": "_fused_function",
    "compile_report": "_backend.report",
    "dequantize_cache": "_quantize",
    "flash_attn_with_kvcache": "_kvcache",
    "flash_mla_sparse_fwd": "_flash_mla",
    "flash_mla_with_kvcache": "_flash_mla",
    "flex_attention": "_flex",
    "fuse": "_fuse",
    "get_mla_metadata": "_flash_mla",
    "merge_attention": "_merge",
    "provide_flash_attn": "_provided.modules",
    "quantize_cache": "_quantize",
    "register_ops": "_compile.ops",
    "use_as_flash_attention": "_aten",
    "write_cache": "_write",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    globals()[name] = getattr(module, name)
    return globals()[name]
