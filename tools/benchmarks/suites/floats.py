"""Attention in float32, beside PyTorch's memory-efficient kernel, the only one that takes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from attnc.torch import scaled_dot_product_attention
from benchmarks.checks import is_attention
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.peers import dense
from benchmarks.suites.grid import Dense, grid
from benchmarks.suites.training import causal_scores, problem_of

TOLERANCE = 3e-5


@dataclass(frozen=True)
class Floats(Dense):
    trains: bool = False

    def _operand(self, tensor: Tensor) -> Tensor:
        """With all of a float32's digits in use."""
        return tensor.float() * (math.pi / 3)

    def problem(self, device: str) -> Problem:
        q, k, v = map(self._operand, self.tensors(device))
        forwards: dict[str, Callable[[], Call]] = {
            "attnc": lambda: partial(scaled_dot_product_attention, q, k, v, is_causal=self.causal),
            "efficient": partial(dense.sdpa, "efficient", q, k, v, self.causal),
        }
        if self.trains:
            adjust = partial(causal_scores, self.causal)
            return problem_of((q, k, v), forwards, adjust, self.flops(), TOLERANCE)
        is_right = partial(is_attention, q, k, v, self.causal, tolerance=TOLERANCE)
        return Problem([Contender(*x, is_right) for x in forwards.items()], self.flops())


CASES = {
    f"{name}-{'training' if trains else 'forward'}": case
    for trains in (False, True)
    for name, case in grid(partial(Floats, trains=trains), (64, 128), (4096,)).items()
}
SUITE = Suite(CASES, ("efficient",))
