"""Holds results to attention in float64."""

import math
import random

import torch
from torch import Tensor

# The relative error that a whole result may have. A row may have ROW_FACTOR times as much.
TOLERANCE, ROW_FACTOR = 4e-3, 4
# A peer may round more than attnc does. Beyond these, it computed something else.
PEER_TOLERANCE, FP8_PEER_TOLERANCE = 2e-2, 0.1
CHECKED_QUERIES = 128


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool, first_row: int = 0) -> Tensor:
    """One head's attention in float64. `q` holds the queries from `first_row` on."""
    scores = q.double() @ k.double().T / math.sqrt(q.shape[-1])
    if causal:
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(first_row + 1)
        scores.masked_fill_(hidden, -math.inf)
    return scores.softmax(-1) @ v.double()


def errors(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The relative error of the whole and of the worst row, as `attnc run --check` defines them."""
    if not got.isfinite().all():
        return math.inf, math.inf
    gaps, norms = (got.double() - wanted).norm(dim=-1), wanted.norm(dim=-1)
    floor = (norms.square().mean() / min(wanted.shape[-1], 16)).sqrt()
    return float(gaps.norm() / norms.norm()), float((gaps / norms.maximum(floor)).max())


def is_near(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    whole, worst_row = errors(got, wanted)
    return whole <= tolerance and worst_row <= ROW_FACTOR * tolerance


def is_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, out: Tensor, tolerance: float
) -> bool:
    """Checks the first and last heads in full, and the last rows of 30 others."""
    if not out.isfinite().all():
        return False
    count, group = q.shape[0] * q.shape[1], q.shape[1] // k.shape[1]
    for n, index in enumerate([0, count - 1, *random.choices(range(count), k=30)]):
        b, h = divmod(index, q.shape[1])
        row = 0 if n < 2 else max(0, q.shape[2] - CHECKED_QUERIES)
        wanted = reference(q[b, h, row:], k[b, h // group], v[b, h // group], causal, row)
        if not is_near(out[b, h, row:], wanted, tolerance):
            return False
    return True


def is_request(out: Tensor, q: Tensor, k: Tensor, v: Tensor, tolerance: float) -> bool:
    """Checks a request's last queries under a causal mask. Each tensor is [tokens, heads, size]."""
    out, q = out[-CHECKED_QUERIES:], q[-CHECKED_QUERIES:]
    grouped = torch.unflatten(q.double(), 1, (k.shape[1], -1)).transpose(0, 1)
    scores = grouped.flatten(1, 2) @ k.double().permute(1, 2, 0) / math.sqrt(q.shape[-1])
    key = torch.arange(len(k), device=k.device)
    own = key[-len(q) :].repeat_interleave(grouped.shape[2])
    weights = scores.masked_fill(key > own[:, None], -math.inf).softmax(-1)
    mixed = (weights @ v.double().transpose(0, 1)).view(grouped.shape[:3] + v.shape[-1:])
    return is_near(out, mixed.transpose(0, 1).flatten(1, 2), tolerance)
