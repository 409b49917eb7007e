"""scaled_dot_product_attention on jagged nested tensors, which are packed sequences."""

from typing import Any

import torch
from torch import Tensor

from attnc._errors import UnsupportedError
from attnc.torch._flash import flash_attn_varlen_func


def on_jagged(operands: Any, options: dict[str, Any]) -> Tensor:
    """Each is [batch, heads, ragged length, size]."""
    if len(operands) > 3 or options["return_lse"]:
        raise UnsupportedError("nested tensors take no attn_mask, and give no LSE")
    if not all(x.is_nested and x.ndim == 4 and x._ragged_idx == 2 for x in operands):
        raise UnsupportedError("query, key and value must all be [batch, heads, jagged, size]")
    q, k, v = (x.transpose(1, 2) for x in operands)
    if any(x.lengths() is not None for x in (q, k, v)):
        raise UnsupportedError("a nested tensor has gaps between its sequences; call contiguous()")
    if k.shape[1] != v.shape[1] or (options["is_causal"] and q.shape[1] != k.shape[1]):
        raise UnsupportedError("key and value must share their offsets, and so must a causal query")
    if k.shape[2] != q.shape[2] and not options["enable_gqa"]:
        raise UnsupportedError("key has other heads than query; for grouped heads, set enable_gqa")
    out = flash_attn_varlen_func(
        q.values(),
        k.values(),
        v.values(),
        q.offsets().int(),
        k.offsets().int(),
        q._get_max_seqlen(),
        k._get_max_seqlen(),
        dropout_p=options["dropout_p"],
        softmax_scale=options["scale"],
        causal=options["is_causal"],
        deterministic=options["deterministic"],
        schedule=options["schedule"],
    )
    longest = q._get_max_seqlen()
    return torch.nested.nested_tensor_from_jagged(out, q.offsets(), max_seqlen=longest).transpose(
        1, 2
    )
