"""The attention of one chunk of queries to one chunk of keys, bound ahead of the ring."""

import numbers
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc._errors import UnsupportedError
from attnc.torch._flex import flex_attention
from attnc.torch._trace import cache
from attnc.torch._trace.blame import blame
from attnc.torch._trace.bound import Bound, bind
from attnc.torch._trace.cache import family_of
from attnc.torch._trace.detaching import assume_gradients
from attnc.torch._trace.program import Program
from attnc.torch._trace.tracer import Call
from attnc.torch.distributed._mods import Mod, Origin, moved

# For each program, the sets of inputs that it is known to have gradients for.
_derived: weakref.WeakKeyDictionary[Program, set[tuple[bool, ...]]] = weakref.WeakKeyDictionary()


class Variant(NamedTuple):
    score_mod: Mod | None
    mask_mod: Mod | None
    scale: float | None
    grouped: bool
    schedule: str | None


def _partial(
    query: Any, key: Any, value: Any, score_mod: Any, mask_mod: Any, scale: Any, grouped: bool
) -> Any:
    """A trace rounds only what it returns, so this output keeps the accumulator's float32."""
    assume_gradients()  # the backward pass runs it on other tensors
    out, lse = flex_attention(
        query, key, value, score_mod, None, scale, grouped, return_lse=True, mask_mod=mask_mod
    )
    return out.float(), lse


def _tensors_of(captured: dict[int, Tensor], tensors: Sequence[Tensor]) -> list[int]:
    """Adds those that are new, and gives the place of each among the captured."""
    for tensor in tensors:
        captured.setdefault(id(tensor), tensor)
    return [list(captured).index(id(tensor)) for tensor in tensors]


class ChunkAttention:
    """Holds no tensor and no mod: by the backward pass, a closure may hold another layer's tables.

    It adds the tensors that the mods capture to `captured`, whose values are the `tables` that its
    methods take. `operands` stand for any chunks of their shapes. With `check`, it runs once on
    them, to name any index that is beyond its table.
    """

    def __init__(
        self,
        variant: Variant,
        origin: Origin,
        operands: Sequence[Tensor],
        captured: dict[int, Tensor],
        check: bool,
    ) -> None:
        mods = variant.score_mod, variant.mask_mod
        family = "ring", *map(family_of, mods)
        args = *operands, *(moved(mod, origin) for mod in mods), variant.scale, variant.grouped
        call = Call(_partial, args, ())
        traced, self._bound, slots = cache.find(family, call, Program, bind, variant.schedule)
        self._program, self._schedule = traced.program, variant.schedule
        for source in self._program.sources:
            if source.held is not None and source.held.requires_grad and torch.is_grad_enabled():
                raise UnsupportedError(
                    f"a mod reads a tensor of shape {list(source.held.shape)} that requires a "
                    "gradient, in a way that attnc can't follow; capture it in the mod's closure"
                )
        if check and self._program.checks:
            with torch.no_grad():
                results = self._bound(slots)
            blame(self._program, results, lambda: cache.run_anew(call, variant.schedule))
        self._places = traced.tensors  # the operands come first
        self._strides = [slots[n].stride() for n in self._places]
        self._tables = _tensors_of(captured, [slots[n] for n in self._places[len(operands) :]])
        self._numbers = [x if isinstance(x, numbers.Real) else None for x in slots]

    def run(self, operands: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Tensor]:
        """The output in float32, and the LSE."""
        slots: list[Any] = list(self._numbers)
        tensors = [*operands, *(tables[n] for n in self._tables)]
        for place, tensor in zip(self._places, tensors, strict=True):
            slots[place] = tensor
        bound: Bound = self._bound
        if [tensor.stride() for tensor in tensors] != self._strides:  # as after offloading
            bound = bind(self._program, slots, self._schedule)
        return bound(slots)

    def check_gradients(self, operands: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
        """Raises now, and on every rank, what the backward pass would raise amid its transfers."""
        wanted = tuple(tensor.requires_grad for tensor in (*operands, *tables))
        known = _derived.setdefault(self._program, set())
        if wanted not in known:
            # A checkpoint must not count tensors that its second run won't save.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                self.run(operands, tables)
            known.add(wanted)

    def gradients(
        self,
        inputs: Sequence[Tensor],
        needed: Sequence[bool],
        d_out: Tensor,
        lse: Tensor,
        delta: Tensor,
    ) -> list[Tensor | None]:
        """These chunks' terms of the gradients of `inputs`: the operands, and then the tables.

        `d_out` and `lse` belong to the whole attention, and delta = d_out . out - d_lse. With
        w = exp(part_lse - lse), out is the sum of w part, and so

            d_part = w d_out,    d_part_lse = w (d_out . part - delta).
        """
        leaves = [x.detach().requires_grad_(need) for x, need in zip(inputs, needed, strict=True)]
        with torch.enable_grad():
            part, part_lse = self.run(leaves[:3], leaves[3:])
        if not part.requires_grad:  # only a table that the kernel doesn't read needs one
            return [None] * len(inputs)
        w = (part_lse - lse).exp_().masked_fill_(lse == -torch.inf, 0)
        upstream = w[..., None] * d_out, w * ((d_out * part).sum(-1) - delta)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad((part, part_lse), wanted, upstream, allow_unused=True))
        return [next(found) if need else None for need in needed]
