"""Loads libattnc.so, and declares what attnc/attnc.h does."""

import ctypes
import os
import warnings
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p

from attnc._errors import Error, InvalidArgumentError, InvalidGraphError, UnavailableError
from attnc._location import nvrtc_folders, open_library

DEVICE_CPU, DEVICE_CUDA = 1, 2
CODE_INT, CODE_UINT, CODE_FLOAT, CODE_BFLOAT, CODE_BOOL = 0, 1, 2, 4, 6
CODE_FLOAT8_E4M3FN, CODE_FLOAT8_E5M2 = 10, 12
CAUSAL_NONE, CAUSAL_TOP_LEFT, CAUSAL_BOTTOM_RIGHT = range(3)
ROTARY_NONE, ROTARY_HALF, ROTARY_INTERLEAVED = range(3)
KEYS_DENSE, KEYS_CACHE, KEYS_PAGED, KEYS_PACKED, KEYS_CHOSEN = range(5)
LENGTHS_EACH, LENGTHS_OFFSETS, LENGTHS_SAME = range(3)
CODES_PLAIN, CODES_E4M3, CODES_E5M2, CODES_INT8, CODES_INT6, CODES_INT4 = range(6)
SCALES_NONE, SCALES_TENSOR, SCALES_HEAD, SCALES_TOKEN, SCALES_GROUP, SCALES_BLOCK = range(6)
ROLE_INPUT, ROLE_UPDATED, ROLE_OUTPUT, ROLE_SCALAR = range(4)

_EXCEPTIONS: dict[int, type[Exception]] = {
    1: InvalidArgumentError,
    2: InvalidGraphError,
    3: UnavailableError,
    6: MemoryError,
}


class Device(ctypes.Structure):
    _fields_ = (("type", c_int32), ("id", c_int32))


class DType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", Device),
        ("ndim", c_int32),
        ("dtype", DType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class CacheFormat(ctypes.Structure):
    _fields_ = (
        ("codes", c_int32),
        ("scales", c_int32),
        ("group_size", c_int32),
        ("scale_dtype", DType),
    )


class AttentionOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dtype", DType),
        ("causal", c_int32),
        ("head_size", c_int64),
        ("value_size", c_int64),
        ("group_size", c_int64),
        ("value_group_size", c_int64),
        ("return_lse", c_int32),
        ("has_scale", c_int32),
        ("scale", c_double),
        ("batch_hint", c_int64),
        ("heads_hint", c_int64),
        ("query_length_hint", c_int64),
        ("key_length_hint", c_int64),
        ("align_bottom_right", c_int32),
        ("has_window", c_int32),
        ("window_left", c_int64),
        ("window_right", c_int64),
        ("chunk_size", c_int64),
        ("softcap", c_double),
        ("alibi", c_int32),
        ("sinks", c_int32),
        ("rotary", c_int32),
        ("rotary_size", c_int32),
        ("score_formula", c_char_p),
        ("mask_formula", c_char_p),
        ("slopes_by_request", c_int32),
        ("sink_dtype", DType),
        ("angle_dtype", DType),
        ("key_layout", c_int32),
        ("page_size", c_int64),
        ("key_lengths", c_int32),
        ("slots", c_int32),
        ("left_pads", c_int32),
        ("packed_queries", c_int32),
        ("key_format", CacheFormat),
        ("value_format", CacheFormat),
        ("append", c_int32),
        ("hold_query_positions", c_int32),
        ("latent", c_int32),
        ("return_key_weights", c_int32),
        ("batch_invariant", c_int32),
        ("extra_inputs", c_char_p),
        ("score_region", c_char_p),
        ("mask_region", c_char_p),
        ("dropout", c_double),
        ("query_format", CacheFormat),
        ("int8_products", c_int32),
        ("reserved", c_int32),
        ("used_queries", c_int32),
        ("used_keys", c_int32),
        ("packed_new_keys", c_int32),
        ("append_codes", c_int32),
        ("tail_size", c_int64),
        ("like_flash_mla", c_int32),
        ("return_max_scores", c_int32),
    )


class MergeOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dtype", DType),
        ("parts", c_int32),
        ("value_size", c_int64),
    )


class WriteOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dtype", DType),
        ("slot_dtype", DType),
        ("head_size", c_int64),
        ("value_size", c_int64),
        ("key_format", CacheFormat),
        ("value_format", CacheFormat),
        ("latent", c_int64),
    )


class Extent(ctypes.Structure):
    _fields_ = (("factor", c_int64), ("symbol", c_char_p))


