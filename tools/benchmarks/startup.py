"""What a caller waits for in a new process: the first result, a new length, and a call."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import ROOT
from benchmarks.clock import host_seconds, race
from benchmarks.inputs import random_heads
from benchmarks.peers.dense import BACKENDS
from benchmarks.reports import add_report_arguments, begin_report, save
from benchmarks.tables import Figures


def probe(name: str) -> dict[str, float]:
    """What a caller waits for in a new process, the import included."""
    lengths = (2048, 2049, 3000, 4097, 6000, 8191)
    first, *others = ([random_heads(1, 16, seq, 128, "cuda") for _ in "qkv"] for seq in lengths)
    torch.cuda.synchronize()
    began = time.perf_counter()
    attend: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
    if name == "attnc":
        from attnc.torch import scaled_dot_product_attention

        attend = scaled_dot_product_attention
    with sdpa_kernel(
        BACKENDS.get(name, SDPBackend.MATH)
    ):  # entered once, so that no call pays for it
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
    q = random_heads(1, 8, 1 << 20, 128, "cuda")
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
                command = [sys.executable, str(ROOT / "tools/bench.py"), "startup", "--probe", name]
                output = subprocess.check_output(command, env=os.environ | caches, text=True)
                row = figures[f"{name} {state}"] = json.loads(output.splitlines()[-1])
                print(f"{name:7}{state}", *(f"{k} {v:8.2f}" for k, v in row.items()), sep="   ")
    return figures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_report_arguments(parser, list(BACKENDS))
    parser.add_argument("--probe", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    if args.probe:
        print(json.dumps(probe_variant() if args.probe == "window" else probe(args.probe)))
    else:
        save(begin_report() | {"figures": startup(args.peers)}, args.json)
