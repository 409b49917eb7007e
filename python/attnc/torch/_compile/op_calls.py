"""Turns a call into an op while AOTAutograd or torch.export traces it.

Dynamo makes a graph of each mod and fused function, with all that it captures as arguments, and
guards on the rest. The op hands that graph's code to attnc's own tracer.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.base_hop import BaseHOP

from attnc._errors import UnsupportedError
from attnc.torch._compile.described import Closure, describe, graphs
from attnc.torch._compile.lses import lses_of
from attnc.torch._compile.ops import ops, write
from attnc.torch._compile.scripting import scripted
from attnc.torch._eager.arguments import FUNCTION, NEW_KEYS, RETURN_LSE
from attnc.torch._eager.dropout import draw_seed
from attnc.torch._eager.launcher import refuse_gradients

_RANDOM = "dropout", "scaled_dot_product_attention"


def _fix_floats(graph: Any, captured: Sequence[Any]) -> list[Any]:
    """PyTorch 2.8 hands a subgraph a dynamic float as a tensor to read. It becomes a guard."""
    inputs = graph.graph.find_nodes(op="placeholder")
    for node in inputs:
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if isinstance(number, torch.SymFloat) and number.node.has_hint():
            for read in [x for x in node.users if x.target == "item"]:
                read.replace_all_uses_with(float(number))
                graph.graph.erase_node(read)
                graph.recompile()
    unread = [
        isinstance(x, Tensor) and not node.users for node, x in zip(inputs, captured, strict=True)
    ]
    return [None if drop else x for drop, x in zip(unread, captured, strict=True)]


def digest_of(graph: Any) -> str:
    """Its key in `graphs`."""
    if any(node.op in ("get_attr", "call_module") for node in graph.graph.nodes):
        raise UnsupportedError(
            "under torch.compile, a mod or a fused function can't hold an autograd.Function or "
            "control flow; wrap the call in torch.compiler.disable"
        )
    digest = hashlib.sha256(graph.code.encode()).hexdigest()[:32]
    graphs.setdefault(digest, type(graph).forward)
    return digest


def _closure(graph: Any, captured: Sequence[Any]) -> Closure:
    captured = _fix_floats(graph, captured)
    digest = digest_of(graph)
    if not torch.compiler.is_exporting():
        return Closure(digest, captured)
    device = next((x.device for x in captured if isinstance(x, Tensor)), torch.device("cpu"))
    return scripted(lambda: graph(*captured), device, captured)[0]


def _emit(call: str, tensors: list[Tensor], numbers: list[Any], draws: int, trains: bool) -> Any:
    seeds = [draw_seed(tensors[0].device) for _ in range(draws)]
    needed = [trains and x.requires_grad for x in tensors]
    if not trains:
        tensors = [x.detach() if x.requires_grad else x for x in tensors]
    return ops.attention(call, tensors, numbers, seeds, needed)


def is_random(function: object) -> bool:
    return any(name in str(function) for name in _RANDOM)


def _draws(node: Any) -> bool:
    """A seed costs a launch, so a call that provably drops nothing gets none."""
    if node.target is torch.nn.functional.dropout:
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        return bool(given.get("p", True) and given.get("training", True))
    if node.target is torch.nn.functional.scaled_dot_product_attention:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return is_random(node.target)


def fused_as_op(closure: Closure, options: dict[str, Any], draws: int) -> list[Tensor]:
    """The function needs at most `draws` seeds."""
    call, tensors, numbers = describe("fuse", [closure], options)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if lses := lses_of(call, tensors, numbers) if trains else []:
        call = describe("fuse", [closure], options | {"lses": lses})[0]
    results = _emit(call, tensors, numbers, draws, trains)
    return list(results[: len(results) - len(lses)])  # only the backward pass reads those


def _like(node: Any, result: Tensor) -> Tensor:
    """Detached if Dynamo saw it so. An export has no guards on what needs a gradient."""
    is_detached = not getattr(node.meta.get("example_value"), "requires_grad", True)
    stops = is_detached and result.requires_grad and not torch.compiler.is_exporting()
    return result.detach() if stops else result


class _Mod(BaseHOP):
    """Gives a stand-in for a mod's result, which carries the mod to `as_op`."""

    def __call__(self, subgraph: Any, *operands: Any, **options: Any) -> Any:
        """The operands are those of the `indices` that it uses, and its captures, in any order."""
        places = {id(x): str(n) for n, x in enumerate(options["indices"])}
        stand_in: Any = torch.empty(())
        digest, captured = _closure(subgraph, operands)
        stand_in.closure = Closure(digest, [places.get(id(x), x) for x in captured])
        return (stand_in,)


class _Fuse(BaseHOP):
    def __call__(self, subgraph: Any, *operands: Any, **options: Any) -> Any:
        closure, graph = _closure(subgraph, operands), subgraph.graph
        found = iter(fused_as_op(closure, options, sum(map(_draws, graph.nodes))))
        # PyTorch 2.8 keeps a None among the results.
        return tuple(x and _like(x, next(found)) for x in graph.output_node().args[0])


mod, fuse = _Mod("attnc_mod"), _Fuse("attnc_fuse")


def as_op(name: str, args: Any, options: dict[str, Any], mods: dict[str, Any]) -> list[Tensor]:
    """The results of one of the calls that `described` knows, where `mods` are from `mod`."""
    # Dynamo's own pass has only the stand-ins, which say whether a gradient flows.
    options = options | {key: getattr(x, "closure", x) for key, x in mods.items()}
    if name == "write":
        write(*describe(name, args, options), appends=False)
        return []
    trains = any(x.requires_grad for x in describe(name, args, options)[1])
    own = [] if options.get("out") is None else [options["out"]]
    if own and trains:
        refuse_gradients("a call with out")
    trains = trains and torch.is_grad_enabled()
    trains = trains and not (name == "flash" and args[1][FUNCTION] == "kvcache")
    drops, heads_inside, spare_lse = False, False, False
    if name == "flash":
        given, settings, dropout, deterministic = args
        drops, spare_lse = bool(dropout), trains and not settings[RETURN_LSE]
        keeps_lse = bool(settings[RETURN_LSE] or trains)
        args = given, (*settings[:RETURN_LSE], keeps_lse), dropout, deterministic
        if (appends := given[NEW_KEYS] is not None) or own:
            count = 1 + bool(settings[RETURN_LSE]) + bool(options.get("return_key_weights"))
            return [*own, *write(*describe(name, args, options), appends)][:count]
    elif name == "merge":
        if own:
            return [*own, write(*describe(name, args, options), appends=False)[0]]
    else:
        drops, spare_lse = bool(options.get("dropout_p")), trains and not options["return_lse"]
        options["return_lse"] = bool(options["return_lse"] or trains)
        if args[0].ndim == 4 and all(x.ndim <= 4 for x in args):
            heads_inside = bool(args[0].stride(1) < args[0].stride(2))
    results = list(_emit(*describe(name, args, options, heads_inside), drops, trains))
    if spare_lse:  # only the backward pass reads it
        del results[1]
    return results


torch.compiler.allow_in_graph(as_op)  # type: ignore[no-untyped-call]
