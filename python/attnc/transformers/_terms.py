"""Takes a mask function of Transformers apart, to find the terms that have kernels of their own."""

from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from transformers import masking_utils

from attnc.transformers._mods import Mod

NO_WINDOW = -1, -1


def _code_made_by(factory: str, *arguments: object) -> object:
    """What all of a factory's closures share. A term that isn't recognized is traced instead."""
    make = getattr(masking_utils, factory, None)
    return make(*arguments).__code__ if make else NotImplemented


_AND = _code_made_by("and_masks")
_BEHIND = _code_made_by("sliding_window_overlay", 1)
_AROUND = _code_made_by("sliding_window_bidirectional_overlay", 1)
_PACKED = _code_made_by("packed_sequence_mask_function", None)
_AT_POSITIONS = _code_made_by("remap_positions_for_packed_sequence", None, None)


class Terms(NamedTuple):
    """A key is visible where all of these allow it."""

    causal: bool = False
    window: tuple[int, int] = NO_WINDOW  # the keys before a query's own and after it, or -1 for all
    documents: tuple[Mod, ...] = ()  # each keeps packed sequences apart
    others: tuple[Mod, ...] = ()

    def joined(self, other: "Terms") -> "Terms":
        left, right = (
            max(sides) if min(sides) < 0 else min(sides)
            for sides in zip(self.window, other.window, strict=True)
        )
        return Terms(
            self.causal or other.causal,
            (left, right),
            self.documents + other.documents,
            self.others + other.others,
        )


def _code(function: Mod) -> object:
    return getattr(function, "__code__", None)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def terms_of(function: Mod, packed: bool = False) -> Terms:
    """`packed`: another term keeps packed sequences apart."""
    if function is masking_utils.causal_mask_function:
        return Terms(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Terms()
    if is_dynamo_compiling():  # Dynamo can't look inside a closure that it saw being made
        return Terms(others=(function,))
    code = _code(function)
    if code is _AND:
        parts, terms = _captured(function, "mask_functions"), Terms()
        packed = packed or any(_code(part) is _PACKED for part in parts)
        for part in parts:
            terms = terms.joined(terms_of(part, packed))
        return terms
    if code is _PACKED:
        return Terms(documents=(function,))
    if code is _BEHIND or code is _AROUND:
        size = _captured(function, "sliding_window")
        if isinstance(size, int) and size > 0:
            return Terms(window=(size - 1, -1) if code is _BEHIND else (size, size))
    if code is _AT_POSITIONS and packed:
        # Within a sequence, two positions are as far apart as their indices.
        terms = terms_of(_captured(function, "mask_function"))
        if not terms.documents and not terms.others:
            return terms
    return Terms(others=(function,))
