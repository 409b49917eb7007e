"""The arguments of FlashAttention's functions, and the views of them that a kernel takes."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import Layout

FLOATS = torch.float32, torch.float16, torch.bfloat16
_HEADS_FIRST = operator.itemgetter(0, 2, 1, 3)
_MAY_BE_NUMBERS = "cache_seqlens", "q_descale", "k_descale", "v_descale"
_ONLY_FOR = {"seqused_q": "varlen", "seqused_k": "varlen", "cu_seqlens_k_new": "kvcache"}
NAMES = {
    "dense": "flash_attn_func",
    "varlen": "flash_attn_varlen_func",
    "kvcache": "flash_attn_with_kvcache",
}
NO_WINDOW = -1, -1
Window = tuple[int | None, int | None] | None


class Given(NamedTuple):
    """The arguments that are tensors, or else None or a number."""

    q: Any
    keys: Any
    values: Any
    new_keys: Any
    new_values: Any
    rotary_cos: Any
    rotary_sin: Any
    cache_seqlens: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    block_table: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    alibi_slopes: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any
    sinks: Any
    seqused_q: Any
    seqused_k: Any
    cu_seqlens_k_new: Any
    out: Any


class Settings(NamedTuple):
    function: str  # "dense", "varlen" or "kvcache"
    scale: Any
    causal: Any
    window: Any
    softcap: Any
    interleaved: Any
    splits: Any
    longest_queries: Any
    longest_keys: Any
    return_lse: Any
    return_key_weights: Any
    batch_invariant: Any
    schedule: Any
    descale_block: Any
    int8_qk: Any
    chunk: Any
    dropout: float
    trains: bool = False  # autograd records the call

    def label(self, field: str) -> str:
        """What the caller knows a field of `Given` as."""
        suffix = "_cache" if self.function == "kvcache" else ""
        names = {"keys": f"k{suffix}", "values": f"v{suffix}", "new_keys": "k", "new_values": "v"}
        return names.get(field, field)


# A warm call keeps both as plain tuples, which are quicker to make, and finds a field by its place.
Q, KEYS, VALUES = map(Given._fields.index, ("q", "keys", "values"))
NEW_KEYS, NEW_VALUES = map(Given._fields.index, ("new_keys", "new_values"))
BLOCK_TABLE, CU_SEQLENS_Q = map(Given._fields.index, ("block_table", "cu_seqlens_q"))
K_DESCALE, V_DESCALE = map(Given._fields.index, ("k_descale", "v_descale"))
OUT = Given._fields.index("out")
FUNCTION, RETURN_LSE = map(Settings._fields.index, ("function", "return_lse"))
# How many fields of each come before those that `attend` adds from its keywords.
LEADING_GIVEN = Given._fields.index("q_descale")
LEADING_SETTINGS = Settings._fields.index("return_key_weights")


def check_plain(name: str, item: object, first_name: str, first: Tensor) -> None:
    """Refuses all but a plain tensor on the device of the call's first."""
    if not isinstance(item, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(item).__name__}")
    if item.is_nested or item.layout != torch.strided:
        raise UnsupportedError(f"{name} is nested or sparse; pass a dense tensor")
    if item.is_neg():
        raise UnsupportedError(f"{name} is a negated view; pass {name}.resolve_neg()")
    if item.device != first.device:
        raise InvalidArgumentError(
            f"{name} is on {item.device}, and {first_name} is on {first.device}; put all on one "
            "device"
        )


def check_kinds(given: Given, settings: Settings) -> None:
    """Refuses all but plain tensors on one device."""
    needed = ["q", "keys", "values"]
    if settings.function == "varlen":
        needed.append("cu_seqlens_q")
        if given.block_table is None or given.seqused_k is None:
            needed.append("cu_seqlens_k")
    for field, item in zip(given._fields, given, strict=True):
        if item is None and field not in needed:
            continue
        if (owner := _ONLY_FOR.get(field, settings.function)) != settings.function:
            raise TypeError(f"{NAMES[settings.function]}() takes no {field}; {NAMES[owner]}() does")
        kind = numbers.Integral if field == "cache_seqlens" else numbers.Real
        if field not in _MAY_BE_NUMBERS or not isinstance(item, kind):
            check_plain(settings.label(field), item, "q", given.q)


def _not_a_window(window: object) -> TypeError:
    return TypeError(
        f"window_size is {window}; it must be (left, right), each an integer, with -1 for no limit"
    )


def as_window(window: Any) -> tuple[Any, ...]:
    if window is None:
        return NO_WINDOW
    if type(window) in (int, float):
        raise _not_a_window(window)
    return tuple(window)


def sides_of(window: Sequence[Any]) -> list[int]:
    """With -1 for no limit."""
    if any(isinstance(side, float) for side in window):
        raise _not_a_window(window)
    return [-1 if side is None else operator.index(side) for side in window]


def result_type(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


class Feed(NamedTuple):
    """One of a kernel's inputs."""

    field: str  # of `Given`
    dtype: torch.dtype
    layout: Layout
    offset: int = 0  # in bytes


def expect(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: Sequence[torch.dtype]
) -> None:
    """A word in `shape` stands for any size."""
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any(a != b for a, b in sizes if not isinstance(b, str)):
        wanted = ", ".join(map(str, shape))
        raise InvalidArgumentError(f"{name} is {list(tensor.shape)}; it must be [{wanted}]")
    if tensor.dtype not in dtypes:
        raise InvalidArgumentError(
            f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}"
        )


def as_given(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride())


def heads_first(layout: Layout) -> Layout:
    """From [batch, tokens, heads, size], or [tokens, heads, size] as a batch of one."""
    shape, strides = layout
    if len(shape) == 3:
        shape, strides = (1, *shape), (0, *strides)
    return Layout(_HEADS_FIRST(shape), _HEADS_FIRST(strides))
