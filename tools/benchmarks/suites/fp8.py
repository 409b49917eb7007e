"""The forward pass on FP8 codes and with INT8 products, with the pre-passes counted.

FlashAttention-3 gets the same codes as attnc. cuDNN stays in bf16.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnc.torch import flash_attn_func
from benchmarks.checks import FP8_PEER_TOLERANCE, PEER_TOLERANCE, is_attention
from benchmarks.clock import Call
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.peers import dense
from benchmarks.suites.grid import Dense, grid

FP8_TOLERANCE, INT8_TOLERANCE = 4e-2, 2e-2


def _quantized(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 codes of [batch, heads, seq, dim], and a descale for each batch and head."""
    descale = tensor.abs().amax((2, 3)).float() / torch.finfo(torch.float8_e4m3fn).max
    return (tensor / descale[..., None, None]).to(torch.float8_e4m3fn), descale.contiguous()


def _attnc(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Call:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return lambda: flash_attn_func(q, k, v, **options).transpose(1, 2)


@dataclass(frozen=True)
class EightBit(Dense):
    int8: bool = False

    def problem(self, device: str) -> Problem:
        q, k, v = self.tensors(device)
        is_right = partial(is_attention, q, k, v, self.causal)
        loosely = partial(is_right, tolerance=PEER_TOLERANCE)
        in_bf16 = dense.plain(["cudnn"], (q, k, v), self.causal, loosely)
        if self.int8:
            prepare = partial(_attnc, q, k, v, causal=self.causal, int8_qk=True)
            ours = Contender("int8_qk", prepare, partial(is_right, tolerance=INT8_TOLERANCE))
            return Problem([ours, *in_bf16], self.flops())

        codes, descales = zip(*map(_quantized, (q, k, v)), strict=True)
        options = {f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)}
        q, k, v = (x.float() * by[..., None, None] for x, by in zip(codes, descales, strict=True))
        in_fp8 = [
            Contender(
                name,
                partial(prepare_call, *codes, causal=self.causal, **options),
                partial(is_attention, q, k, v, self.causal, tolerance=tolerance),
            )
            for name, prepare_call, tolerance in (
                ("attnc", _attnc, FP8_TOLERANCE),
                ("fa3", dense.fa3, FP8_PEER_TOLERANCE),
            )
        ]
        return Problem(in_fp8 + in_bf16, self.flops())


CASES = grid(EightBit, (128, 256), (4096, 16384)) | {
    "int8-d128-full": EightBit(4, 16, 16, 4096, 128, 128, False, int8=True),
    "int8-d128-causal": EightBit(1, 16, 16, 16384, 128, 128, True, int8=True),
}
SUITE = Suite(CASES, ("cudnn", "fa3"), own=("attnc", "int8_qk"))
