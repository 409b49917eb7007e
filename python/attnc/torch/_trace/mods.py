"""A score_mod and a mask_mod as regions, for the library's own builder to put in its graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc._ir import biases
from attnc._ir.algebra import apply, at_place, resolve, selected
from attnc._ir.faults import Faults
from attnc._ir.graph import Graph
from attnc._ir.nodes import BINDERS, Node, const, intern, refusal, variable
from attnc._ir.proofs import conjuncts
from attnc._ir.ranges import MAX_SIZE
from attnc._ir.regions import Operand, Region
from attnc.torch._trace import attentions, cache
from attnc.torch._trace.blame import blame
from attnc.torch._trace.bound import Inputs
from attnc.torch._trace.cache import family_of
from attnc.torch._trace.detaching import Thawing
from attnc.torch._trace.lowering import unrolled
from attnc.torch._trace.program import Program
from attnc.torch._trace.tracer import Call
from attnc.torch._trace.values import Value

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


def _guarded(formulas: dict[bool, Node], reach: Node) -> dict[bool, Node]:
    """A fault of the mask shows in the score, which may then need a region of its own."""
    plain = intern("score", "float")
    score, mask = formulas.get(False, plain), formulas.get(True, const(True))
    faults = Faults(apply("select", mask, score, const(-math.inf)), conjuncts(reach))
    mask, score, _ = faults.masked(mask, score, -math.inf)
    found = {False: score, True: mask}
    return {x: node for x, node in found.items() if x in formulas or not (x or node is plain)}


class Regions(Program):
    """Has a graph's inputs, and of its body only the two regions."""

    def _write(self, results: Sequence[Value], exact: bool) -> None:
        self.graph = _Graph(exact)
        reach, *mods = results
        index = [variable(*pair) for pair in zip(reach.shape, _INDICES, strict=True)]
        given = {value.dtype == torch.bool: value for value in mods}
        formulas = {is_mask: resolve(value.at(index)) for is_mask, value in given.items()}
        if any(node.has_checks for node in formulas.values()):
            formulas = _guarded(formulas, resolve(reach.at(index)))
        self._regions, thawing = {}, Thawing([*formulas.values()])
        for is_mask, node in formulas.items():
            with at_place(given.get(is_mask, mods[0]).place):
                lines = _Region(self.graph).write(thawing(biases.guarded_scores(node)))
            name = "mask_region" if is_mask else "score_region"
            self._regions[name] = "\n".join(line for line, _ in lines).encode()

    @functools.cached_property
    def options(self) -> dict[str, bytes | None]:
        """The fields of the builder's options."""
        return {"extra_inputs": ", ".join(self.declarations()).encode() or None, **self._regions}


def bind_mods(
    score_mod: Any, mask_mod: Any, extents: list[Any] | None, device: torch.device
) -> tuple[Inputs, list[Any]]:
    """The inputs, whose program is a `Regions`, and this call's slots."""
    family = "mods", family_of(score_mod), family_of(mask_mod)
    call = Call(attentions.mods, (score_mod, mask_mod, extents), ())
    _, inputs, slots = cache.find(family, call, Regions, Inputs, device)
    return inputs, slots


def blame_mods(
    call: tuple[Any, ...],
    device: torch.device,
    program: Program,
    results: Sequence[torch.Tensor],
    run: Callable[[Inputs, list[Any]], Sequence[torch.Tensor]],
) -> None:
    """`call` has the leading arguments of `bind_mods`, and `run` launches with what that gives."""

    def again() -> Sequence[torch.Tensor]:
        traced, slots = cache.trace_anew(Call(attentions.mods, call, ()), kind=Regions)
        return run(Inputs(traced.program, slots, device), slots)

    blame(program, results, again)
