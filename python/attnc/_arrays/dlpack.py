"""Borrows an array's memory through the DLPack protocol."""

import ctypes
import math
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

from attnc import _library as c
from attnc._errors import InvalidArgumentError
from attnc._handles import ElementType, Layout, Place

ELEMENT_TYPES: dict[str, ElementType] = {
    "float16": (c.CODE_FLOAT, 16, 1),
    "bfloat16": (c.CODE_BFLOAT, 16, 1),
    "float32": (c.CODE_FLOAT, 32, 1),
    "float8_e4m3fn": (c.CODE_FLOAT8_E4M3FN, 8, 1),
    "float8_e5m2": (c.CODE_FLOAT8_E5M2, 8, 1),
    "bool": (c.CODE_BOOL, 8, 1),
    "int8": (c.CODE_INT, 8, 1),
    "uint8": (c.CODE_UINT, 8, 1),
    "int32": (c.CODE_INT, 32, 1),
    "int64": (c.CODE_INT, 64, 1),
}
CPU: Place = (c.DEVICE_CPU, 0)

_VERSION = (1, 1)  # the first with 8-bit floats
_DEVICE_PINNED, _DEVICE_MANAGED = 3, 13
_READ_ONLY, _COPIED = 1, 2
_LEGACY_STREAM = 1  # the protocol forbids 0, which is ambiguous

# Prototypes of our own, since other packages set the argtypes of those in ctypes.pythonapi.
_is_capsule = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", c.Tensor),
    )


class Borrowed(NamedTuple):
    """Valid while it lives. The capsule is never marked as used, so it frees itself."""

    address: int
    dtype: ElementType
    layout: Layout
    capsule: object


def compact(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def describe(place: Place) -> str:
    return "cpu" if place == CPU else f"cuda:{place[1]}"


def place_of(name: str, array: Any) -> Place:
    if not (hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__")):
        raise InvalidArgumentError(
            f"'{name}' is of type {type(array).__name__}; pass an array that has __dlpack__, "
            "such as NumPy's or CuPy's"
        )
    kind, ordinal = map(int, array.__dlpack_device__())
    if kind in (c.DEVICE_CPU, _DEVICE_PINNED):
        return CPU
    if kind in (c.DEVICE_CUDA, _DEVICE_MANAGED):
        return c.DEVICE_CUDA, ordinal
    raise InvalidArgumentError(
        f"'{name}' is on a device of DLPack's type {kind}; move it to a CUDA GPU or the CPU"
    )


def _export(name: str, array: Any, stream: int | None) -> object:
    """The producer makes `stream` wait for the work that it has queued on the array."""
    options = {} if stream is None else {"stream": stream or _LEGACY_STREAM}
    try:
        try:
            return array.__dlpack__(max_version=_VERSION, **options)
        except TypeError:  # a producer from before DLPack 1.0
            return array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"'{name}' can't be shared through DLPack: {error}") from error


def _strides_of(tensor: c.Tensor) -> tuple[int, ...]:
    """CuPy divides a negative stride in bytes by the element's size as if it were unsigned."""
    period = 2**64 // max(tensor.dtype.bits // 8, 1)
    strides: list[int] = tensor.strides[: tensor.ndim]
    return tuple(x - period if period - 2**48 < x < period else x for x in strides)


def borrow(name: str, array: Any, stream: int | None, *, written: bool) -> Borrowed:
    """`stream` is the CUDA stream that will use the memory, or None on the CPU."""
    capsule = _export(name, array, stream)
    if _is_capsule(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.major != _VERSION[0]:
            raise InvalidArgumentError(
                f"'{name}' came as DLPack {managed.major}.{managed.minor}, but attnc reads "
                f"version {_VERSION[0]}; use an array library that still exports that"
            )
        if written and managed.flags & (_READ_ONLY | _COPIED):
            state = "read-only" if managed.flags & _READ_ONLY else "exported as a copy"
            raise InvalidArgumentError(
                f"'{name}' is {state}, but the kernel writes to it; pass a writable array"
            )
        tensor = managed.tensor
    elif _is_capsule(capsule, b"dltensor"):
        tensor = c.Tensor.from_address(_contents(capsule, b"dltensor"))
    else:
        raise InvalidArgumentError(
            f"the __dlpack__ of '{name}' returned {capsule!r}, and not an unused DLPack capsule"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    return Borrowed(
        (tensor.data or 0) + tensor.byte_offset,
        (tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes),
        Layout(shape, _strides_of(tensor)) if tensor.strides else compact(shape),
        capsule,
    )
