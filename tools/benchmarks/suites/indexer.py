"""DeepSeek's indexer, which chooses each query's keys, written as plain math for `fuse`."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attnc.torch import fuse
from benchmarks.checks import PEER_TOLERANCE, TOLERANCE, is_near
from benchmarks.contest import Contender, Problem, Suite

CHECKED_QUERIES = 16
EAGER_SCORES = 2**29  # that PyTorch holds at once
PAGE = 64


def scores(q: Tensor, k: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`q` is [batch, heads, queries, size], and each query sees the keys before its end."""
    s = ((q.bfloat16() @ k.bfloat16()[:, None].mT).float().relu() * weights).sum(1)
    return s.masked_fill(torch.arange(k.shape[1], device=k.device) >= ends, -math.inf)


@dataclass(frozen=True)
class Indexer:
    heads: int = 64
    count: int = 2048
    queries: int = 16384
    keys: int = 16384
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    paged: bool = False
    size: int = 128

    def problem(self, device: str) -> Problem:
        rows = self.batch, self.heads, self.queries
        q = torch.randn(*rows, self.size, device=device).to(self.dtype)
        pool = torch.randn(self.batch * self.keys // PAGE, PAGE, self.size, device=device)
        pages = torch.randperm(len(pool), device=device).int().view(self.batch, -1)
        k, pool = pool[pages].flatten(1, 2).to(self.dtype), pool.to(self.dtype)
        weights = torch.randn(*rows, 1, device=device)
        first = self.keys - self.queries + 1
        ends = torch.arange(first, self.keys + 1, device=device, dtype=torch.int32)[:, None]

        def choose(q: Tensor, k: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
            seen = k[pages].flatten(1, 2) if self.paged else k
            return scores(q, seen, weights, ends).topk(self.count, sorted=False).indices

        def eager() -> Tensor:
            step = max(EAGER_SCORES // (self.batch * self.heads * self.keys), 1)
            parts = []
            for at in range(0, self.queries, step):
                own, seen = slice(at, at + step), k[:, : max(first + at + step, self.count)]
                s = scores(q[:, :, own], seen, weights[:, :, own], ends[own])
                parts.append(s.topk(self.count, sorted=False).indices)
            return torch.cat(parts, 1)

        def is_right(tolerance: float, lists: Tensor) -> bool:
            """Keys that nearly tie may swap, so this compares the chosen keys' scores."""
            start = max(self.count - first, 0)
            some = slice(start, None, max((self.queries - start) // CHECKED_QUERIES, 1))
            s = (q[:1, :, some].double() @ k[:1, None].double().mT).relu() * weights[:1, :, some]
            own = lists[:1, some].long().sort().values
            if own.min() < 0 or (own >= ends[some]).any() or not own.diff().all():
                return False
            s = s.sum(1).masked_fill(torch.arange(self.keys).to(ends) >= ends[some], -math.inf)
            got = s.gather(2, own).sort(descending=True).values
            return is_near(got, s.topk(self.count).values, tolerance)

        ours = partial(fuse(choose), q, pool if self.paged else k, weights, ends)
        contenders = [
            Contender("attnc", lambda: ours, partial(is_right, TOLERANCE)),
            Contender("eager", lambda: eager, partial(is_right, PEER_TOLERANCE)),
        ]
        return Problem(contenders, 2 * self.batch * self.heads * self.size * int(ends.sum()))


FP8 = torch.float8_e4m3fn
CASES = {
    "64-heads": Indexer(),
    "32-heads-top-512": Indexer(32, 512),
    "fp8": Indexer(dtype=FP8),
    "fp8-pages-128k": Indexer(queries=4096, keys=131072, dtype=FP8, paged=True),
    "fp8-decode": Indexer(queries=1, keys=32768, batch=64, dtype=FP8, paged=True),
}
SUITE = Suite(CASES, ("eager",))
