"""merge_attention: joins attentions to disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import Layout, compile_merge
from attnc.torch._eager import detours
from attnc.torch._eager.arguments import FLOATS, as_given, check_plain, expect, heads_first
from attnc.torch._eager.launcher import DTYPES, Launcher, place_of, refuse_gradients
from attnc.torch._eager.layouts import compact, expanded
from attnc.torch._eager.overlap import check_apart
from attnc.torch._eager.subclasses import is_wrapper

_Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]
_MOST_PARTS = 31  # of one kernel


def _check_parts(tensors: Sequence[_Description]) -> None:
    shape, _, dtype, device = tensors[0]
    if len(shape) not in (3, 4) or dtype not in FLOATS:
        raise InvalidArgumentError(
            f"outs[0] is {dtype} {list(shape)}; it must be floats, [batch, queries, heads, size] "
            "or [total queries, heads, size]"
        )
    pair = (shape, dtype), ((*shape[:-3], shape[-2], shape[-3]), torch.float32)
    for n, (sizes, _, kind, where) in enumerate(tensors):
        wanted, wanted_kind = pair[n % 2]
        if (sizes, kind, where) != (wanted, wanted_kind, device):
            raise InvalidArgumentError(
                f"{'lses' if n % 2 else 'outs'}[{n // 2}] is {kind} {list(sizes)} on {where}; it "
                f"must be {wanted_kind} {list(wanted)} on {device}"
            )


@functools.lru_cache(maxsize=2048)
def _launcher(given_out: Layout | None, *tensors: _Description) -> Launcher:
    """Takes each part and then its LSE, and last the caller's `out`, if there is one."""
    _check_parts(tensors)
    shape, _, dtype, device = tensors[0]
    out, lse = given_out or compact(shape), compact((*shape[:-3], shape[-2], shape[-3]))
    results = [(out.shape, out.strides, dtype), (lse.shape, lse.strides, torch.float32)]
    views = []
    for n, (sizes, strides, kind) in enumerate([*(x[:3] for x in tensors), *results]):
        layout = Layout(tuple(sizes), strides)
        views.append((kind, expanded(layout, (1, *sizes)[-3:]) if n % 2 else heads_first(layout)))
    kernel = compile_merge(DTYPES[dtype], len(tensors) // 2, shape[-1], place_of(device))
    return Launcher(kernel, device, views, [], results[given_out is not None :])


class _Merge(torch.autograd.Function):
    """Takes each part, and then its LSE. With w = exp(its LSE - lse), a part's gradient is
    w d_out, and its LSE's is w (d_lse + d_out . (part - out))."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> tuple[Tensor, Tensor]:
        results = merge_attention(parts[::2], parts[1::2])
        ctx.save_for_backward(*results, *parts)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError("attnc has no second derivative; leave create_graph=True out")
        out, lse, *parts = ctx.saved_tensors
        d_out, gradients = d_out.float(), []
        for part, own in zip(parts[::2], parts[1::2], strict=True):
            unused = own.isinf()  # such rows may hold anything, and so may their d_lse
            weight = (own - lse).exp().masked_fill(unused, 0)
            gain = (d_out * (part.float() - out)).sum(-1).mT + d_lse
            gradients.append((weight.mT[..., None] * d_out).to(part.dtype))
            gradients.append((weight * gain).masked_fill(unused, 0))
        return tuple(gradients)


def _rerouted(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None
) -> tuple[Tensor, Tensor]:
    merged, lse = detours.rerouted("merge", merge_attention, (list(outs), list(lses)), {"out": out})
    return merged, lse


def _in_groups(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sums stay in float32, so that the result is still rounded once."""
    groups = [
        merge_attention([x.float() for x in outs[n : n + _MOST_PARTS]], lses[n : n + _MOST_PARTS])
        for n in range(0, len(outs), _MOST_PARTS)
    ]
    merged, lse = merge_attention(*zip(*groups, strict=True))
    return rounded_into(out, merged.to(outs[0].dtype), lse, [*outs, *lses]), lse


def rounded_into(
    out: Tensor | None, rounded: Tensor, lse: Tensor, parts: Sequence[Tensor]
) -> Tensor:
    """Puts a merge of `parts` in any `out`. Merging one part is a copy with a launch's checks."""
    if out is None:
        return rounded
    check_apart(out, "a part", parts)
    return merge_attention([rounded], [lse], out=out)[0]


def merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The attention to all the keys, and its LSE, from attentions to disjoint sets of them.

    Args:
        outs: results for the same queries, with any strides: each [batch, queries, heads, size],
            or each [total queries, heads, size]. Up to 31 take one kernel.
        lses: their LSEs, float32 [batch, heads, queries] or [heads, total queries]. Where one is
            infinite, its part saw no key, and that row may hold anything.
        out: receives the result, and is returned. It has the parts' shape and type and any strides,
            and overlaps none of them. Such a call has no gradient.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    if len(outs) != len(lses) or not len(outs):
        raise InvalidArgumentError(
            f"there are {len(outs)} outs and {len(lses)} lses; pass one or more pairs"
        )
    if is_dynamo_compiling():
        return _rerouted(outs, lses, out)
    description, addresses, bits = [], [], 0
    trains = False
    for pair in zip(outs, lses, strict=True):
        for tensor in pair:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"outs and lses must hold tensors, not {type(tensor).__name__}")
            if type(tensor) is not Tensor and is_wrapper(tensor):
                return _rerouted(outs, lses, out)
            if tensor.requires_grad:
                trains = torch.is_grad_enabled()
            if tensor.is_neg():
                raise UnsupportedError(
                    "an out or an LSE is a negated view; call resolve_neg() on it"
                )
            description.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
            addresses.append(address := tensor.data_ptr())
            bits |= address
    if out is not None:
        if is_wrapper(out):
            return _rerouted(outs, lses, out)
        check_plain("out", out, "outs[0]", outs[0])
        expect("out", out, outs[0].shape, [outs[0].dtype])
        if trains or out.requires_grad:
            refuse_gradients("a call with out")
    if trains:
        function: Any = _Merge
        merged, lse = function.apply(*(x for pair in zip(outs, lses, strict=True) for x in pair))
    elif len(outs) > _MOST_PARTS:
        _check_parts(description)
        merged, lse = _in_groups(outs, lses, out)
    elif out is None:
        merged, lse = _launcher(None, *description).launch(addresses, bits & 15 == 0)
    else:
        addresses.append(address := out.data_ptr())
        [lse] = _launcher(as_given(out), *description).launch(addresses, (bits | address) & 15 == 0)
        increment_version(merged := out)
    return merged, lse
