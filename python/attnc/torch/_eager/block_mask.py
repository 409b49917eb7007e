"""A BlockMask as a table with an entry for each block, and what the entries mean."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError
from attnc.torch._eager.checking import is_capturing

_PARTIAL, FULL, _CORRUPT = 1, 2, 3  # and 0 for a hidden block
UNLIMITED = 1 << 30  # the block size of a mask that fits any length

# The table, which is [batch or 1, heads or 1, rows of blocks, columns of blocks]; the queries and
# the keys in a block; and the mask of the partial blocks. The tracer follows a plain tuple fastest.
Blocks = tuple[Any, int, int, Callable[..., Any]]


class _Built(NamedTuple):
    state: object
    lists: list[Tensor]  # held, so that their ids aren't used again
    table: Tensor


_tables: weakref.WeakKeyDictionary[Any, _Built] = weakref.WeakKeyDictionary()


def _entry(table: Any, b: Any, h: Any, row: Any, column: Any) -> Any:
    return table[b if table.shape[0] > 1 else 0, h if table.shape[1] > 1 else 0, row, column]


def as_mask_mod(blocks: Blocks) -> Callable[..., Any]:
    table, rows, columns, mask_mod = blocks

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        entry = _entry(table, b, h, i // rows, j // columns)
        # 1 is _PARTIAL. The tracer would make a named number one of the kernel's arguments.
        return (entry > 0) & ((entry > 1) | mask_mod(b, h, i, j))

    return visible


def row_entry(table: Any, b: Any, h: Any, row: Any) -> Any:
    """Above FULL if that row's lists make no sense.

    All its entries say so. Reading just the first lets a kernel test once for all the keys.
    """
    return _entry(table, b, h, row, 0)


def build_table(lists: list[Tensor], columns: int) -> Tensor:
    counts = lists[0]
    table = counts.new_zeros((*counts.shape, columns + 1), dtype=torch.int32)
    expected = torch.zeros_like(counts, dtype=torch.int64)
    for state, counts, blocks in zip((_PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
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
        return build_table(lists, columns)
    counts = lists[0]
    if any(t.is_inference() for t in lists) or is_capturing(counts):
        return build_table(lists, columns)  # a change to the lists wouldn't be noticed
    stream = counts.is_cuda and torch._C._cuda_getCurrentRawStream(counts.device.index)
    state = columns, stream, [(id(t), t._version) for t in lists]
    known = _tables.get(mask)
    if known is None or known.state != state:
        if torch.compiler.is_exporting():  # a fake table mustn't be kept
            return build_table(lists, columns)
        with torch._C._DisableTorchDispatch():  # a selective checkpoint's two runs must be alike
            known = _tables[mask] = _Built(state, lists, build_table(lists, columns))
    return known.table


def blocks_of(mask: Any, query: Tensor, key: Tensor) -> Blocks:
    if not hasattr(mask, "kv_num_blocks"):
        raise TypeError(
            f"block_mask must be a BlockMask, not {type(mask).__name__}; or pass mask_mod="
        )
    rows, columns = mask.BLOCK_SIZE
    lengths = query.shape[2], key.shape[2]
    if (rows, columns) != (UNLIMITED, UNLIMITED) and tuple(mask.seq_lengths) != lengths:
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
