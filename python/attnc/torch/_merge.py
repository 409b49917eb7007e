"""merge_attention: joins attentions to disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import Layout, compile_merge
from attnc.torch._eager import detours
from attnc.torch._eager.arguments import FLOATS, heads_first
from attnc.torch._eager.launcher import DTYPES, Launcher, place_of
from attnc.torch._eager.layouts import compact, expanded
from attnc.torch._eager.subclasses import is_wrapper

_Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]


@functools.lru_cache(maxsize=2048)
def _launcher(*tensors: _Description) -> Launcher:
    """Takes each part, and then its LSE."""
    shape, _, dtype, device = tensors[0]
    if len(shape) not in (3, 4) or dtype not in FLOATS:
        raise InvalidArgumentError(
            f"outs[0] is {dtype} {list(shape)}; it must be floats, [batch, queries, heads, size] "
            "or [total queries, heads, size]"
        )
    out, lse = compact(shape), compact((*shape[:-3], shape[-2], shape[-3]))
    results = [(out.shape, out.strides, dtype), (lse.shape, lse.strides, torch.float32)]
    views = []
    for n, (sizes, strides, kind, where) in enumerate([*tensors, *((*x, device) for x in results)]):
        wanted, _, wanted_kind = results[n % 2]
        if (sizes, kind, where) != (wanted, wanted_kind, device):
            raise InvalidArgumentError(
                f"{'lses' if n % 2 else 'outs'}[{n // 2}] is {kind} {list(sizes)} on {where}; it "
                f"must be {wanted_kind} {list(wanted)} on {device}"
            )
        layout = Layout(tuple(sizes), strides)
        views.append((kind, expanded(layout, (1, *sizes)[-3:]) if n % 2 else heads_first(layout)))
    kernel = compile_merge(DTYPES[dtype], len(tensors) // 2, shape[-1], place_of(device))
    return Launcher(kernel, device, views, [], results)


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


def _rerouted(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = detours.rerouted("merge", merge_attention, (list(outs), list(lses)), {})
    return out, lse


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The attention to all the keys, and its LSE, from attentions to disjoint sets of them.

    Args:
        outs: up to 15 results for the same queries, with any strides: each [batch, queries, heads,
            size], or each [total queries, heads, size].
        lses: their LSEs, float32 [batch, heads, queries] or [heads, total queries]. Where one is
            infinite, its part saw no key, and that row may hold anything.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    if len(outs) != len(lses) or not len(outs):
        raise InvalidArgumentError(
            f"there are {len(outs)} outs and {len(lses)} lses; pass one or more pairs"
        )
    if is_dynamo_compiling():
        return _rerouted(outs, lses)
    description, addresses, bits = [], [], 0
    trains = False
    for pair in zip(outs, lses, strict=True):
        for tensor in pair:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"outs and lses must hold tensors, not {type(tensor).__name__}")
            if type(tensor) is not Tensor and is_wrapper(tensor):
                return _rerouted(outs, lses)
            if tensor.requires_grad:
                trains = torch.is_grad_enabled()
            if tensor.is_neg():
                raise UnsupportedError(
                    "an out or an LSE is a negated view; call resolve_neg() on it"
                )
            description.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
            addresses.append(address := tensor.data_ptr())
            bits |= address
    if trains:
        function: Any = _Merge
        out, lse = function.apply(*(x for pair in zip(outs, lses, strict=True) for x in pair))
    else:
        out, lse = _launcher(*description).launch(addresses, bits & 15 == 0)
    return out, lse
