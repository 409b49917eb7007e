"""Registers the ops that stand for attnc's calls in PyTorch's graphs. No eager call imports it.

Each takes a `call` from `_described.describe`, with its tensors and numbers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.torch import _replay
from attnc.torch._described import described

_CALL = "str call, Tensor[] tensors, SymInt[] numbers"
_library: Any = torch.library.Library("attnc", "DEF")  # type: ignore[no-untyped-call]
ops: Any = torch.ops.attnc
Tensors = Sequence[Tensor]


def register_ops() -> None:
    """Defines `torch.ops.attnc`, as `torch.export.load` needs of a process that traced no call."""
    # Importing this module has done it.


def _define(name: str, arguments: str, run: Any, fake: Any, results: str = "Tensor[]") -> None:
    tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
    _library.define(f"{name}({_CALL}, {arguments}) -> {results}", tags=tags)
    _library.impl(name, torch.compiler.disable(run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"attnc::{name}", fake, lib=_library)


def _attention(call: str, tensors: Tensors, numbers: Any, seeds: Tensors, needed: Any) -> Tensors:
    return _replay.forward(functools.partial(described(call).run, numbers), tensors, seeds, needed)


def _empty_results(call: str, tensors: Tensors, numbers: Any, *_: object) -> Tensors:
    return described(call).empty_results(numbers, tensors)


def _gradients(call: str, tensors: Tensors, numbers: Any, *others: Any) -> Tensors:
    return _replay.backward(functools.partial(described(call).run, numbers), tensors, *others)


def _empty_gradients(
    call: str, tensors: Tensors, numbers: Any, seeds: Tensors, needed: Any, *_: object
) -> Tensors:
    return [torch.empty_like(x) for x, need in zip(tensors, needed, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.call, tensors, ctx.numbers, seeds, _ = inputs
    ctx.needed, ctx.seeds = [x.requires_grad for x in tensors], len(seeds)
    ctx.save_for_backward(*tensors, *seeds, *output)


def _backward(ctx: Any, upstream: Tensors) -> Any:
    saved, count = ctx.saved_tensors, len(ctx.needed)
    tensors, seeds, results = saved[:count], saved[count:][: ctx.seeds], saved[count + ctx.seeds :]
    arguments = tensors, ctx.numbers, seeds, ctx.needed, results, upstream
    found = iter(ops.attention_backward(ctx.call, *arguments))
    gradients = [next(found) if need else None for need in ctx.needed]
    return None, gradients, None if ctx.numbers else [], [None] * ctx.seeds, None


def _appending(function: Any) -> Any:
    """The caches come apart from the other tensors, and belong after the query.

    An op that changes a tensor can't return a list, so empty tensors bring the results to three.
    """

    def with_caches(call: str, tensors: Tensors, numbers: Any, *caches: Tensor) -> Any:
        results = function(call, [tensors[0], *caches, *tensors[1:]], numbers, [], [])
        return *results, *(tensors[0].new_empty(0) for _ in range(3 - len(results)))

    return with_caches


_PASS = "Tensor[] seeds, bool[] needed"
_define("attention", _PASS, _attention, _empty_results)
_define(
    "attention_backward",
    f"{_PASS}, Tensor[] results, Tensor[] upstream",
    _gradients,
    _empty_gradients,
)
_define(
    "append_and_attend",
    "Tensor(a!) k_cache, Tensor(b!) v_cache",
    _appending(_attention),
    _appending(_empty_results),
    "(Tensor, Tensor, Tensor)",
)
torch.library.register_autograd("attnc::attention", _backward, setup_context=_save, lib=_library)
