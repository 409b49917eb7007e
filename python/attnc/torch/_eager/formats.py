"""Reads a cache's format from its type, its width and the shape of its scales."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc import _library as c
from attnc._errors import InvalidArgumentError
from attnc._handles import Format, Layout
from attnc.torch._eager.arguments import FLOATS, as_given, expect, heads_first
from attnc.torch._eager.launcher import DTYPES
from attnc.torch._eager.layouts import broadcast_shape, expanded

BYTE_CODES = {
    torch.float8_e4m3fn: c.CODES_E4M3,
    torch.float8_e5m2: c.CODES_E5M2,
    torch.int8: c.CODES_INT8,
}
_PACKED_CODES = {6: c.CODES_INT6, 4: c.CODES_INT4}
_LIMITS = torch.finfo(torch.float32)


class Stored(NamedTuple):
    """Queries, keys or values."""

    format: Format
    size: int  # of a row, in numbers
    scales: Layout | None


def packed_bits(name: str, cache: Tensor, size: int) -> int:
    """Of each of the `size` codes in a row of bytes."""
    for bits in _PACKED_CODES:
        if cache.shape[-1] * 8 == size * bits:
            return bits
    raise InvalidArgumentError(
        f"{name} is uint8 with rows of {cache.shape[-1]} bytes, but {size} codes take "
        f"{size / 2:g} at 4 bits and {size * 3 / 4:g} at 6; for 8 bits, use torch.int8"
    )


def _row_scales(name: str, scales: Tensor, cache: Tensor, size: int, codes: int) -> Stored:
    layout = as_given(scales)
    if scales.ndim < cache.ndim:
        layout = Layout((*layout.shape, 1), (*layout.strides, 1))
    groups = layout.shape[-1]
    if layout.shape[:-1] != cache.shape[:-1] or groups == 0 or size % groups:
        raise InvalidArgumentError(
            f"{name} is {list(scales.shape)}; scales by token or group must be "
            f"{list(cache.shape[:-1])} and then a number of groups that divides {size}"
        )
    kind = (c.SCALES_TOKEN, 0) if groups == 1 else (c.SCALES_GROUP, size // groups)
    return Stored(Format(codes, *kind, DTYPES[scales.dtype]), size, heads_first(layout))


def scalar_scale(name: str, scale: float) -> float:
    if not _LIMITS.tiny <= scale <= _LIMITS.max:
        raise InvalidArgumentError(f"{name} is {scale}; it must be positive and finite")
    return float(scale)


def widened(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel reads new rows in 16 bits, which hold every 8-bit code exactly."""
    return codes.detach().to(dtype, memory_format=torch.contiguous_format)


def block_sizes(given: Any) -> tuple[int, int]:
    """Of the queries, and of the keys and values; 0 where scales aren't by block."""
    if given is None:
        return 0, 0
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or not all(type(size) is int and 0 < size < 2**29 for size in pair):
        raise InvalidArgumentError(
            f"descale_block is {given!r}; it must be a positive number of tokens, or two of them"
        )
    return pair[0], pair[1]


def stored_as(
    cache: Tensor, bits: int, name: str, scales: Any, shape: tuple[int, int], block: int
) -> Stored:
    """`bits` are those of a cache of uint8. `name` is that of the scales, `shape` that of scales by
    head, and `block` the tokens that share a scale, if any do.
    """
    codes, size = BYTE_CODES.get(cache.dtype, c.CODES_PLAIN), cache.shape[-1]
    if cache.dtype == torch.uint8:
        codes, size = _PACKED_CODES[bits], size * 8 // bits
    if not isinstance(scales, Tensor):
        return Stored(
            Format(codes, c.SCALES_NONE if scales is None else c.SCALES_TENSOR), size, None
        )
    expect(name, scales, scales.shape, FLOATS)
    if block and scales.ndim > 2:
        blocks = -(-cache.shape[-3] // block)
        expect(name, scales, [shape[0], cache.shape[-2], blocks], FLOATS)
        by_block = Format(codes, c.SCALES_BLOCK, block, DTYPES[scales.dtype])
        return Stored(by_block, size, as_given(scales))
    if scales.ndim > 2:
        return _row_scales(name, scales, cache, size, codes)
    if broadcast_shape([scales.shape, shape]) != shape:
        raise InvalidArgumentError(
            f"{name} is {list(scales.shape)}; it must broadcast to {list(shape)}, the batch and "
            f"the heads, or be {[*cache.shape[:-1], 1]} for a scale by token"
        )
    by_head = Format(codes, c.SCALES_HEAD, 0, DTYPES[scales.dtype])
    return Stored(by_head, size, expanded(as_given(scales), shape))
