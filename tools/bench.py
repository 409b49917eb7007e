#!/usr/bin/env python3
"""Times attnc against PyTorch's cuDNN, flash and FlexAttention, on the GPU in this machine."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import narrow
import serving
import torch
import training
from measuring import (
    BUILD_DIR,
    PEERS,
    ROW_TOLERANCE,
    TOLERANCE,
    Call,
    errors,
    host_seconds,
    is_right,
    peer,
    race,
    random_heads,
)
from suites import BATCH, HEADS, SUITES, Problem
from tables import Figures, summarize, tabulate
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(BUILD_DIR / "python"))

TOKENS, HIDDEN = 16384, 2048  # the grid of the FlashAttention papers


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    seq: int
    head_dim: int
    v_dim: int
    causal: bool
    gain: int = 1  # on Q, which sharpens the softmax

    def flops(self) -> float:
        scores = self.batch * self.heads * self.seq**2 / (2 if self.causal else 1)
        return 2 * scores * (self.head_dim + self.v_dim)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        q = random_heads(self.batch, self.heads, self.seq, self.head_dim) * self.gain
        k, v = (
            random_heads(self.batch, self.kv_heads, self.seq, dim)
            for dim in (self.head_dim, self.v_dim)
        )
        return q, k, v


CASES = {
    f"d{dim}-s{seq}-{'causal' if causal else 'full'}": Case(
        TOKENS // seq, HIDDEN // dim, HIDDEN // dim, seq, dim, dim, causal
    )
    for dim in (64, 128, 256)
    for seq in (1024, 4096, 16384)
    for causal in (False, True)
} | {
    "llama3-8b-512": Case(1, 32, 8, 512, 128, 128, True),
    "llama3-8b-8k": Case(1, 32, 8, 8192, 128, 128, True),
    "peaked-scores": Case(1, 16, 16, 16384, 128, 128, True, gain=8),
    "deepseek-192-128": Case(1, 128, 128, 4096, 192, 128, True),
    "vit-577": Case(64, 16, 16, 577, 64, 64, False),
    "dit-d72": Case(4, 16, 16, 4096, 72, 72, False),
}


def contender(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    """`name` is a peer, `attnc`, or a schedule for attnc."""
    if name in PEERS:
        return partial(peer, name, q, k, v, causal)
    from attnc.torch import scaled_dot_product_attention

    call = partial(scaled_dot_product_attention, q, k, v, is_causal=causal, enable_gqa=True)
    return call if name == "attnc" else partial(call, schedule=name)


def measure(case: Case, names: list[str]) -> dict[str, float]:
    """TFLOP/s of each contender that takes the case, or NaN if its result is wrong."""
    tensors = case.tensors()
    calls, right = {}, {}
    for name in names:
        call = contender(name, *tensors, case.causal)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch explains each back end that it rules out
                out = call()
        except (RuntimeError, ValueError) as error:
            if name == "attnc":
                raise
            if name not in PEERS:
                print(f"  {name}: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        calls[name], right[name] = call, is_right(out, *tensors, case.causal)
    return {
        name: case.flops() / seconds / 1e12
        if right[name] and is_right(calls[name](), *tensors, case.causal)
        else math.nan
        for name, seconds in race(calls).items()
    }


def measure_problem(problem: Problem) -> dict[str, float]:
    """TFLOP/s of visible scores. attnc's is NaN if its first or last head is wrong."""
    rates = {name: problem.flops / seconds / 1e12 for name, seconds in race(problem.calls).items()}
    out = problem.calls["attnc"]()
    for b, h in (0, 0), (BATCH - 1, HEADS - 1):
        whole, worst_row = errors(out[b, h], problem.wanted(b, h))
        if whole > 2 * TOLERANCE or worst_row > 2 * ROW_TOLERANCE:  # some round Q and K once more
            rates["attnc"] = math.nan
    return rates


def forward(patterns: list[str], peers: list[str], schedules: list[str]) -> Figures:
    names = ["attnc", *schedules, *peers]
    cases = {label: partial(measure, case, names) for label, case in CASES.items()}
    figures = tabulate(cases, patterns, names)
    for name in peers:
        summarize(figures, "attnc", name)
    for schedule in schedules:
        summarize(figures, schedule, "attnc")
    return figures


def suite(name: str, patterns: list[str], peers: list[str]) -> Figures:
    def run(label: str) -> dict[str, float]:
        return measure_problem(SUITES[name][label](peers))

    cases = {label: partial(run, label) for label in SUITES[name]}
    figures = tabulate(cases, patterns, ["attnc", *peers, "plain"])
    for rival in *peers, "plain":
        summarize(figures, "attnc", rival)
    return figures


