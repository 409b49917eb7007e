"""ring_attention: context parallelism, for a sequence that is sharded among ranks."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc.torch._eager.checking import ALWAYS_CHECKS, is_capturing
from attnc.torch._eager.launcher import constant
from attnc.torch._eager.prepared import checked_operands
from attnc.torch.distributed import _mods
from attnc.torch.distributed._chunks import ChunkAttention, Variant
from attnc.torch.distributed._mods import Mod
from attnc.torch.distributed._passes import Plan, RingAttention
from attnc.torch.distributed._peers import Peers
from attnc.torch.distributed._sequence import Layout, chunk_length, chunks_of

_NAMES = "query", "key", "value"


def _describe(tensor: Tensor) -> str:
    trains = tensor.requires_grad and torch.is_grad_enabled()
    return f"{tensor.dtype} {list(tensor.shape)}{' with a gradient' if trains else ''}"


def _plan(
    peers: Peers,
    layout: Layout,
    is_causal: bool,
    variant: Variant,
    operands: Sequence[Tensor],
    check: bool,
) -> tuple[Plan, list[Tensor]]:
    """Also gives the tensors that the mods capture.

    Within a pair of chunks, a position is an index plus a number, which keeps a mask's bounds.
    """
    own = chunks_of(peers.rank, peers.size, layout)
    queries, keys, _ = (
        chunk_length(f"this rank's {name}", tensor.shape[2], len(own))
        for name, tensor in zip(_NAMES, operands, strict=True)
    )
    plan = Plan(peers, len(own), [])
    chunks = plan.operands(operands, 0, 0)
    captured: dict[int, Tensor] = {}
    for back in range(peers.size):
        visiting = chunks_of((peers.rank - back) % peers.size, peers.size, layout)
        plan.steps.append({})
        for (ours, row), (theirs, column) in itertools.product(enumerate(own), enumerate(visiting)):
            hidden = is_causal and column * keys >= (row + 1) * queries
            if not hidden or row == column:  # each chunk of queries needs some result
                origin = 0, 0, row * queries, column * keys
                plan.steps[-1][ours, theirs] = ChunkAttention(
                    variant, origin, chunks, captured, check
                )
    tables = list(captured.values())
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*operands, *tables)):
        plan.steps[0][0, 0].check_gradients(chunks, tables)
    return plan, tables


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    *,
    mask_mod: Mod | None = None,
    is_causal: bool = False,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "zigzag",
    check: bool = False,
    schedule: str | None = None,
) -> Any:
    """This rank's rows of `flex_attention` on the whole sequence. Every rank must call it.

    Args:
        query: this rank's shard, [batch, heads, queries, size], as `shard_sequence` cuts it.
        key: likewise. Each of the three has the same shape on every rank.
        value: likewise.
        score_mod: gives the new score from (score, batch, head, query, key), with positions in the
            whole sequence. A captured tensor's gradient covers this rank's queries alone.
        block_mask: a BlockMask for the whole sequence.
        scale: by default, 1 / sqrt(size).
        enable_gqa: key and value may have fewer heads, and only those are sent.
        return_lse: return (out, lse), with each row's log-sum-exp over all keys as float32.
        mask_mod: says from (batch, head, query, key) whether a score is visible.
        is_causal: query i sees keys 0 to i, if the other masks allow. Hidden chunks cost no launch.
        group: the ranks that share the sequence; by default, all.
        layout: the one that `shard_sequence` was given.
        check: compare the ranks' shapes and options first, even if that waits for the GPU, name any
            index beyond its table, and raise on every rank. Over gloo they are always compared.
        schedule: fields of the forward kernel's schedule to fix, such as "blockM=128,blockN=64".

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    if any(map(_mods.is_distributed, (query, key, value))):
        raise UnsupportedError("ring_attention takes each rank's own shard; pass x.to_local()")
    operands = query, key, value = checked_operands(query, key, value)
    peers = Peers(group, query.device)
    check = check or (ALWAYS_CHECKS and not is_capturing(query))
    facts: dict[str, object] = dict(zip(_NAMES, map(_describe, operands), strict=True))
    peers.agree(facts | {"is_causal": bool(is_causal), "layout": layout}, check)
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[2] != value.shape[2]:
        raise InvalidArgumentError(
            f"query is {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}: "
            "each must be [batch, heads, length, size], and the last two equally long"
        )
    if block_mask is not None:
        whole = ((*x.shape[:2], x.shape[2] * peers.size, x.shape[3]) for x in (query, key))
        score_mod, blocks = _mods.listed(block_mask, score_mod, *whole)
        mask_mod = _mods.both(mask_mod, blocks)
    _mods.check_captures(score_mod, mask_mod)
    if is_causal:
        mask_mod = _mods.both(mask_mod, _mods.causal)
    scale = None if scale is None else constant("scale", scale)
    variant = Variant(score_mod, mask_mod, scale, bool(enable_gqa), schedule)
    operands = query, key.contiguous(), value.contiguous()  # as they will arrive
    with peers.refusing_together(check):
        plan, tables = _plan(peers, layout, bool(is_causal), variant, operands, check)
    function: Any = RingAttention
    out, lse = function.apply(plan, *operands, *tables)
    return (out, lse) if return_lse else out
