"""Mods that are written for global indices, as a kernel on part of the scores needs them.

The tracer reads a closure's numbers at each call, so a new origin costs no trace and no compile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc._errors import UnsupportedError
from attnc._ir.nodes import current
from attnc.torch._eager.block_mask import as_mask_mod, blocks_of
from attnc.torch._trace import attentions, cache
from attnc.torch._trace.cache import family_of
from attnc.torch._trace.program import Program
from attnc.torch._trace.tracer import Call
from attnc.torch._trace.values import Value

Mod = Callable[..., Any]
Origin = tuple[int, int, int, int]  # the global batch, head, query and key of a part's first score


def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def both(first: Mod | None, second: Mod) -> Mod:
    if first is None:
        return second
    return lambda b, h, i, j: first(b, h, i, j) & second(b, h, i, j)


def listed(
    block_mask: Any, score_mod: Mod | None, query: Sequence[int], key: Sequence[int]
) -> tuple[Mod, Mod]:
    """`score_mod` with a check of the lists, and the BlockMask as a mask_mod. Shapes are global."""
    stand_ins = (torch.empty(shape, device="meta") for shape in (query, key))
    blocks = table, rows, _, _ = blocks_of(block_mask, *stand_ins)

    def sound(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        score = s if score_mod is None else score_mod(s, b, h, i, j)
        return attentions.unless_corrupt(score, table, b, h, i // rows)

    return sound, as_mask_mod(blocks)


def moved(mod: Mod | None, origin: Origin) -> Mod | None:
    """A score_mod or a mask_mod that counts its indices from `origin`."""
    if mod is None:
        return None

    def local(*arguments: Any) -> Any:
        # The trace learns from this that no look-up needs the code for a negative index.
        assert all(start >= 0 for start in origin)
        indices = (index + start for index, start in zip(arguments[-4:], origin, strict=True))
        return mod(*arguments[:-4], *indices)

    return local


def is_distributed(item: object) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, which a ring can spare."""
    return isinstance(item, torch.Tensor) and hasattr(item, "device_mesh")


class _Captures(Program):
    """Notes what a trace reached, and writes no graph."""

    def __init__(self, results: Sequence[Value], exact: bool = False) -> None:
        trace = current()
        self.sources, self.symbols, self.guards = trace.sources, trace.symbols, trace.guards


def _refuse_distributed(program: Program, slots: list[Any], _: object) -> bool:
    for source in program.sources:
        if is_distributed(slots[source.slot] if source.held is None else source.held):
            raise UnsupportedError(
                f"a mod captures {source.name}, which is a DTensor; capture {source.name}"
                ".full_tensor() instead, with grad_placements=[Partial()] if it is trained"
            )
    return True


def check_captures(score_mod: Mod | None, mask_mod: Mod | None) -> None:
    """A kernel can't read a DTensor, and a mod's global indices don't fit its local shard."""
    if score_mod or mask_mod:
        family = "captures", family_of(score_mod), family_of(mask_mod)
        call = Call(attentions.mods, (score_mod, mask_mod), ())
        cache.find(family, call, _Captures, _refuse_distributed, None)
