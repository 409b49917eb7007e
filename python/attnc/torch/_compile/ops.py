"""Registers the ops that stand for attnc's calls in PyTorch's graphs. No eager call imports it.

Each takes a `call` from `described.describe`, with its tensors and numbers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import _FlopCounterMode

from attnc._errors import UnsupportedError
from attnc.torch._compile.described import described
from attnc.torch._compile.repeats import repeated
from attnc.torch._eager import replay
from attnc.torch._eager.subclasses import is_wrapper

_CALL = "str call, Tensor[] tensors, SymInt[] numbers"
_CACHES = 1, 2  # their places among a call's tensors
_library: Any = torch.library.Library("attnc", "DEF")  # type: ignore[no-untyped-call]
ops: Any = torch.ops.attnc
Tensors = Sequence[Tensor]
_native: Any = torch._C
# What is left to dispatch on if no mode or subclass is to see the op.
_PLAIN_KEYS = {
    _native.DispatchKeySet(getattr(_native.DispatchKey, kind))
    .add(getattr(_native.DispatchKey, f"Autograd{kind}"))
    .raw_repr()
    for kind in ("CPU", "CUDA")
}


def register_ops() -> None:
    """Defines `torch.ops.attnc`, as `torch.export.load` needs of a process that traced no call."""
    # Importing this module has done it.


def _define(name: str, arguments: str, run: Any, fake: Any, results: str = "Tensor[]") -> None:
    tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
    _library.define(f"{name}({_CALL}, {arguments}) -> {results}", tags=tags)
    _library.impl(name, torch.compiler.disable(run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"attnc::{name}", fake, lib=_library)

    def counted(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """A mode is off while an op runs, and this one must see the launch."""
        if any(is_wrapper(x) for x in args[1]):
            return op(*args, **kwargs)
        with mode:
            return run(*args, **kwargs)

    torch.library.register_torch_dispatch(f"attnc::{name}", _FlopCounterMode, counted, lib=_library)


def _forward(call: str, tensors: Tensors, numbers: Any, seeds: Tensors, needed: Any) -> Tensors:
    return replay.forward(functools.partial(described(call).run, numbers), tensors, seeds, needed)


def _attention(call: str, tensors: Tensors, numbers: Any, seeds: Tensors, needed: Any) -> Tensors:
    run = functools.partial(_forward, call, tensors, numbers, seeds, needed)
    if not described(call).may_repeat:
        return run()
    return repeated(run, (call, *numbers, *needed), [*tensors, *seeds])


def _empty_results(call: str, tensors: Tensors, numbers: Any, *_: object) -> Tensors:
    return described(call).empty_results(numbers, tensors)


def _gradients(
    call: str,
    tensors: Tensors,
    numbers: Any,
    seeds: Tensors,
    needed: Any,
    results: Tensors,
    upstream: Sequence[Tensor | None],
) -> Tensors:
    def run() -> Tensors:
        function = functools.partial(described(call).run, numbers)
        return replay.backward(function, tensors, seeds, needed, results, upstream)

    if not described(call).may_repeat:
        return run()
    settings = call, *numbers, *needed, tuple([x is None for x in upstream])
    given = [*tensors, *seeds, *results, *[x for x in upstream if x is not None]]
    return repeated(run, settings, given)


def _empty_gradients(
    call: str, tensors: Tensors, numbers: Any, seeds: Tensors, needed: Any, *_: object
) -> Tensors:
    return [torch.empty_like(x) for x, need in zip(tensors, needed, strict=True) if need]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, below: Any, call: str, others: Any, *tensors: Tensor) -> Any:
        ctx.call, (ctx.numbers, seeds, _) = call, others
        # An exported program may be given other tensors that need gradients than it was made with.
        ctx.needed, ctx.seeds = [x.requires_grad for x in tensors], len(seeds)
        results = below(call, tensors, ctx.numbers, seeds, ctx.needed)
        ctx.save_for_backward(*tensors, *seeds, *results)
        ctx.set_materialize_grads(False)  # the LSE's zeros would cost a launch
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.needed)
        tensors, seeds, results = (
            saved[:count],
            saved[count:][: ctx.seeds],
            saved[count + ctx.seeds :],
        )
        arguments = tensors, ctx.numbers, seeds, ctx.needed, results, upstream
        found = iter(ops.attention_backward(ctx.call, *arguments))
        return None, None, None, *(next(found) if need else None for need in ctx.needed)


def _below_autograd(keys: Any, *args: Any) -> Any:
    with _native._AutoDispatchBelowAutograd():
        return ops.attention.default.redispatch(keys & _native._after_autograd_keyset, *args)


def _with_autograd(keys: Any, call: str, tensors: Tensors, *others: Any) -> Tensors:
    """Compiled code comes here at each step, so plain tensors skip a second dispatch."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        function: Any = _Recorded
        return list(
            function.apply(functools.partial(_below_autograd, keys), call, others, *tensors)
        )
    if keys.raw_repr() in _PLAIN_KEYS:
        return _attention(call, tensors, *others)
    return list(_below_autograd(keys, call, tensors, *others))


