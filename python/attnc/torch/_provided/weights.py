"""FlashAttention-2's third result under dropout: the weights, negated where they were dropped.

No kernel stores them. They are the outputs of the same call for values that are unit vectors.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc._errors import UnsupportedError
from attnc.torch import _flash
from attnc.torch._eager.dropout import draw_seed, given_seeds
from attnc.torch._provided.rotary import positions_of

_KEYS_AT_ONCE = 128


def _unstacked(named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of any of the functions, as those of one that takes q, k and v."""
    named = dict(named)
    for stack in named.keys() & {"qkv", "kv"}:
        named.update(zip(stack, named.pop(stack).unbind(-3), strict=True))
    for shared in named.keys() & {"cu_seqlens", "max_seqlen"}:
        named[f"{shared}_q"] = named[f"{shared}_k"] = named.pop(shared)
    return named | {"return_attn_probs": False}


def _weights(named: dict[str, Any]) -> Tensor:
    """[batch, heads, queries, keys], where each request's count from 0."""
    q, k, starts = named["q"], named["k"], named.get("cu_seqlens_q")
    function: Any = _flash.flash_attn_func if starts is None else _flash.flash_attn_varlen_func
    keys = int(named.get("max_seqlen_k", k.shape[-3]))
    columns = torch.arange(_KEYS_AT_ONCE, device=k.device)
    own = positions_of(k, 0, named.get("cu_seqlens_k"))[:, None, None]
    firsts = range(0, max(keys, 1), _KEYS_AT_ONCE)
    units = ((own == first + columns).to(k.dtype).expand(*k.shape[:-1], -1) for first in firsts)
    rows = torch.cat([function(**named | {"v": v}) for v in units], -1)[..., :keys]
    if starts is not None:
        tokens = starts[:-1, None] + torch.arange(int(named["max_seqlen_q"]), device=q.device)
        padded = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
        rows = padded[tokens.where(tokens < starts[1:, None], len(rows))]
    return rows.transpose(1, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def with_weights(function: Callable[..., Any], named: dict[str, Any]) -> tuple[Tensor, ...]:
    """The output, the LSE, and each weight as a share of its row's largest."""
    if named.get("block_table") is not None:
        raise UnsupportedError("with block_table and dropout, leave return_attn_probs out")
    first = named.get("q", named.get("qkv"))
    seed = draw_seed(getattr(first, "device", torch.device("cpu")))
    token = given_seeds.set(itertools.repeat(seed))
    try:
        out, lse, _ = function(**named)
        with torch.no_grad():
            plain = _unstacked(named)
            weights, stays = _weights(plain | {"dropout_p": 0.0}), _weights(plain) != 0
    finally:
        given_seeds.reset(token)
    if weights.numel():
        weights /= weights.amax(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    return out, lse, weights.where(stays, -weights)
