"""Attention on PyTorch's tensors: CUDA ones run a generated kernel, CPU ones the interpreter."""

import importlib
from typing import TYPE_CHECKING

from attnc.torch._sdpa import scaled_dot_product_attention

if TYPE_CHECKING:
    from attnc.torch._flex import flex_attention
    from attnc.torch._fuse import Fused, fuse

__all__ = ["Fused", "flex_attention", "fuse", "scaled_dot_product_attention"]

_NEED_THE_TRACER = {"flex_attention": "_flex", "fuse": "_fuse", "Fused": "_fuse"}


def __getattr__(name: str) -> object:
    if name not in _NEED_THE_TRACER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_NEED_THE_TRACER[name]}")
    globals()[name] = getattr(module, name)
    return globals()[name]
