"""Compiles a graph's text, or the standard attention."""

import numbers
import re
from collections.abc import Mapping
from ctypes import sizeof
from typing import Any, Literal

from attnc import _library as c
from attnc._arrays.compiled import CompiledGraph
from attnc._arrays.dlpack import CPU, ELEMENT_TYPES
from attnc._errors import InvalidArgumentError
from attnc._handles import Handle, _compile, length_class

_CAUSAL = {
    False: c.CAUSAL_NONE,
    True: c.CAUSAL_TOP_LEFT,
    "top-left": c.CAUSAL_TOP_LEFT,
    "bottom-right": c.CAUSAL_BOTTOM_RIGHT,
}
_ROTARY = {None: c.ROTARY_NONE, "half": c.ROTARY_HALF, "interleaved": c.ROTARY_INTERLEAVED}
_DTYPES = {name: ELEMENT_TYPES[name] for name in ("float16", "bfloat16")}


def compile_graph(text: str, *, device: str = "cuda", schedule: str | None = None) -> CompiledGraph:
    """Compiles a graph's IR for `device`: "cuda", "cuda:N", or "cpu" for the interpreter."""
    if not isinstance(text, str):
        raise InvalidArgumentError(
            f"text is of type {type(text).__name__}; pass the graph's IR as a string"
        )
    source = text.encode()
    parse, destroy = c.library.attnc_graph_parse, c.library.attnc_graph_destroy
    return _compiled(Handle(parse, destroy, source, len(source), b"graph.mlir"), device, schedule)


def compile_attention(
    *,
    head_size: int,
    dtype: Any,
    device: str = "cuda",
    value_size: int | None = None,
    group_size: int = 1,
    causal: bool | Literal["top-left", "bottom-right"] = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    alibi: bool = False,
    sinks: bool = False,
    rotary: Literal["half", "interleaved"] | None = None,
    rotary_size: int | None = None,
    score: str | None = None,
    mask: str | None = None,
    return_lse: bool = False,
    query_length: int | None = None,
    key_length: int | None = None,
    schedule: str | None = None,
) -> CompiledGraph:
    """Compiles softmax(scale * Q K^T) V on [batch, heads, length, size] arrays, or a variant.

    `dtype` is "float16" or "bfloat16", or an array library's own. `score` and `mask` are formulas.
    The lengths only steer the choice of blocks.
    """
    left, right = _window(window)
    options = c.AttentionOptions(
        sizeof(c.AttentionOptions),
        dtype=_choice("dtype", getattr(dtype, "__name__", str(dtype)).split(".")[-1], _DTYPES),
        causal=_choice("causal", causal, _CAUSAL),
        head_size=_integer("head_size", head_size),
        value_size=_size("value_size", value_size),
        group_size=_integer("group_size", group_size),
        has_scale=scale is not None,
        scale=_number("scale", scale),
        has_window=True,
        window_left=left,
        window_right=right,
        chunk_size=_size("chunk_size", chunk_size),
        softcap=_number("softcap", softcap),
        alibi=bool(alibi),
        sinks=bool(sinks),
        rotary=_choice("rotary", rotary, _ROTARY),
        rotary_size=_size("rotary_size", rotary_size),
        score_formula=_formula("score", score),
        mask_formula=_formula("mask", mask),
        return_lse=bool(return_lse),
        query_length_hint=_length_hint("query_length", query_length),
        key_length_hint=_length_hint("key_length", key_length),
    )
    create, destroy = c.library.attnc_graph_create_attention, c.library.attnc_graph_destroy
    return _compiled(Handle(create, destroy, options), device, schedule)


def _compiled(graph: Handle, device: str, schedule: str | None) -> CompiledGraph:
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if match is None:
        raise InvalidArgumentError(f"device is {device!r}; use 'cuda', 'cuda:N' or 'cpu'")
    place = CPU if match[0] == "cpu" else (c.DEVICE_CUDA, int(match[1] or 0))
    return CompiledGraph(_compile(graph, place, schedule), place)


def _choice(name: str, value: Any, choices: Mapping[Any, Any]) -> Any:
    try:
        return choices[value]
    except (KeyError, TypeError):
        allowed = ", ".join(map(repr, choices))
        raise InvalidArgumentError(f"{name} is {value!r}; use one of {allowed}") from None


def _integer(name: str, value: Any, least: int = 1) -> int:
    """ctypes would wrap one that is too large."""
    if not isinstance(value, numbers.Integral) or not least <= int(value) < 2**31:
        raise InvalidArgumentError(f"{name} is {value!r}; use an integer from {least} to 2^31 - 1")
    return int(value)


def _size(name: str, value: Any) -> int:
    return 0 if value is None else _integer(name, value)


def _length_hint(name: str, value: Any) -> int:
    return 0 if value is None else length_class(_integer(name, value, least=0))


def _number(name: str, value: Any) -> float:
    if value is not None and not isinstance(value, numbers.Real):
        raise InvalidArgumentError(f"{name} is {value!r}; use a number")
    return 0.0 if value is None else float(value)


def _formula(name: str, value: Any) -> bytes | None:
    if value is not None and (not isinstance(value, str) or "\0" in value):
        raise InvalidArgumentError(f"{name} is {value!r}; write the formula as a string")
    return None if value is None else value.encode()


def _window(window: Any) -> list[int]:
    if window is None:
        return [-1, -1]
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InvalidArgumentError(
            f"window is {window!r}; use (left, right), with None for a side that has no limit"
        )
    return [-1 if n is None else _integer("a side of window", n, least=-(2**31)) for n in window]
