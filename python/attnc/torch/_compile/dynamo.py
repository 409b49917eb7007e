"""What Dynamo traces in the place of each function. Where it can't, the whole call runs eagerly."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.output_graph import AliasingInfo
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as _with_side_effects,
)
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from attnc.torch._compile import op_calls
from attnc.torch._compile.scripting import index_without_reading
from attnc.torch._eager.block_mask import FULL, as_mask_mod, blocks_of, row_entry
from attnc.torch._eager.subclasses import is_ordinary
from attnc.torch._flex import schedule_of

_state = {"fusing": False}


class _IndexWithoutReading(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return index_without_reading(func, args, kwargs or {})


def _enter_mode() -> None:
    torch._C._push_on_torch_function_stack(_IndexWithoutReading())


def _leave_mode() -> None:
    torch._C._pop_torch_function_stack()


def _tracer(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.current_tracer


def _forget_side_effects(context: Any) -> None:
    """The two above cancel out. Dynamo would otherwise return all of the mod's intermediates."""
    _tracer(context).traced_with_externally_visible_side_effects = False


def _allow_aliases(context: Any) -> None:
    """The op only reads its operands, so they may share memory, as slices of one projection do."""
    _tracer(context).has_aliasing = lambda **_: AliasingInfo(False, "")


def _lifted(mod: Callable[..., Any], takes_score: bool, device: torch.device) -> Any:
    def body(*arguments: Tensor) -> Any:
        _with_side_effects(_enter_mode)
        result = mod(*arguments)
        _with_side_effects(_leave_mode)
        comptime(_forget_side_effects)
        comptime(_allow_aliases)
        if not isinstance(result, Tensor):
            result = torch.full((), result, device=device)
        return (result.clone(),)

    dtypes = [torch.float32] * takes_score + [torch.int64] * 4
    arguments = [torch.empty((), dtype=dtype, device=device) for dtype in dtypes]
    return op_calls.mod(body, *arguments, indices=tuple(arguments))[0]


def with_mods(
    name: str, args: Any, options: dict[str, Any], device: torch.device, lift: Any
) -> list[Tensor]:
    """`lift` turns a mod into what `as_op` takes."""
    mods = {}
    for key in "score_mod", "mask_mod":
        mod = options.pop(key, None)
        if mod is not None:
            mods[key] = lift(mod, key == "score_mod", device)
    return op_calls.as_op(name, args, options, mods)


def _with_blocks(score_mod: Any, mask_mod: Any, block_mask: Any, query: Tensor, key: Tensor) -> Any:
    blocks = table, rows, _, _ = blocks_of(block_mask, query, key)
    listed = as_mask_mod(blocks)

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        return listed(b, h, i, j) if mask_mod is None else listed(b, h, i, j) & mask_mod(b, h, i, j)

    def sound(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        score = s if score_mod is None else score_mod(s, b, h, i, j)
        score = score if isinstance(score, Tensor) else torch.full_like(s, score)
        # Dynamo's graph holds only PyTorch's ops, so a corrupt row is an index beyond its table.
        is_corrupt = row_entry(table, b, h, i // rows) > FULL
        return score.reshape(1).gather(0, is_corrupt.long().reshape(1)).reshape(())

    return sound, visible


def flex_as_op(args: Any, options: dict[str, Any], lift: Any) -> Any:
    block_mask, aux = options.pop("block_mask"), options.pop("return_aux")
    if block_mask is not None:
        mods = _with_blocks(options["score_mod"], options["mask_mod"], block_mask, args[0], args[1])
        options["score_mod"], options["mask_mod"] = mods
    options["schedule"] = schedule_of(options.pop("kernel_options") or {}, options["schedule"])
    options["return_max"] = aux is not None and bool(aux.max_scores)
    if aux is not None:
        options["return_lse"] = aux.lse
    out, *others = with_mods("flex", args, options, args[0].device, lift)
    if aux is None:
        return (out, others[0]) if others else out
    return out, sys.modules[type(aux).__module__].AuxOutput(
        lse=others[0] if aux.lse else None,
        max_scores=others[-1].detach() if aux.max_scores else None,
    )


def _fuse(fused: Any, args: Any, options: dict[str, Any]) -> Any:
    def body() -> Any:
        results = fused.__wrapped__(*args, **options)
        leaves, structure = tree_flatten(results)
        tensors = [x for x in leaves if x is not None]
        # One that is returned twice would come back as two, so that graph must break.
        if not any(x is y for n, x in enumerate(tensors) for y in tensors[:n]):
            comptime(_allow_aliases)
        return tree_unflatten([x if x is None else x.contiguous() for x in leaves], structure)

    _state["fusing"] = True
    results = op_calls.fuse(body, schedule=fused._schedule, deterministic=fused._deterministic)
    _state["fusing"] = False
    return results


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(function: Any, args: Any, options: dict[str, Any]) -> Any:
    return function(*args, **options)


def traced(name: str, function: Any, args: Any, options: dict[str, Any]) -> Any:
    """`function(*args, **options)`, where `name` is what `described` knows it as."""
    if not is_dynamo_compiling() or _state["fusing"]:
        return _eagerly(function, args, options)
    given = (*args[0], *args[1]) if name in ("flash", "merge") else args
    if not all(is_ordinary(x) for x in given):
        return _eagerly(function, args, options)
    options = dict(options)
    if name == "fuse":
        return _fuse(function, args, options)
    if name == "flex":
        return flex_as_op(args, options, _lifted)
    results = with_mods(name, args, options, given[0].device, _lifted)
    if name == "flash":
        return results
    return results[0] if len(results) == 1 else tuple(results)


# After a graph break, Dynamo would otherwise compile the pieces of this function, one by one.
skip_code(traced.__code__)
