"""Times calls on the GPU's own clock."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

Call = Callable[[], Any]
Key = TypeVar("Key")

ROUNDS = 7
BURST_SECONDS = 0.01
CYCLES_PER_SECOND = 2e9
COLD_BYTES = 200e6  # several times an L2 cache


def require_gpu() -> str:
    """Its name."""
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs an NVIDIA GPU; `attnc doctor` says what is missing")
    return torch.cuda.get_device_name()


def round_robin(calls: Iterable[Call]) -> Call:
    """Over copies of the inputs that fill COLD_BYTES, each call misses the L2."""
    cycle = itertools.cycle(list(calls))
    return lambda: next(cycle)()


def host_seconds(call: Call, count: int = 5) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def _burst(call: Call, host: float, count: int) -> float:
    """Seconds a call, with the launches queued behind a delay so that host time stays out."""
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    torch._C._cuda_sleep(int((1.5 * count * host + 1e-3) * CYCLES_PER_SECOND))
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / count


def race(calls: Mapping[Key, Call], burst_seconds: float = BURST_SECONDS) -> dict[Key, float]:
    """Median seconds a call. The order rotates, since a card slows as it draws power."""
    bursts = {}
    for name, call in calls.items():
        call()  # which may compile
        burst = partial(_burst, call, host_seconds(call))
        bursts[name] = partial(burst, max(3, min(64, int(burst_seconds / burst(2)))))
    names = list(calls)
    times: dict[Key, list[float]] = {name: [] for name in names}
    for first in range(ROUNDS):
        for index in range(len(names)):
            name = names[(first + index) % len(names)]
            times[name].append(bursts[name]())
    return {name: statistics.median(samples) for name, samples in times.items()}
