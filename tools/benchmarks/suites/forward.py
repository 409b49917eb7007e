"""The forward pass of plain attention."""

from dataclasses import dataclass, replace
from functools import partial

from attnc.torch import scaled_dot_product_attention
from benchmarks.checks import PEER_TOLERANCE, TOLERANCE, is_attention
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.peers import dense
from benchmarks.suites.grid import Dense, grid

PEERS = "cudnn", "flash", "fa3", "fa4"


@dataclass(frozen=True)
class Forward(Dense):
    gain: int = 1  # on Q, which sharpens the softmax
    schedules: tuple[str, ...] = ()  # that compete with attnc's default

    def problem(self, device: str) -> Problem:
        q, k, v = self.tensors(device)
        q *= self.gain
        is_right = partial(is_attention, q, k, v, self.causal)

        def prepare(schedule: str | None) -> Call:
            attend = partial(scaled_dot_product_attention, q, k, v, enable_gqa=True)
            return partial(attend, is_causal=self.causal, schedule=schedule)

        ours = [
            Contender(x or "attnc", partial(prepare, x), partial(is_right, tolerance=TOLERANCE))
            for x in (None, *self.schedules)
        ]
        loosely = partial(is_right, tolerance=PEER_TOLERANCE)
        return Problem(ours + dense.plain(PEERS, (q, k, v), self.causal, loosely), self.flops())


CASES = grid(Forward, (64, 128, 256), (1024, 4096, 16384)) | {
    "llama3-8b-512": Forward(1, 32, 8, 512, 128, 128, True),
    "llama3-8b-8k": Forward(1, 32, 8, 8192, 128, 128, True),
    "peaked-scores": Forward(1, 16, 16, 16384, 128, 128, True, gain=8),
    "deepseek-192-128": Forward(1, 128, 128, 4096, 192, 128, True),
    "vit-577": Forward(64, 16, 16, 577, 64, 64, False),
    "dit-d72": Forward(4, 16, 16, 4096, 72, 72, False),
}


def suite(schedules: list[str]) -> Suite:
    return Suite({name: replace(x, schedules=(*schedules,)) for name, x in CASES.items()}, PEERS)