def _padded(results: Tensors, like: Tensor) -> Any:
    """An op that changes a tensor can't return a list, so empty ones bring the results to three."""
    return *results, *(like.new_empty(0) for _ in range(3 - len(results)))


def _merged(tensors: Tensors, written: Tensors, places: Sequence[int]) -> Tensors:
    merged = list(tensors)
    for place, tensor in zip(places, written, strict=True):
        merged.insert(place, tensor)
    return merged


def _writing(function: Any) -> Any:
    def call_with(call: str, tensors: Tensors, numbers: Any, written: Tensors, places: Any) -> Any:
        merged = _merged(tensors, written, places)
        results = function(call, merged, numbers, [], [])
        return _padded(results, results[0] if results else merged[0])

    return call_with


def _append(call: str, tensors: Tensors, numbers: Any, *caches: Tensor) -> Any:
    return _writing(_forward)(call, tensors, numbers, caches, _CACHES)


def _empty_append(call: str, tensors: Tensors, numbers: Any, *caches: Tensor) -> Any:
    """Only a compiler calls this, and it would take the scales to be unchanged."""
    if len(described(call).written(_merged(tensors, caches, _CACHES))) > len(_CACHES):
        raise UnsupportedError(
            "this exported program doesn't say that appending writes k_descale or v_descale, so "
            "compiling it would lose them; export it again"
        )
    return _writing(_empty_results)(call, tensors, numbers, caches, _CACHES)


def _check_offset(tensor: Tensor) -> None:
    """Inductor passes a view that an op changes at offset 0, if its offset is symbolic."""
    offset: Any = tensor.storage_offset()
    if tensor._base is not None and isinstance(offset, torch.SymInt) and offset != 0:
        raise UnsupportedError(
            "torch.compile can't write to a cache or an out that is a view at a dynamic offset; "
            "give each, and a cache's scales, tensors of their own, or compile with dynamic=False"
        )


def write(call: str, tensors: Tensors, numbers: Any, appends: bool) -> Any:
    """Calls the op for a call that changes its arguments, and declares all that this writes."""
    # Any other view of the same memory, as a mod may hold, must see what is written.
    owners = [id(x if x._base is None else x._base) for x in tensors]
    changed = {owners[n] for n in described(call).written(tensors)}
    places = [n for n, owner in enumerate(owners) if owner in changed]
    written = [tensors[n] for n in places]
    for tensor in written:
        _check_offset(tensor)
    others = [x.detach() for n, x in enumerate(tensors) if n not in places]
    if tuple(places) == _CACHES and appends:
        return ops.append_and_attend(call, others, numbers, *written)
    return ops.write_and_attend(call, others, numbers, written, places)


_PASS = "Tensor[] seeds, bool[] needed"
_define("attention", _PASS, _attention, _empty_results)
_define(
    "attention_backward",
    f"{_PASS}, Tensor[] results, Tensor?[] upstream",
    _gradients,
    _empty_gradients,
)
_THREE = "(Tensor, Tensor, Tensor)"
_define(
    "append_and_attend", "Tensor(a!) k_cache, Tensor(b!) v_cache", _append, _empty_append, _THREE
)
_define(
    "write_and_attend",
    "Tensor(a!)[] written, int[] places",
    _writing(_forward),
    _writing(_empty_results),
    _THREE,
)
_uncompiled = torch.compiler.disable(_with_autograd)  # type: ignore[no-untyped-call]
_library.impl("attention", _uncompiled, "Autograd", with_keyset=True)
