"""Causal prefill of paged and of packed requests. `plain` is attnc's dense kernel."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from attnc.torch import flash_attn_varlen_func, flash_attn_with_kvcache
from benchmarks.checks import PEER_TOLERANCE, TOLERANCE, is_request
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.inputs import PAGE_SIZE, offsets, random, shuffled_table
from benchmarks.peers import dense, paged
from benchmarks.suites.variants import plain_attnc


@dataclass(frozen=True)
class Prefill:
    is_paged: bool
    batch: int = 4
    length: int = 4096
    heads: int = 32
    kv_heads: int = 8
    size: int = 128

    def problem(self, device: str) -> Problem:
        table = shuffled_table([self.length] * self.batch, PAGE_SIZE, device)
        pool_shape = table.numel(), PAGE_SIZE, self.kv_heads, self.size
        pools = random(device, *pool_shape), random(device, *pool_shape)
        q = random(device, self.batch, self.length, self.heads, self.size)
        k, v = (pool[table].flatten(1, 2) for pool in pools)
        starts = offsets(self.batch, self.length, q.device)

        def is_right(tolerance: float, out: Tensor) -> bool:
            out = out.view_as(q)
            return bool(out.isfinite().all()) and all(
                is_request(out[b, :end], q[b, :end], k[b, :end], v[b, :end], tolerance)
                for b in (0, self.batch - 1)
                for end in (self.length // 8, self.length)
            )

        ours: Call
        loosely = partial(is_right, PEER_TOLERANCE)
        if self.is_paged:
            ours = partial(flash_attn_with_kvcache, q, *pools, block_table=table, causal=True)
            ours = partial(ours, cache_seqlens=starts.diff())
            theirs = paged.Step(q, [pools], table, starts.diff()).contenders(loosely)
        else:
            rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            ours = partial(flash_attn_varlen_func, *rows, starts, starts, causal=True)
            ours = partial(ours, self.length, self.length)
            theirs = [
                Contender(name, partial(way, [*rows], starts, self.length, causal=True), loosely)
                for name, way in (("fa3", dense.fa3_packed), ("fa4", dense.fa4_packed))
            ]
        plain = plain_attnc(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        contenders = [Contender("attnc", lambda: ours, partial(is_right, TOLERANCE)), plain]
        return Problem(contenders + theirs, 2 * q.numel() * self.length)


CASES = {"paged": Prefill(is_paged=True), "packed": Prefill(is_paged=False)}
SUITE = Suite(CASES, ("fa3", "fa4"), own=("attnc", "plain"))
