"""scaled_dot_product_attention on jagged nested tensors, which are packed sequences."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

from attnc._errors import UnsupportedError
from attnc.torch._flash import flash_attn_varlen_func


def sequences_of(operands: Any, options: dict[str, Any]) -> list[Any]:
    """Checks each, which is [batch, heads, ragged length, size], and puts its heads inside."""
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
    return [q, k, v]


def _longest(sequences: Any) -> int:
    return int(sequences._get_max_seqlen())


def on_jagged(
    operands: Any, options: dict[str, Any], longest: Callable[[Any], int] = _longest
) -> Tensor:
    q, k, v = sequences_of(operands, options)
    out = flash_attn_varlen_func(
        q.values(),
        k.values(),
        v.values(),
        q.offsets().int(),
        k.offsets().int(),
        longest(q),
        longest(k),
        dropout_p=options["dropout_p"],
        softmax_scale=options["scale"],
        causal=options["is_causal"],
        deterministic=options["deterministic"],
        schedule=options["schedule"],
    )
    known = {"min_seqlen": q._maybe_min_seqlen, "max_seqlen": q._maybe_max_seqlen}
    # The public constructor refuses to run while a compiler traces it.
    nested: Tensor = nested_view_from_values_offsets_lengths(out, q.offsets(), None, **known)  # type: ignore[no-untyped-call]
    return nested.transpose(1, 2)
