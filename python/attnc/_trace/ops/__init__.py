"""PyTorch's ops on `Value`s. Each function has the signature of the ops that it is named for."""

from attnc._trace.ops import elementwise, factories, indexing, layers, layout, products, reductions
from attnc._trace.ops.registry import OPS, VIEWS

__all__ = [
    "OPS",
    "VIEWS",
    "elementwise",
    "factories",
    "indexing",
    "layers",
    "layout",
    "products",
    "reductions",
]
