"""Attention to the keys that each query's list names, which the kernel gathers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnc._errors import InvalidArgumentError
from attnc.torch import fuse
from attnc.transformers._mask import Mask
from attnc.transformers._mods import Mod

# The rows of a tile, which share each key that it reads.
_MASKED_ROWS, _GATHERED_ROWS = 128, 64


def as_lists(indices: Tensor, scores: tuple[int, ...]) -> Tensor:
    """As [batch, groups of heads, queries, count]."""
    batch, heads, queries, _ = scores
    lists = indices[:, None] if indices.ndim == 3 else indices
    if (
        lists.ndim != 4
        or lists.is_floating_point()
        or lists.dtype == torch.bool
        or lists.shape[0] not in (1, batch)
        or not lists.shape[1]
        or heads % lists.shape[1]
        or lists.shape[2] not in (1, queries)
    ):
        raise InvalidArgumentError(
            f"indices is {indices.dtype} of {list(indices.shape)}; it must hold integers, and be "
            f"[{batch}, {queries}, count] or [{batch}, groups of heads, {queries}, count]"
        )
    return lists.expand(batch, -1, queries, -1)


def gathering_pays(lists: Tensor, query: Tensor, key: Tensor) -> bool:
    """Whether it reads fewer keys than a mask. Heads that share a list and keys read them once."""
    (_, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
    gathered = min(heads // max(kv_heads, lists.shape[1]), _GATHERED_ROWS)
    masked = min(queries * (heads // kv_heads), _MASKED_ROWS)
    return lists.shape[3] * masked <= keys * gathered


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    places: Tensor,
    score_mod: Mod | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """Nothing here is stored. A place just past the keys is padding."""
    chosen = places.new_zeros(*places.shape[:3], k.shape[2] + 1, dtype=torch.bool)
    chosen = chosen.scatter(3, places, True)[..., :-1]
    k, v, chosen = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v, chosen))
    scores = (q @ k.mT).float() * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        b, h, i, j = (torch.arange(n, device=q.device) for n in scores.shape)
        scores = score_mod(scores, b[:, None, None, None], h[:, None, None], i[:, None], j)
    scores = scores.masked_fill(~chosen, -math.inf)
    if sinks is None:
        weights = scores.softmax(3)
    else:
        weights = torch.cat([scores, sinks.expand(*q.shape[:3], 1)], 3).softmax(3)[..., :-1]
    if dropout:
        weights = F.dropout(weights, dropout)
    return (weights.to(v.dtype) @ v).transpose(1, 2).contiguous()


_FUSED = fuse(_attend), fuse(_attend, deterministic=True)


def attend_to_lists(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lists: Tensor,
    mask: Mask,
    score_mod: Mod | None,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
    deterministic: bool,
) -> Tensor:
    """`sinks` broadcasts to [batch, heads, queries, 1]. An index outside the keys is padding."""
    keys = key.shape[2]
    places = lists.long().where((lists >= 0) & (lists < keys), keys)
    places = mask.restricted(places, query.shape[1], keys)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    fused = _FUSED[1] if deterministic else _FUSED[0]
    return fused(query, key, value, places, score_mod, scale, softcap, sinks, dropout)
