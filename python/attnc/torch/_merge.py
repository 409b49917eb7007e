"""merge_attention: joins attentions to disjoint sets of keys."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import Layout, compile_merge
from attnc.torch._arguments import FLOATS, heads_first
from attnc.torch._launcher import DTYPES, Launcher, place_of, refuse_gradients
from attnc.torch._layouts import compact, expanded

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


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The attention to all the keys, and its LSE, from attentions to disjoint sets of them.

    Args:
        outs: up to 15 results for the same queries, with any strides: each [batch, queries, heads,
            size], or each [total queries, heads, size].
        lses: their LSEs, float32 [batch, heads, queries] or [heads, total queries]. Where one is
            minus infinity, its part's row may hold anything.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    if len(outs) != len(lses) or not len(outs):
        raise InvalidArgumentError(
            f"there are {len(outs)} outs and {len(lses)} lses; pass one or more pairs"
        )
    description, addresses, bits = [], [], 0
    for pair in zip(outs, lses, strict=True):
        for tensor in pair:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"outs and lses must hold tensors, not {type(tensor).__name__}")
            if tensor.requires_grad:
                refuse_gradients("merge_attention")
            if tensor.is_neg():
                raise UnsupportedError(
                    "an out or an LSE is a negated view; call resolve_neg() on it"
                )
            description.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
            addresses.append(address := tensor.data_ptr())
            bits |= address
    out, lse = _launcher(*description).launch(addresses, bits & 15 == 0)
    return out, lse
