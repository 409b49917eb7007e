"""Turns a BlockMask's lists of blocks into a table with an entry for each block."""

import weakref
from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError

_PARTIAL, _FULL, _CORRUPT = 1, 2, 3  # and 0 for a hidden block
_UNLIMITED = 1 << 30  # the block size of a mask that fits any length
_tables: weakref.WeakKeyDictionary[Any, tuple[object, list[Tensor], Tensor]]
_tables = weakref.WeakKeyDictionary()


def _build(lists: list[Tensor], columns: int) -> Tensor:
    counts = lists[0]
    table = counts.new_zeros((*counts.shape, columns + 1), dtype=torch.int32)
    expected = torch.zeros_like(counts, dtype=torch.int64)
    for state, counts, blocks in zip((_PARTIAL, _FULL), lists[::2], lists[1::2], strict=False):
        listed = torch.arange(blocks.shape[-1], device=blocks.device) < counts[..., None]
        listed &= (blocks >= 0) & (blocks < columns)
        table.scatter_(-1, torch.where(listed, blocks, columns).long(), state)
        expected += torch.where(counts < 0, columns + 1, counts)
    # A row falls short if it lists a block twice or outside the keys, or counts past its list.
    is_corrupt = (table[..., :columns] > 0).sum(-1) != expected
    table.masked_fill_(is_corrupt[..., None], _CORRUPT)
    return table[..., :columns][(None,) * (4 - table.ndim)]


def _table(mask: Any, columns: int) -> Tensor:
    lists = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is not None:
        lists += [mask.full_kv_num_blocks, mask.full_kv_indices]
    if torch.compiler.is_dynamo_compiling():
        return _build(lists, columns)
    on_gpu = lists[0].is_cuda
    if any(t.is_inference() for t in lists) or (
        on_gpu and torch.cuda.is_current_stream_capturing()
    ):
        return _build(lists, columns)  # a change to the lists wouldn't be noticed
    stream = on_gpu and torch._C._cuda_getCurrentRawStream(lists[0].device.index)
    state = columns, stream, [(id(t), t._version) for t in lists]
    known = _tables.get(mask)
    if known is None or known[0] != state:
        known = _tables[mask] = state, lists, _build(lists, columns)
    return known[2]


def blocks_of(mask: Any, query: Tensor, key: Tensor) -> tuple[Tensor, int, int, Any]:
    """The table, the queries and the keys in a block, and the mask of the partial blocks."""
    if not hasattr(mask, "kv_num_blocks"):
        raise TypeError(
            f"block_mask must be a BlockMask, not {type(mask).__name__}; or pass mask_mod="
        )
    rows, columns = mask.BLOCK_SIZE
    lengths = query.shape[2], key.shape[2]
    if (rows, columns) != (_UNLIMITED, _UNLIMITED) and tuple(mask.seq_lengths) != lengths:
        raise InvalidArgumentError(
            f"block_mask is for the lengths {tuple(mask.seq_lengths)}, but query and key have "
            f"{lengths}; make a new one, or pass mask_mod= instead"
        )
    table = _table(mask, -(-lengths[1] // columns) if lengths[1] > 0 else 1)
    batch, heads, count, _ = table.shape
    if (
        batch not in (1, query.shape[0])
        or heads not in (1, query.shape[1])
        or count * rows < lengths[0]
    ):
        raise InvalidArgumentError(
            f"block_mask covers {[batch, heads, count * rows]} batches, heads and queries, "
            f"but query is {list(query.shape)}"
        )
    return table, rows, columns, mask.mask_mod
