"""Rounds a number to a narrower float as PyTorch does: to nearest even, by way of float32."""

import ctypes
import math
import struct


def to_float32(value: float) -> float:
    return ctypes.c_float(value).value


def to_float16(value: float) -> float:
    try:
        return float(struct.unpack("e", struct.pack("e", to_float32(value)))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def to_bfloat16(value: float) -> float:
    if math.isnan(value):
        return value
    (bits,) = struct.unpack("I", struct.pack("f", to_float32(value)))
    bits += 0x7FFF + (bits >> 16 & 1)
    return float(struct.unpack("f", struct.pack("I", bits & 0xFFFF0000))[0])