def probe(name: str) -> dict[str, float]:
    """What a caller waits for in a new process, the import included."""
    lengths = (2048, 2049, 3000, 4097, 6000, 8191)
    first, *others = (Case(1, 16, 16, seq, 128, 128, True).tensors() for seq in lengths)
    torch.cuda.synchronize()
    began = time.perf_counter()
    attend: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
    if name == "attnc":
        from attnc.torch import scaled_dot_product_attention

        attend = scaled_dot_product_attention
    with sdpa_kernel(PEERS.get(name, SDPBackend.MATH)):  # entered once, so that no call pays for it
        attend(*first, is_causal=True)
        torch.cuda.synchronize()
        ready = time.perf_counter()
        for tensors in others:
            attend(*tensors, is_causal=True)
        torch.cuda.synchronize()
        new_length = (time.perf_counter() - ready) / len(others)
        host = min(host_seconds(partial(attend, *first, is_causal=True), 100) for _ in range(5))
    return {
        "first result, ms": (ready - began) * 1e3,
        "new length, ms": new_length * 1e3,
        "host time, us": host * 1e6,
    }


def probe_variant() -> dict[str, float]:
    """A new mask's first result, and a window's time and memory as the length grows."""
    q = random_heads(1, 8, 1 << 20, 128)
    torch.cuda.synchronize()
    began = time.perf_counter()
    from attnc.torch import flex_attention

    def attend(length: int) -> Tensor:
        x = q[:, :, :length]
        out: Tensor = flex_attention(x, x, x, mask_mod=lambda b, h, i, j: (j <= i) & (i - j < 1024))
        return out

    attend(4096)
    torch.cuda.synchronize()
    figures = {"first result, ms": (time.perf_counter() - began) * 1e3}
    for length in 1 << 16, 1 << 18, 1 << 20:
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        size = attend(length).nbytes
        figures[f"{length} tokens, extra bytes"] = torch.cuda.max_memory_allocated() - held - size
        figures[f"{length} tokens, ms"] = race({"": partial(attend, length)})[""] * 1e3
    return figures


def startup(peers: list[str]) -> Figures:
    figures = {}
    for name in ["attnc", *peers, "window"]:
        with tempfile.TemporaryDirectory() as empty:
            caches = {cache: f"{empty}/{cache}" for cache in ("ATTNC_CACHE_DIR", "CUDA_CACHE_PATH")}
            for state in ("cold", "warm"):
                command = [sys.executable, __file__, "startup", "--probe", name]
                output = subprocess.check_output(command, env=os.environ | caches, text=True)
                row = figures[f"{name} {state}"] = json.loads(output.splitlines()[-1])
                print(f"{name:7}{state}", *(f"{k} {v:8.2f}" for k, v in row.items()), sep="   ")
    return figures


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    common.add_argument("--json", type=Path, help="write every figure here")
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    mode = modes.add_parser("forward", parents=[common], help="speed of the forward pass")
    mode.add_argument("cases", nargs="*", default=["*"], help="names or patterns, such as 'd128-*'")
    mode.add_argument(
        "--schedule",
        action="append",
        default=[],
        help="also time attnc with this, as in blockN=64,stages=4",
    )
    mode = modes.add_parser("startup", parents=[common], help="first result, new length, host time")
    mode.add_argument("--probe", help=argparse.SUPPRESS)
    for name, rival, about in (
        ("fp8", "cudnn", "e4m3 Q, K and V, and INT8 products, against cuDNN in bf16"),
        ("variants", "flex", "masks and score functions, against compiled FlexAttention"),
        ("graphs", "cudnn", "fused layers, against cuDNN's plain attention of the same size"),
        ("decode", "cudnn", "decoding from pages, against cuDNN on an unpaged cache, and a copy"),
        ("prefill", None, "paged and packed prefill, against the dense kernel"),
        ("formats", None, "one decoding step from each format of the cache"),
        ("training", "cudnn", "forward and backward, against cuDNN"),
        ("variants-training", "flex", "the same for variants, against compiled FlexAttention"),
        ("training-memory", "cudnn", "the memory of a step at 128k tokens"),
    ):
        mode = modes.add_parser(name, help=about)
        mode.add_argument("cases", nargs="*", default=["*"], help="names or patterns")
        if rival:
            mode.add_argument("--peers", nargs="*", choices=[rival], default=[rival])
        mode.add_argument("--json", type=Path, help="write every figure here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs an NVIDIA GPU; `attnc doctor` says what is missing")
    if args.mode == "startup" and args.probe:
        print(json.dumps(probe_variant() if args.probe == "window" else probe(args.probe)))
        return

    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}")
    if args.mode == "startup":
        figures = startup(args.peers)
    elif args.mode == "fp8":
        figures = narrow.forward(args.cases, args.peers)
    elif args.mode == "decode":
        figures = serving.decode(args.cases, args.peers)
    elif args.mode == "prefill":
        figures = serving.prefill(args.cases)
    elif args.mode == "formats":
        figures = serving.formats(args.cases)
    elif args.mode in training.MODES:
        figures = training.MODES[args.mode](args.cases, args.peers)
    elif args.mode in SUITES:
        figures = suite(args.mode, args.cases, args.peers)
    else:
        figures = forward(args.cases, args.peers, args.schedule)
    if args.json:
        args.json.write_text(json.dumps({"card": card, "figures": figures}, indent=1))
    if any(math.isnan(x) for row in figures.values() for n, x in row.items() if n not in PEERS):
        sys.exit("attnc gave a wrong result")


if __name__ == "__main__":
    main()
