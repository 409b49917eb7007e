"""Gives each attention of a graph to attnc, and the rest to another back end."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import MAX_HEAD_SIZE
from attnc.torch._backend import nodes, regions
from attnc.torch._backend.extraction import Extraction, refusal
from attnc.torch._backend.flex import take_flex
from attnc.torch._backend.jagged import is_jagged, take_jagged
from attnc.torch._backend.memory import Memory
from attnc.torch._backend.multihead import inline_multihead
from attnc.torch._backend.nodes import name_of, value_of
from attnc.torch._backend.regions import Region
from attnc.torch._backend.report import Finding, findings

_CHECKPOINT = "tag_activation_checkpoint"
_FAST_PATHS = "_native_multi_head_attention", "_transformer_encoder_layer_fwd"


def _simplify(module: GraphModule) -> None:
    """Weights that nobody uses, or only for their sizes, mustn't count as used."""
    first: dict[Any, Node] = {}
    for node in module.graph.nodes:
        value = value_of(node)
        if isinstance(value, torch.SymInt) and first.setdefault(value.node.expr, node) is not node:
            node.replace_all_uses_with(first[value.node.expr])
    scores = {
        x for seed in filter(regions.is_seed, module.graph.nodes) for x in regions.after(seed)
    }
    for node in reversed(module.graph.nodes):
        is_unused = node in scores and not node.users and value_of(node) is not None
        if is_unused and not (nodes.written_by(node) or nodes.may_keep_state(node)):
            module.graph.erase_node(node)


def _attentions_within(module: GraphModule, node: Node) -> Iterator[Node]:
    """In the graphs that an op such as `torch.cond` calls."""
    for argument in node.all_input_nodes:
        body = getattr(module, str(argument.target), None) if argument.op == "get_attr" else None
        for inner in body.graph.nodes if isinstance(body, GraphModule) else ():
            yield from _attentions_within(inner.graph.owning_module, inner)
            if regions.is_seed(inner) and regions.region_of(inner).is_attention:
                yield inner


def _guard_head_size(seed: Node) -> None:
    """A dynamic one that grows past the limit must be compiled anew, and then be left."""
    if name_of(seed) == nodes.SDPA:
        return
    kept = {str(size) for size in value_of(seed).shape}
    for size in value_of(nodes.factors_of(seed)[0]).shape:
        if str(size) not in kept:
            bool(size <= MAX_HEAD_SIZE)


def _extraction_of(region: Region, memory: Memory) -> Extraction:
    """With as much of its surroundings as fuses. The error is that of the least."""
    for end in memory.in_order(region.ends):
        if end.op == "output":
            raise refusal(region.seeds[0], "its scores or weights are returned")
        if nodes.is_opaque(end):
            raise refusal(end, f"its scores or weights go to `{name_of(end)}`")
    if not region.meets_values:
        raise refusal(region.seeds[0], "its weights meet no values in this graph")
    _guard_head_size(region.seeds[0])
    core = regions.core_of(region, memory)
    laid_out = regions.with_layouts_after(core, memory)
    tried = [(core, core)]
    for masks, moved in itertools.product((True, False), (laid_out, core)):
        choice = regions.with_sources(moved, memory, masks), moved
        if choice not in tried:
            tried.append(choice)
            with contextlib.suppress(UnsupportedError):
                return Extraction(*choice, memory)
    return Extraction(core, core, memory)


def _take_statistics(module: GraphModule, region: Region) -> bool:
    """Gives a call of its own to each result with no gradient, such as the greatest score, which
    may be taken under no_grad(), or be stored before the weights meet their values."""
    took = False
    for end in Memory(module.graph).in_order(region.ends):
        memory = Memory(module.graph)
        if end not in memory.order or not (
            found := regions.statistic_of(end, regions.region_of(region.seeds[0]), memory)
        ):
            continue
        for members in regions.with_sources(found[0], memory, masks=True), found[0]:
            with contextlib.suppress(UnsupportedError):
                if not (extraction := Extraction(members, found[1], memory)).trains:
                    extraction.replace(module)
                    took = True
                break
    return took


def _take(module: GraphModule, region: Region) -> None:
    try:
        extraction = _extraction_of(region, Memory(module.graph))
    except UnsupportedError:
        is_hopeless = not region.meets_values or any(map(nodes.is_opaque, region.ends))
        if is_hopeless or not _take_statistics(module, region):
            raise
        extraction = _extraction_of(regions.region_of(region.seeds[0]), Memory(module.graph))
    extraction.replace(module)


def _rewrite(module: GraphModule) -> Iterator[Finding]:
    inline_multihead(module)
    _simplify(module)
    done: set[Node] = set()
    for node in list(module.graph.nodes):
        if name_of(node) == _CHECKPOINT:
            yield from _rewrite(getattr(module, node.args[0].target))
        elif name_of(node) != "autograd_function_apply":
            for seed in _attentions_within(module, node):
                reason = refusal(seed, f"it is inside `{name_of(node)}`")
                yield Finding(*nodes.place_of(seed), str(reason))
        try:
            if name_of(node) in _FAST_PATHS:
                raise UnsupportedError(
                    "a fast path hides it; call torch.backends.mha.set_fastpath_enabled(False)"
                )
            if name_of(node) == "flex_attention":
                take_flex(module, node)
            elif is_jagged(node):
                take_jagged(node)
            elif node in done or not regions.is_seed(node):
                continue
            elif (region := regions.region_of(node)).is_attention:
                done.update(region.seeds, region.ends)
                _take(module, region)
            else:
                continue
        except UnsupportedError as error:
            yield Finding(*nodes.place_of(node), str(error))
        else:
            yield Finding(*nodes.place_of(node))
    module.recompile()


def compile_graph(
    module: GraphModule, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    options = dict(options or {})
    strict, rest = options.pop("strict", False), options.pop("backend", "inductor")
    if rest != "inductor" and (mode or options):
        raise InvalidArgumentError(
            f"mode and other options are Inductor's, and the rest goes to {rest}"
        )
    found = list(_rewrite(module))
    if strict and (left := [str(x) for x in found if not x.taken]):
        raise UnsupportedError("\n".join(["strict allows no attention to be left:", *left]))
    others: Any = torch._dynamo.lookup_backend(rest)
    if rest == "inductor":
        others = torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]
    compiled = others(module, inputs)
    findings.extend(found)  # only now, since PyTorch may have started over
    return compiled
