"""A score_mod and a mask_mod as regions, for the library's own builder to put in its graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from attnc._trace import attentions, cache
from attnc._trace.algebra import apply, at_place, resolve
from attnc._trace.bound import Inputs
from attnc._trace.graph import Graph
from attnc._trace.lowering import selected, unrolled
from attnc._trace.nodes import BINDERS, Node, refusal, variable
from attnc._trace.program import Program
from attnc._trace.ranges import MAX_SIZE
from attnc._trace.regions import Operand, Region
from attnc._trace.tracer import Call
from attnc._trace.values import Value
from attnc.torch._fuse import family_of

_INDICES = "bhij"
_STEM = "mod"  # the builder leaves the names that begin so to its caller


class _Graph(Graph):
    def unique(self, wanted: str) -> str:
        return super().unique(f"{_STEM}_{wanted}")


class _Region(Region):
    """The builder gives it the score and the indices."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, _pointwise)
        self._stem = _STEM

    def _leaf(self, node: Node) -> Operand | None:
        if node.op == "var":
            return Operand(f"%{node.attr}", "i32", (0, MAX_SIZE))
        return Operand("%s", "f32") if node.op == "score" else super()._leaf(node)


def _pointwise(node: Node) -> Node | None:
    """A formula of scalar ops to use in the place of `node`, if it isn't one itself."""
    with at_place(node.place):
        if node.op == "concat":
            return selected(node)
        if node.op == "softmax":
            return apply("exp", apply("sub", *node.args))
        if node.op not in BINDERS:
            return None
        if node.op in ("sum", "amax", "any", "logsumexp") and (terms := unrolled(node)):
            return terms
        raise refusal("this is too much work for each score; compute it outside the function")


class Regions(Program):
    """Has a graph's inputs, and of its body only the two regions."""

    def _write(self, results: Sequence[Value], exact: bool) -> None:
        self.graph = _Graph(exact)
        self._regions = {}
        for value in results:
            with at_place(value.place):
                index = [variable(*pair) for pair in zip(value.shape, _INDICES, strict=True)]
                lines = _Region(self.graph).write(resolve(value.at(index)))
            name = "mask_region" if value.dtype == torch.bool else "score_region"
            self._regions[name] = "\n".join(line for line, _ in lines).encode()

    @functools.cached_property
    def options(self) -> dict[str, bytes | None]:
        """The fields of the builder's options."""
        return {"extra_inputs": ", ".join(self.declarations()).encode() or None, **self._regions}


def bind_mods(score_mod: Any, mask_mod: Any, device: torch.device) -> tuple[Inputs, list[Any]]:
    """The inputs, whose program is a `Regions`, and this call's slots."""
    family = "mods", family_of(score_mod), family_of(mask_mod)
    call = Call(attentions.mods, (score_mod, mask_mod), ())
    _, inputs, slots = cache.find(family, call, Regions, Inputs, device)
    return inputs, slots
