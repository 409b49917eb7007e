"""Whole layers in plain PyTorch, through `fuse`. A peer runs only their causal attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attnc.torch import fuse
from benchmarks.checks import PEER_TOLERANCE, is_attention
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.inputs import random_heads
from benchmarks.peers import dense
from benchmarks.suites.mods import BATCH, DIM, HEADS
from benchmarks.suites.variants import heads_check, plain_attnc

PEERS = "cudnn", "fa3", "fa4"


def _scores(q: Tensor, k: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(i > i[:, None], -math.inf)


def textbook(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, k).softmax(-1) @ v


def spelled_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    s = _scores(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)) @ v


def rotary(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q, k = (
        x * cos + torch.cat((-x[..., DIM // 2 :], x[..., : DIM // 2]), -1) * sin for x in (q, k)
    )
    return textbook(q, k, v)


def normed_and_gated(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    q, k = (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) for x in (q, k))
    return textbook(q, k, v) * gate.sigmoid()


def sinks(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
    s = _scores(q, k)
    return torch.cat((s, sink.expand(*s.shape[:-1], 1)), -1).softmax(-1)[..., :-1] @ v


def sigmoid(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (_scores(q, k) - 8).sigmoid() @ v


def differential(q: Tensor, k: Tensor, v: Tensor, q2: Tensor, k2: Tensor) -> Tensor:
    return (_scores(q, k).softmax(-1) - 0.3 * _scores(q2, k2).softmax(-1)) @ v


def _repeated(prepare: Callable[[], Call], count: int) -> Call:
    call = prepare()
    return lambda: [call() for _ in range(count)][-1]


@dataclass(frozen=True)
class Layer:
    function: Callable[..., Tensor]
    seq: int = 4096

    def _inputs(self, device: str) -> list[Tensor]:
        count = {"normed_and_gated": 4, "differential": 5}.get(self.function.__name__, 3)
        inputs = [random_heads(BATCH, HEADS, self.seq, DIM, device) for _ in range(count)]
        if self.function is rotary:
            rates = 1e4 ** -torch.linspace(0, 1, DIM // 2)
            angles = (torch.arange(self.seq)[:, None] * rates).repeat(1, 1, 1, 2)
            inputs += [angles.cos().to(inputs[0]), angles.sin().to(inputs[0])]
        if self.function is sinks:
            inputs.append((torch.randn(1, HEADS, 1, 1) + 5).to(inputs[0]))
        return inputs

    def problem(self, device: str) -> Problem:
        inputs, passes = self._inputs(device), 2 if self.function is differential else 1
        q, k, v = inputs[:3]

        def wanted(b: int, h: int) -> Tensor:
            return self.function(*(x.expand(BATCH, HEADS, -1, -1)[b, h].double() for x in inputs))

        is_right = heads_check(wanted)
        contenders = [Contender("attnc", lambda: partial(fuse(self.function), *inputs), is_right)]
        if self.function in (textbook, spelled_out):
            contenders.append(plain_attnc(q, k, v))
        is_causal = partial(is_attention, q, k, v, True, tolerance=PEER_TOLERANCE)
        for peer in dense.plain(PEERS, (q, k, v), True, is_causal):
            contenders.append(peer._replace(prepare=partial(_repeated, peer.prepare, passes)))
        return Problem(contenders, 2 * BATCH * HEADS * self.seq**2 * DIM * passes)


_LAYERS: tuple[Callable[..., Tensor], ...] = (
    *(textbook, spelled_out, rotary, normed_and_gated),
    *(sinks, sigmoid, differential),
)
CASES = {x.__name__.replace("_", "-"): Layer(x) for x in _LAYERS}
SUITE = Suite(CASES, PEERS, own=("attnc", "plain"))
