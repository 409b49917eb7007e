"""Attention on PyTorch's tensors: CUDA ones run a generated kernel, CPU ones the interpreter."""

from attnc.torch._sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
