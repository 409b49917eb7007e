"""A float64 reference for one request at a time, and caches to test it on."""

import itertools
import math

import torch
from attention_checks import assert_rows_near, randn

import attnc.torch as at


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(device, lengths):
    return ints(device, [0, *itertools.accumulate(lengths)])


def scores_and_values(q, k, v, b, options):
    """Request `b`'s masked scores, and a value for each query head, from [tokens, heads, size]."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    s = q @ k.mT * options.get("softmax_scale", q.shape[-1] ** -0.5)
    h, i, j = torch.meshgrid(*(torch.arange(n, device=q.device) for n in s.shape), indexing="ij")
    behind = i + k.shape[1] - q.shape[1] - j
    if cap := options.get("softcap"):
        s = cap * torch.tanh(s / cap)
    if (slopes := options.get("alibi_slopes")) is not None:
        s = s - (slopes[b] if slopes.ndim == 2 else slopes)[h] * behind.abs()
    if score_mod := options.get("score_mod"):
        s = score_mod(s, torch.full_like(h, b), h, i, j).double()
    sides = options.get("window_size", (-1, -1))
    left, right = (math.inf if n == -1 or max(sides) < -1 else n for n in sides)
    visible = (behind <= left) & (-behind <= (0 if options.get("causal") else right))
    if mask_mod := options.get("mask_mod"):
        visible &= mask_mod(torch.full_like(h, b), h, i, j)
    return s.masked_fill(~visible, -math.inf), v


def attend(q, k, v, b=0, **options):
    """Request `b`, on [tokens, heads, size]: its output, its LSE and its keys' weights."""
    s, v = scores_and_values(q, k, v, b, options)
    lse = s.logsumexp(-1)
    if (sinks := options.get("sinks")) is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    weights = (s - lse[..., None]).exp().nan_to_num()
    return (weights @ v).transpose(0, 1), lse, weights.sum(1)


def assert_requests(outs, lses, queries, keys, values, weights=None, **options):
    """Each argument has an entry for each request."""
    for b, operands in enumerate(zip(queries, keys, values, strict=True)):
        out, lse, key_weights = attend(*operands, b, **options)
        assert_rows_near(outs[b], out)
        torch.testing.assert_close(lses[b].double(), lse, rtol=1e-3, atol=2e-2)
        if weights is not None:
            used = key_weights.shape[1]
            torch.testing.assert_close(
                weights[b][:, :used].double(), key_weights, rtol=3e-2, atol=1e-4
            )
            assert not weights[b][:, used:].any()


class Cache:
    """Requests' keys and values, with NaN in each unused slot. A `page` of None is unpaged."""

    def __init__(self, device, lengths, page=16, heads=2, size=64, room=0, dtype=torch.bfloat16):
        self.device, self.page, self.lengths = device, page, ints(device, lengths)
        capacity = -(-(max(lengths) + room) // (page or 1)) * (page or 1)
        self.k, self.v = (
            randn(device, len(lengths), capacity, heads, size, dtype=dtype) for _ in "kv"
        )
        for b, length in enumerate(lengths):
            self.k[b, length:] = self.v[b, length:] = math.nan
        self.table = None
        if page:
            pages = torch.randperm(len(lengths) * capacity // page, device=device)
            self.table = pages.int().view(len(lengths), -1)

    def pooled(self, tensor):
        """A copy of [batch, capacity, ...], in this cache's layout."""
        if not self.page:
            return tensor.clone()
        pages = (
            tensor.contiguous()
            .view(torch.uint8)
            .reshape(self.table.numel(), self.page, tensor.shape[2], -1)
        )
        return pages[self.table.flatten().argsort()].view(tensor.dtype)

    def unpooled(self, pool):
        if not self.page:
            return pool
        return pool.view(torch.uint8)[self.table.long()].flatten(1, 2).view(pool.dtype)

    def used(self, tensor, added=0):
        return [rows[:n] for rows, n in zip(tensor, (self.lengths + added).tolist(), strict=True)]

    def run(self, q, k=None, v=None, *new, **options):
        """On its own keys and values, or else on these pools."""
        k, v = (self.pooled(self.k), self.pooled(self.v)) if k is None else (k, v)
        layout = {"cache_seqlens": self.lengths, "block_table": self.table}
        return at.flash_attn_with_kvcache(
            q, k, v, *new, return_softmax_lse=True, **layout | options
        )

    def check(self, q, *pools, **options):
        """Holds a run to the reference on its own keys and values, and gives the output."""
        out, lse, *weights = self.run(q, *pools, **options)
        assert_requests(out, lse, q, self.used(self.k), self.used(self.v), *weights, **options)
        return out
