"""What the host knows of the indices that the mods of a FlashAttention function will get."""

from typing import Any

from attnc.torch._eager.arguments import (
    BLOCK_TABLE,
    CU_SEQLENS_Q,
    KEYS,
    NEW_KEYS,
    Given,
    Q,
    Settings,
    sides_of,
)

_LENGTHS, _PADS = Given._fields.index("cache_seqlens"), Given._fields.index("cache_leftpad")
_CAUSAL, _WINDOW = Settings._fields.index("causal"), Settings._fields.index("window")
_CHUNK = Settings._fields.index("chunk")

# The places in the extents. The most requests, heads, queries and keys come first.
IS_EXACT = 4  # every request has just so many
WINDOW_LEFT, WINDOW_RIGHT = 5, 6  # or -1
HAS_SCORES = 7


def extents_of(given: tuple[Any, ...], settings: tuple[Any, ...]) -> list[Any] | None:
    """What the places above name, or None for arguments that will be refused.

    A list, since the tracer then watches only the entries that it reads.
    """
    try:
        shape, pages, offsets, length = (
            given[Q].shape,
            given[BLOCK_TABLE],
            given[CU_SEQLENS_Q],
            given[_LENGTHS],
        )
        batch = shape[0] if offsets is None else offsets.shape[0] - 1
        keys = given[KEYS].shape[-3] * (1 if pages is None else pages.shape[1])
        is_exact = length is None
        if type(length) is int:
            new = given[NEW_KEYS]
            keys, is_exact = length + (0 if new is None else new.shape[1]), True
        left, right = sides_of(settings[_WINDOW])
        is_exact = is_exact and not settings[_CHUNK]
        is_exact = is_exact and offsets is None and given[_PADS] is None and min(left, right) >= -1
        sides = left, 0 if settings[_CAUSAL] else right
        return [batch, shape[-2], shape[-3], keys, is_exact, *sides, shape[-3] * keys > 0]
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
