"""What the measuring tools share: contenders, cache formats, reference and clock."""

import math
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], Tensor]

ROOT = Path(__file__).resolve().parent.parent
BUILD_DIR = Path(os.environ.get("ATTNC_BUILD_DIR") or ROOT / "build")
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
TOLERANCE, ROW_TOLERANCE = 4e-3, 1.6e-2
ROUNDS = 7
BURST_SECONDS = 0.01
CYCLES_PER_SECOND = 2e9


class Format(NamedTuple):
    """Of a cache: the arguments of `quantize_cache` that follow it."""

    codes: Literal["e4m3", "e5m2", "int8", "int6", "int4"]
    by: Literal["tensor", "token"] | int
    scale_dtype: torch.dtype = torch.float32


FORMATS = {
    "bf16": None,
    "e4m3": Format("e4m3", "tensor"),
    "e5m2": Format("e5m2", "tensor"),
    "int8": Format("int8", "token"),
    "int6": Format("int6", 32, torch.float16),
    "int4": Format("int4", 32, torch.float16),
}
PAGE_SIZE = 16
PRUNED_SHARE = 0.25


def random_heads(batch: int, heads: int, seq: int, dim: int, device: str = "cuda") -> Tensor:
    """Random bf16 [batch, heads, seq, dim], laid out as a model's projection leaves it."""
    return torch.randn(batch, seq, heads, dim, dtype=torch.bfloat16, device=device).transpose(1, 2)


def peer(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """One of PyTorch's fused back ends. Raises RuntimeError for a shape that it doesn't take."""
    with sdpa_kernel(PEERS[name]):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool, first_row: int = 0) -> Tensor:
    """One head's attention in float64. `q` holds the queries from `first_row` on."""
    scores = q.double() @ k.double().T / math.sqrt(q.shape[-1])
    if causal:
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(first_row + 1)
        scores.masked_fill_(hidden, -math.inf)
    return scores.softmax(-1) @ v.double()


def errors(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The relative error of the whole and of the worst row, as `attnc run --check` defines them."""
    if not got.isfinite().all():
        return math.inf, math.inf
    gaps, norms = (got.double() - wanted).norm(dim=-1), wanted.norm(dim=-1)
    floor = (norms.square().mean() / min(wanted.shape[-1], 16)).sqrt()
    return float(gaps.norm() / norms.norm()), float((gaps / norms.maximum(floor)).max())


def is_right(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, tolerance: float = TOLERANCE
) -> bool:
    """Checks the first and last heads in full, and the last rows of 30 others."""
    if not out.isfinite().all():
        return False
    count, group = q.shape[0] * q.shape[1], q.shape[1] // k.shape[1]
    for turn, index in enumerate([0, count - 1, *random.choices(range(count), k=30)]):
        b, h = divmod(index, q.shape[1])
        row = 0 if turn < 2 else max(0, q.shape[2] - 128)
        wanted = reference(q[b, h, row:], k[b, h // group], v[b, h // group], causal, row)
        whole, worst_row = errors(out[b, h, row:], wanted)
        if whole > tolerance or worst_row > tolerance * ROW_TOLERANCE / TOLERANCE:
            return False
    return True


def host_seconds(call: Callable[[], object], count: int = 5) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def _burst(call: Callable[[], object], host: float, count: int) -> float:
    """Seconds a call, with the launches queued behind a delay so that host time stays out."""
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    torch._C._cuda_sleep(int((1.5 * count * host + 1e-3) * CYCLES_PER_SECOND))
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / count


def race(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median seconds a call. The order rotates, since a card slows as it draws power."""
    bursts = {}
    for name, call in calls.items():
        call()  # which may compile
        burst = partial(_burst, call, host_seconds(call))
        bursts[name] = partial(burst, max(3, min(64, int(BURST_SECONDS / burst(2)))))
    names = list(calls)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(ROUNDS):
        for index in range(len(names)):
            name = names[(index + turn) % len(names)]
            times[name].append(bursts[name]())
    return {name: statistics.median(samples) for name, samples in times.items()}
