"""A causal mask, in the ways that models write one. `plain` is attnc with `is_causal=True`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attnc.torch import fuse, scaled_dot_product_attention
from benchmarks.checks import PEER_TOLERANCE, TOLERANCE, is_attention
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.peers import dense
from benchmarks.suites.grid import Dense
from benchmarks.suites.variants import plain_attnc

PEERS = "cudnn", "fa3", "fa4"
LEAST = torch.finfo(torch.bfloat16).min


def _attend(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, fill: float) -> Tensor:
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, fill).softmax(-1) @ v


def _triangle(q: Tensor) -> Tensor:
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).tril()


def _least(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attend(q, k, v, ~_triangle(q), torch.finfo(q.dtype).min)


def _billion(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attend(q, k, v, ~_triangle(q), -1e9)


def _formula(function: Callable[..., Tensor], *qkv: Tensor) -> Call:
    return partial(fuse(function), *qkv)


def _buffer(*qkv: Tensor) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor, buffer: Tensor) -> Tensor:
        return _attend(q, k, v, buffer == 0, -math.inf)

    return _formula(attend, *qkv, _triangle(qkv[0]).float())


def _tensor(fill: float | None, q: Tensor, k: Tensor, v: Tensor) -> Call:
    mask = _triangle(q)
    if fill is not None:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, fill)
    return partial(scaled_dot_product_attention, q, k, v, mask)


@dataclass(frozen=True)
class Written:
    prepare: Callable[..., Call]
    batch: int = 1
    seq: int = 4096

    def problem(self, device: str) -> Problem:
        shape = Dense(self.batch, 16, 16, self.seq, 128, 128, causal=True)
        qkv = shape.tensors(device)
        is_right = partial(is_attention, *qkv, True)
        ours = Contender(
            "attnc", partial(self.prepare, *qkv), partial(is_right, tolerance=TOLERANCE)
        )
        theirs = dense.plain(PEERS, qkv, True, partial(is_right, tolerance=PEER_TOLERANCE))
        return Problem([ours, plain_attnc(*qkv), *theirs], shape.flops())


CASES = {
    "finfo-min": Written(partial(_formula, _least)),
    "minus-1e9": Written(partial(_formula, _billion)),
    "tril-buffer": Written(_buffer),
    "boolean-tensor": Written(partial(_tensor, None)),
    "finfo-min-tensor": Written(partial(_tensor, LEAST)),
    "minus-inf-tensor": Written(partial(_tensor, -math.inf)),
}
SUITE = Suite(CASES, PEERS, own=("attnc", "plain"))
