"""Layers of open models, split over GPUs and at lengths that a seed draws, so none is tuned to."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from attnc.torch import flash_attn_varlen_func
from benchmarks.checks import PEER_TOLERANCE, TOLERANCE, is_attention
from benchmarks.clock import Call
from benchmarks.contest import Case, Contender, Problem, Suite
from benchmarks.peers import dense
from benchmarks.suites import forward, training
from benchmarks.suites.grid import Dense

# Query heads, KV heads and head size.
MODELS = {
    "llama3-8b": (32, 8, 128),
    "llama3-70b": (64, 8, 128),
    "qwen2.5-7b": (28, 4, 128),
    "qwen3-235b": (64, 4, 128),
    "mistral-large": (96, 8, 128),
    "olmo2-7b": (32, 32, 128),
    "gemma3-12b": (16, 8, 256),
    "gpt-oss": (64, 8, 64),
    "smollm2": (15, 5, 64),
    "bert-large": (16, 16, 64),
    "phi3-mini": (32, 32, 96),
    "phi2": (32, 32, 80),
}
COUNT, MOST_TOKENS, LONGEST = 20, 24576, 8192


@dataclass(frozen=True)
class Packed(Dense):
    """One batch of `seq` tokens, which `lengths` cut into sequences."""

    lengths: tuple[int, ...]
    trains: bool

    def flops(self) -> float:
        return super().flops() * sum(n * n for n in self.lengths) / self.seq**2

    def _forwards(self, *qkv: Tensor) -> Mapping[str, Callable[[], Call]]:
        starts = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32).to(qkv[0].device)
        longest = max(self.lengths)

        def ours(rows: list[Tensor], starts: Tensor, longest: int, causal: bool) -> Call:
            q, k, v = rows
            return partial(
                flash_attn_varlen_func, q, k, v, starts, starts, longest, longest, causal=causal
            )

        def prepare(way: Callable[..., Call]) -> Call:
            def call() -> Tensor:
                rows = [x.squeeze(0).transpose(0, 1) for x in qkv]
                out: Tensor = way(rows, starts, longest, causal=self.causal)()
                return out.transpose(0, 1).unsqueeze(0)

            return call

        ways: dict[str, Callable[..., Call]] = {
            "attnc": ours,
            "fa3": dense.fa3_packed,
            "fa4": dense.fa4_packed,
        }
        return {
            name: partial(prepare, way)
            for name, way in ways.items()
            if name != "fa3" or not self.trains
        }

    def _masked(self, s: Tensor) -> Tensor:
        owners = torch.repeat_interleave(torch.tensor(self.lengths, device=s.device))
        visible = owners[:, None] == owners
        return s.masked_fill(~(visible.tril() if self.causal else visible), -math.inf)

    def problem(self, device: str) -> Problem:
        qkv = self.tensors(device)
        if self.trains:
            return training.problem_of(qkv, self._forwards(*qkv), self._masked, self.flops())

        def is_right(tolerance: float, out: Tensor) -> bool:
            sequences = list(
                zip(*(torch.split(x, list(self.lengths), 2) for x in (*qkv, out)), strict=True)
            )
            return all(
                is_attention(q, k, v, self.causal, own, tolerance)
                for q, k, v, own in (sequences[0], sequences[-1])
            )

        contenders = [
            Contender(
                name, prepare, partial(is_right, TOLERANCE if name == "attnc" else PEER_TOLERANCE)
            )
            for name, prepare in self._forwards(*qkv).items()
        ]
        return Problem(contenders, self.flops())


def _between(draw: random.Random, least: int, most: int) -> int:
    """As likely in one octave as in another."""
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _lengths(draw: random.Random, total: int, median: int) -> tuple[int, ...]:
    lengths: list[int] = []
    while left := total - sum(lengths):
        lengths.append(min(left, 2 + int(median * draw.lognormvariate(0, 0.9))))
    return tuple(lengths)


def _case(draw: random.Random, trains: bool) -> tuple[str, Case]:
    model = draw.choice(list(MODELS))
    heads, kv_heads, size = MODELS[model]
    gpus = draw.choice(
        [n for n in (1, 2, 4, 8) if heads % n == 0 and math.gcd(kv_heads, n) in (n, kv_heads)]
    )
    causal = draw.random() < 0.7
    name = f"{model}-tp{gpus}-{'causal' if causal else 'full'}"
    shard = heads // gpus, max(kv_heads // gpus, 1)
    if draw.random() < 1 / 3:
        median = _between(draw, 50, 1500)
        shape = Dense(1, *shard, LONGEST, size, size, causal)
        lengths = _lengths(draw, LONGEST, median)
        return f"{name}-packed-{median}", Packed(**asdict(shape), lengths=lengths, trains=trains)
    seq = _between(draw, 256, LONGEST)
    batch = max(min(_between(draw, 4096, MOST_TOKENS) // seq, 32), 1)
    kind = training.Plain if trains else forward.Forward
    return f"{name}-{batch}x{seq}", kind(batch, *shard, seq, size, size, causal)


def suite(trains: bool, seed: int = 0) -> Suite:
    draw = random.Random(f"{trains} {seed}")
    cases = dict(_case(draw, trains) for _ in range(COUNT))
    return Suite(cases, ("cudnn", "fa4") if trains else ("cudnn", "fa3", "fa4"))
