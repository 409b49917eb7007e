"""The variants that FlashAttention-4 has no option for, in the CuTe DSL. Importing this needs it.

Each index is a vector. Where a function reads a table, the vectors hold one element.
"""

from typing import Any

import cutlass
from cutlass import cute
from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
from flash_attn.cute.utils import scalar_to_ssa


@cute.jit
def window_and_first(b: Any, h: Any, i: Any, j: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    return (j <= i) & ((i - j < 1024) | (j < 4))


@cute.jit
def prefix_lm(b: Any, h: Any, i: Any, j: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    return (j <= i) | (j < scalar_to_ssa(aux_tensors[0][b[0]], cutlass.Int32))


@cute.jit
def documents(b: Any, h: Any, i: Any, j: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    of_query = scalar_to_ssa(aux_tensors[0][b[0], i[0]], cutlass.Int32)
    of_key = scalar_to_ssa(aux_tensors[0][b[0], j[0]], cutlass.Int32)
    return (j <= i) & (of_query == of_key)


@cute.jit
def neighbourhood(b: Any, h: Any, i: Any, j: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    rows = scalar_to_ssa((i[0] >> 6) - (j[0] >> 6), cutlass.Int32)
    columns = scalar_to_ssa((i[0] & 63) - (j[0] & 63), cutlass.Int32)
    return (rows <= 8) & (rows >= -8) & (columns <= 8) & (columns >= -8)


@cute.jit
def alibi(
    s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    """For 16 heads. The slope is computed: with a table, FA4 wraps every index by a division."""
    slope = cute.math.exp2((h + 1).to(cutlass.Float32) * -0.5, fastmath=True)
    return s + slope * (kv_idx - q_idx).to(cutlass.Float32)


@cute.jit
def bias_gradient(
    ds: Any, s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    return ds


@cute.jit
def relative_bias(
    s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    place = cutlass.min(cutlass.max(kv_idx[0] - q_idx[0] + 128, 0), 256)
    return s + scalar_to_ssa(aux_tensors[0][h[0], place], cutlass.Float32)


# Keywords of `flash_attn_func`, for each variant.
OPTIONS: dict[str, dict[str, Any]] = {
    "window-and-first": {"mask_mod": window_and_first},
    "prefix-lm": {"mask_mod": prefix_lm},
    "documents": {"mask_mod": documents},
    "neighbourhood-2d": {"mask_mod": neighbourhood},
    "block-table": {},  # each of its blocks is wholly visible or hidden
    "alibi": {"causal": True, "score_mod": alibi, "score_mod_bwd": bias_gradient},
    "relative-bias": {"score_mod": relative_bias},
}


def sparsity(blocks: Any) -> dict[str, Any]:
    """The keywords that pass the lists of a BlockMask, for both passes."""

    def lists(side: str) -> Any:
        names = (f"{x}{side}_{field}" for x in ("", "full_") for field in ("num_blocks", "indices"))
        tensors = (getattr(blocks, name) for name in names)
        return BlockSparseTensorsTorch(*tensors, block_size=blocks.BLOCK_SIZE)

    return {"block_sparse_tensors": lists("kv"), "block_sparse_tensors_bwd": lists("q")}
