"""Converts a whole cache to and from codes and scales, in plain PyTorch, as appending does."""

import math
from typing import Literal

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError
from attnc.torch._eager.arguments import FLOATS

Codes = Literal["e4m3", "e5m2", "int8", "int6", "int4"]

_CODES = {  # the type that holds them, the largest, and their bits
    "e4m3": (torch.float8_e4m3fn, 448, 8),
    "e5m2": (torch.float8_e5m2, 57344, 8),
    "int8": (torch.int8, 127, 8),
    "int6": (torch.uint8, 31, 6),
    "int4": (torch.uint8, 7, 4),
}
_CODE_RUN = 16
_SCALE_BOUND = 2.0**100


def _described(codes: str) -> tuple[torch.dtype, int, int]:
    if codes not in _CODES:
        raise InvalidArgumentError(f"codes is {codes!r}; use one of {', '.join(_CODES)}")
    return _CODES[codes]


def _regrouped(fields: Tensor, bits: int, new_bits: int) -> Tensor:
    """Each row's bits, lowest first, as unsigned fields of another width."""
    run = math.lcm(bits, new_bits)
    old, new = (torch.arange(0, run, n, device=fields.device).int() for n in (bits, new_bits))
    runs = torch.unflatten(fields.int() & ((1 << bits) - 1), -1, (-1, len(old))) << old
    joined = runs.sum(-1, keepdim=True, dtype=torch.int32)
    return torch.flatten((joined >> new) & ((1 << new_bits) - 1), -2)


def _rounded_up(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """To a normal number of `dtype`."""
    limits = torch.finfo(dtype)
    scales = scales.clamp(max(limits.tiny, 1 / _SCALE_BOUND), min(limits.max, _SCALE_BOUND))
    unit = int(limits.eps / torch.finfo(torch.float32).eps)
    return ((scales.view(torch.int32) + (unit - 1)) & -unit).view(torch.float32)


def _spread(scales: Tensor, size: int) -> Tensor:
    """The scale of each element."""
    if scales.ndim > 2:
        return scales.float().repeat_interleave(size // scales.shape[-1], -1)
    return scales.float()[:, None, :, None] if scales.ndim == 2 else scales.float()[..., None]


def quantize_cache(
    cache: Tensor,
    codes: Codes,
    by: Literal["tensor", "head", "token"] | int = "token",
    scale_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Keys or values as codes, and the scales to pass as k_descale or v_descale.

    Args:
        cache: floats, [..., tokens, kv heads, size], with a size that is a multiple of 16.
        codes: "e4m3", "e5m2" and "int8" give a tensor of that type. "int6" and "int4" give uint8,
            with code c of a row at bit c * bits, lowest bits first.
        by: what shares a scale: the "tensor", a "head", a "token" of a head, or this many columns
            of one, a multiple of 16. The largest magnitude among them gets the largest code.
        scale_dtype: float32, float16 or bfloat16.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    dtype, largest, bits = _described(codes)
    if cache.ndim < 3 or cache.shape[-1] % _CODE_RUN or not cache.numel():
        raise InvalidArgumentError(
            f"cache is {list(cache.shape)}; it must be [..., tokens, kv heads, size] and not "
            f"empty, with a size that is a multiple of {_CODE_RUN}"
        )
    if scale_dtype not in FLOATS:
        raise InvalidArgumentError(
            f"scale_dtype is {scale_dtype}; use float32, float16 or bfloat16"
        )
    size = cache.shape[-1]
    group = size if by in ("tensor", "head", "token") else by
    if not isinstance(group, int) or group < 1 or group % _CODE_RUN or size % group:
        raise InvalidArgumentError(
            f"by is {by!r}; use 'tensor', 'head', 'token' or a multiple of {_CODE_RUN} that "
            f"divides {size}"
        )
    numbers = cache.float()
    tops = torch.unflatten(numbers.abs().nan_to_num(0, math.inf), -1, (-1, group)).amax(-1)
    if by in ("tensor", "head"):
        tops = tops.amax() if by == "tensor" else tops.reshape(-1, cache.shape[-2]).amax(0)
    # A GPU would multiply by a number's reciprocal, which can pass an exact scale.
    scales = _rounded_up(tops / torch.full_like(tops, largest), scale_dtype)
    numbers = (numbers / _spread(scales, size)).clamp(-largest, largest)
    if bits < 8:
        numbers = _regrouped((numbers.nan_to_num() + 0.5).floor(), bits, 8)
    elif dtype == torch.int8:
        numbers = numbers.nan_to_num().round()
    return numbers.to(dtype), scales.to(scale_dtype)


def dequantize_cache(cache: Tensor, codes: Codes, scales: Tensor) -> Tensor:
    """The float32 numbers that `quantize_cache`'s two results stand for."""
    dtype, largest, bits = _described(codes)
    if cache.dtype != dtype:
        raise InvalidArgumentError(f"cache is {cache.dtype}, but {codes} codes are held as {dtype}")
    if bits < 8:
        cache = (_regrouped(cache, 8, bits) ^ (largest + 1)) - (largest + 1)
    return cache.float() * _spread(scales, cache.shape[-1])
