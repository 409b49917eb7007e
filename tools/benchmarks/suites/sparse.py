"""DeepSeek's attention to chosen keys, written as plain math for `fuse`."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attnc.torch import fuse
from benchmarks.checks import PEER_TOLERANCE, TOLERANCE, is_near
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.peers import load

VALUES = 512
CHECKED_QUERIES = 16


def attend(q: Tensor, kv: Tensor, lists: Tensor) -> Tensor:
    rows = kv[lists.clamp(min=0)]
    scores = (q @ rows.mT / math.sqrt(q.shape[-1])).masked_fill(lists[:, None] < 0, -math.inf)
    return scores.softmax(-1) @ rows[..., :VALUES]


def _flashmla(q: Tensor, kv: Tensor, lists: Tensor) -> Call:
    """It takes heads in multiples of 64, so engines pad them."""
    given = F.pad(q, (0, 0, 0, -q.shape[1] % 64)), kv[:, None], lists[:, None], q.shape[2] ** -0.5
    function = load("flashmla").flash_mla_sparse_fwd
    return lambda: function(*given)[0][:, : q.shape[1]]


@dataclass(frozen=True)
class Sparse:
    heads: int
    size: int
    count: int
    queries: int = 2048
    keys: int = 32768

    def problem(self, device: str) -> Problem:
        q = torch.randn(self.queries, self.heads, self.size, device=device).bfloat16()
        kv = torch.randn(self.keys, self.size, device=device).bfloat16()
        lists = torch.rand(self.queries, self.keys, device=device).topk(self.count).indices.int()
        some = slice(None, None, max(self.queries // CHECKED_QUERIES, 1))

        def is_right(tolerance: float, out: Tensor) -> bool:
            wanted = attend(q[some].double(), kv.double(), lists[some])
            return bool(out.isfinite().all()) and is_near(out[some], wanted, tolerance)

        ours = partial(fuse(attend), q, kv, lists)
        contenders = [
            Contender("attnc", lambda: ours, partial(is_right, TOLERANCE)),
            Contender(
                "flashmla", partial(_flashmla, q, kv, lists), partial(is_right, PEER_TOLERANCE)
            ),
        ]
        return Problem(contenders, 2 * self.heads * lists.numel() * (self.size + VALUES))


CASES = {
    **{f"{heads}-heads": Sparse(heads, 576, 2048) for heads in (128, 64, 16)},
    "64-heads-of-512": Sparse(64, 512, 1024),
}
SUITE = Suite(CASES, ("flashmla",))
