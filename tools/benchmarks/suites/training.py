"""A forward and a backward pass, counted as 3.5 times the forward's FLOPs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from attnc.torch import fuse, scaled_dot_product_attention
from benchmarks.checks import PEER_TOLERANCE, errors
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.peers import PEERS, dense
from benchmarks.suites.grid import Dense, grid
from benchmarks.suites.mods import BATCH, HEADS
from benchmarks.suites.variants import Variant

TOLERANCE = 6e-3


def causal_scores(causal: bool, s: Tensor) -> Tensor:
    hidden = torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).triu(1)
    return s.masked_fill(hidden, -math.inf) if causal else s


def problem_of(
    inputs: tuple[Tensor, Tensor, Tensor],
    forwards: Mapping[str, Callable[[], Call]],
    adjust: Callable[[Tensor], Tensor],
    flops: float,
    tolerance: float = TOLERANCE,
) -> Problem:
    """The last batch's last group of heads is checked. `adjust` masks and modifies its scores."""
    for tensor in inputs:
        tensor.requires_grad_()
    upstream = torch.randn_like(inputs[0])
    last = [(-1, slice(-n, None)) for n in (inputs[0].shape[1] // inputs[1].shape[1], 1, 1)]

    @cache
    def wanted() -> tuple[Tensor, ...]:
        parts = zip(inputs, last, strict=True)
        q, k, v = (x[at].detach().float().requires_grad_() for x, at in parts)
        out = adjust(q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        return torch.autograd.grad(out, (q, k, v), upstream[last[0]].float())

    def is_right(allowed: float, gradients: tuple[Tensor, ...]) -> bool:
        return all(
            got.isfinite().all() and errors(got[at], right.double())[0] <= allowed
            for got, at, right in zip(gradients, last, wanted(), strict=True)
        )

    def step(prepare: Callable[[], Call]) -> Call:
        forward = prepare()
        return lambda: torch.autograd.grad(forward(), inputs, upstream)

    contenders = [
        Contender(
            name,
            partial(step, prepare),
            partial(is_right, PEER_TOLERANCE if name in PEERS else tolerance),
        )
        for name, prepare in forwards.items()
    ]
    return Problem(contenders, 3.5 * flops)


@dataclass(frozen=True)
class Plain(Dense):
    def problem(self, device: str) -> Problem:
        q, k, v = self.tensors(device)
        ours = partial(scaled_dot_product_attention, is_causal=self.causal, enable_gqa=True)
        forwards: dict[str, Callable[[], Call]] = {
            "attnc": lambda: partial(ours, q, k, v),
            "deterministic": lambda: partial(ours, q, k, v, deterministic=True),
            "cudnn": partial(dense.sdpa, "cudnn", q, k, v, self.causal),
            "fa4": partial(dense.fa4, q, k, v, causal=self.causal),
        }
        return problem_of((q, k, v), forwards, partial(causal_scores, self.causal), self.flops())


@dataclass(frozen=True)
class Watched(Dense):
    """It also gives each head's greatest score, as QK-clip needs. `plain` doesn't."""

    def problem(self, device: str) -> Problem:
        q, k, v = self.tensors(device)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            s = causal_scores(self.causal, q @ k.mT / math.sqrt(q.shape[-1]))
            return s.softmax(-1) @ v, s.detach().amax((0, 2, 3))

        fused = fuse(attend)
        forwards: dict[str, Callable[[], Call]] = {
            "attnc": lambda: lambda: fused(q, k, v)[0],
            "plain": lambda: partial(scaled_dot_product_attention, q, k, v, is_causal=self.causal),
        }
        return problem_of((q, k, v), forwards, partial(causal_scores, self.causal), self.flops())


@dataclass(frozen=True)
class TrainedVariant(Variant):
    def problem(self, device: str) -> Problem:
        mods, q, k, v = self.operands(device)
        adjust = partial(mods.apply, b=BATCH - 1, h=HEADS - 1)
        return problem_of((q, k, v), self.ways(mods, q, k, v), adjust, mods.flops(self.seq, device))


CASES = grid(Plain, (64, 128, 256), (2048, 8192)) | {
    "llama3-8b-8k": Plain(1, 32, 8, 8192, 128, 128, True)
}
SUITE = Suite(CASES, ("cudnn", "fa4"), own=("attnc", "deterministic"))
WATCHED_SUITE = Suite(grid(Watched, (64, 128), (4096,)), (), own=("attnc", "plain"))
VARIANTS_SUITE = Suite(
    {name: TrainedVariant(name) for name in ("window", "documents", "alibi", "softcap")},
    ("flex", "fa4"),
)