class Parameter(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("role", c_int32),
        ("dtype", DType),
        ("ndim", c_int32),
        ("has_default", c_int32),
        ("default_value", c_double),
        ("shape", Extent * 8),
    )


class CompileOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device", Device),
        ("gpu", c_char_p),
        ("schedule", c_char_p),
        ("line_info", c_int32),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("tensors", POINTER(Tensor)),
        ("tensor_count", c_size_t),
        ("scalars", POINTER(c_double)),
        ("scalar_count", c_size_t),
    )


class Event(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kind", c_int32),
        ("name", c_char_p),
        ("seconds", c_double),
    )


class Counter(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("count", ctypes.c_uint64), ("seconds", c_double))


ProgressCallback = ctypes.CFUNCTYPE(c_int32, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)


class TuneOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("candidates", c_int32),
        ("dry_run", c_int32),
        ("seconds_per_candidate", c_double),
        ("tolerance", c_double),
        ("progress", ProgressCallback),
        ("user_data", c_void_p),
    )


class Candidate(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("schedule", c_char_p),
        ("dropped", c_char_p),
        ("seconds", c_double),
        ("is_winner", c_int32),
    )


EventCallback = ctypes.CFUNCTYPE(None, POINTER(Event), c_void_p)
_LogCallback = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)


def _load() -> ctypes.CDLL:
    loaded = open_library()

    def declare(name: str, result: type | None, *arguments: type) -> None:
        function = getattr(loaded, f"attnc_{name}")
        function.restype, function.argtypes = result, arguments

    status, handle, new_handle = c_int32, c_void_p, POINTER(c_void_p)
    declare("version", c_char_p)
    declare("last_error", c_char_p)
    declare("set_log_callback", None, _LogCallback, c_void_p)
    declare("add_nvrtc_folder", status, c_char_p)
    declare("length_class", c_int64, c_int64)
    declare("query_length_class", c_int64, c_int64)
    declare("graph_create_attention", status, POINTER(AttentionOptions), new_handle)
    declare("graph_create_merge", status, POINTER(MergeOptions), new_handle)
    declare("graph_create_write", status, POINTER(WriteOptions), new_handle)
    declare("graph_text", c_char_p, handle)
    declare("graph_parse", status, c_char_p, c_size_t, c_char_p, new_handle)
    declare(
        "graph_create_backward", status, handle, POINTER(c_char_p), c_size_t, c_int32, new_handle
    )
    declare("graph_destroy", None, handle)
    declare("compile", status, handle, POINTER(CompileOptions), new_handle)
    declare("kernel_destroy", None, handle)
    declare("kernel_parameter_count", c_size_t, handle)
    declare("kernel_parameter_sized", status, handle, c_size_t, POINTER(Parameter), c_size_t)
    declare("check_requests", status, POINTER(AttentionOptions), handle, POINTER(Arguments))
    declare("call_create", status, handle, POINTER(Arguments), new_handle)
    # An array of addresses is passed as bytes, which are several times quicker to make.
    declare("call_workspace_size", status, handle, c_char_p, POINTER(c_size_t))
    for launch in "call_launch", "call_launch_planned":
        declare(launch, status, handle, c_char_p, c_void_p, c_size_t, c_void_p)
    declare("call_destroy", None, handle)
    declare("tune", status, handle, POINTER(Arguments), POINTER(TuneOptions), new_handle)
    declare("tuning_name", c_char_p, handle)
    declare("tuning_candidate_count", c_size_t, handle)
    declare("tuning_candidate", status, handle, c_size_t, POINTER(Candidate))
    declare("tuning_destroy", None, handle)
    declare("load_bundle", status, c_char_p)
    declare("set_never_compile", None, c_int32)
    declare("set_event_callback", None, EventCallback, c_void_p)
    declare("read_counter", status, c_int32, POINTER(Counter))
    return loaded


library = _load()

_notices: list[str] = []
_on_notice = _LogCallback(lambda message, _: _notices.append(message.decode(errors="replace")))
library.attnc_set_log_callback(_on_notice, None)


def check(status: int) -> None:
    """Raises the exception for a status that isn't success."""
    if status:
        raise _EXCEPTIONS.get(status, Error)(library.attnc_last_error().decode(errors="replace"))


def warn_of_notices() -> None:
    """Kept apart from the callback, where a warning that is an error would be lost."""
    while _notices:
        warnings.warn(f"attnc: {_notices.pop(0)}", RuntimeWarning, stacklevel=2)


def add_packaged_nvrtc() -> None:
    """Tells the library where NVIDIA's PyPI packages keep NVRTC."""
    for folder in nvrtc_folders():
        check(library.attnc_add_nvrtc_folder(os.fsencode(folder)))
