"""PyTorch's ops on `Value`s. Each function has the signature of the ops that it is named for."""

from attnc.torch._trace.ops import (
    casts,
    elementwise,
    factories,
    indexing,
    layers,
    layout,
    lookups,
    precision,
    products,
    ranks,
    reductions,
)
from attnc.torch._trace.ops.registry import OPS, VIEWS

__all__ = [
    "OPS",
    "VIEWS",
    "casts",
    "elementwise",
    "factories",
    "indexing",
    "layers",
    "layout",
    "lookups",
    "precision",
    "products",
    "ranks",
    "reductions",
]
