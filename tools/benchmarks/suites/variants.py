"""Masks and score functions. The peers' lists of blocks are built outside the timing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from attnc.torch import flex_attention, scaled_dot_product_attention
from benchmarks import peers
from benchmarks.checks import PEER_TOLERANCE, TOLERANCE, is_attention, is_near
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.inputs import random_heads
from benchmarks.peers import dense
from benchmarks.suites.mods import BATCH, DIM, HEADS, Mods, all_mods

OWN_TOLERANCE = 2 * TOLERANCE  # some layers round Q and K once more


def heads_check(wanted: Callable[[int, int], Tensor]) -> Callable[..., bool]:
    """Holds the first and the last head of a result to `wanted`, of a batch and a head."""
    known = cache(wanted)

    def is_right(out: Tensor, tolerance: float = OWN_TOLERANCE) -> bool:
        ends = (0, 0), (BATCH - 1, HEADS - 1)
        return all(is_near(out[b, h], known(b, h), tolerance) for b, h in ends)

    return is_right


def plain_attnc(q: Tensor, k: Tensor, v: Tensor) -> Contender:
    """attnc's causal attention with nothing traced, for comparison."""
    grouped = q.shape[1] != k.shape[1]
    call = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=grouped)
    is_right = partial(is_attention, q, k, v, True, tolerance=TOLERANCE)
    return Contender("plain", lambda: call, is_right)


@dataclass(frozen=True)
class Variant:
    name: str
    seq: int = 8192

    def _block_mask(self, mods: Mods, device: torch.device) -> Any:
        sizes = mods.mask_batch, mods.mask_heads, self.seq, self.seq
        return mods.mask and peers.load("flex").create_block_mask(mods.mask, *sizes, device)

    def _flex(self, mods: Mods, *qkv: Tensor) -> Call:
        torch._dynamo.reset()
        compiled = torch.compile(peers.load("flex").flex_attention, dynamic=False)
        blocks = self._block_mask(mods, qkv[0].device)
        return partial(compiled, *qkv, score_mod=mods.score, block_mask=blocks)

    def _fa4(self, mods: Mods, q: Tensor, k: Tensor, v: Tensor) -> Call:
        if mods.flash:
            return dense.fa4(q, k, v, **mods.flash)
        from benchmarks.peers import fa4_mods

        options = dict(fa4_mods.OPTIONS[self.name])
        if mods.table is not None:
            options["aux_tensors"] = [mods.table]
        if mods.mask and "causal" not in options:
            options |= fa4_mods.sparsity(self._block_mask(mods, q.device))
        return dense.fa4(q, k, v, **options)

    def operands(self, device: str) -> tuple[Mods, Tensor, Tensor, Tensor]:
        q, k, v = (random_heads(BATCH, HEADS, self.seq, DIM, device) for _ in "qkv")
        return all_mods(self.seq, device)[self.name], q, k, v

    def ways(self, mods: Mods, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Callable[[], Call]]:
        """For each contender that can express the variant, what prepares its call."""
        ways: dict[str, Callable[[], Call]] = {
            "attnc": lambda: partial(flex_attention, q, k, v, mods.score, mask_mod=mods.mask),
            "flex": partial(self._flex, mods, q, k, v),
            "fa4": partial(self._fa4, mods, q, k, v),
        }
        if mods.flash:
            ways["fa3"] = partial(dense.fa3, q, k, v, **mods.flash)
        if self.name == "causal":
            ways["cudnn"] = partial(dense.sdpa, "cudnn", q, k, v, True)
        return ways

    def problem(self, device: str) -> Problem:
        mods, q, k, v = self.operands(device)

        def wanted(b: int, h: int) -> Tensor:
            s = q[b, h].double() @ k[b, h].double().T / math.sqrt(DIM)
            return mods.apply(s, b, h).softmax(-1) @ v[b, h].double()

        is_right = heads_check(wanted)
        loosely = partial(is_right, tolerance=PEER_TOLERANCE)
        contenders = [
            Contender(name, prepare, is_right if name == "attnc" else loosely)
            for name, prepare in self.ways(mods, q, k, v).items()
        ]
        if self.name == "causal":
            contenders.append(plain_attnc(q, k, v))
        return Problem(contenders, mods.flops(self.seq, device))


CASES = {name: Variant(name) for name in all_mods(128, "cpu")}
SUITE = Suite(CASES, ("flex", "cudnn", "fa3", "fa4"), own=("attnc", "plain"))
