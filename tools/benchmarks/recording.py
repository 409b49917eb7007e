"""Times shapes drawn from a seed on the GPU in this machine, and writes the file that `fit` reads.

Each shape is timed with its default schedule and with others. Shapes from a second seed are timed
in between, with the default alone, and are held out of the fit.
"""

import argparse
import contextlib
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TextIO

import attnc
from benchmarks import recorded
from benchmarks.clock import require_gpu
from benchmarks.explained import Explained, explain
from benchmarks.program import RefusedError, report_of
from benchmarks.shapes import KINDS, Shape, draw

FITTED_FOR_EACH_HELD_OUT = 3
NEAREST_RIVALS = 3
# What the model weighs beside the size of a block. Few of these fit any one problem.
CHANGES = (
    *("stages=1", "stages=2", "stages=3", "stages=4", "spareSlot=0", "spareSlot=1"),
    *("parts=1", "parts=2", "queryInRegisters=0", "queryInRegisters=1"),
    *("queryBuffers=1", "queryBuffers=2", "storeColumns=0", "storeColumns=64"),
    *("resident=1", "resident=2", "resident=4", "resident=8"),
    *("loop=gradient", "loop=dkdv", "loop=dkdvdq", "loop=dkdv-split", "family=ampere"),
)


class Job(NamedTuple):
    shape: Shape
    is_held_out: bool


def jobs(kinds: list[str], count: int) -> Iterator[Job]:
    """In an order that leaves a fair sample wherever it stops."""
    held_out = iter(draw(recorded.HELD_OUT_SEED, kinds, count))
    for index, shape in enumerate(draw(recorded.FITTED_SEED, kinds, count)):
        yield Job(shape, is_held_out=False)
        if index % FITTED_FOR_EACH_HELD_OUT == 0:
            yield Job(next(held_out), is_held_out=True)


def compiled_schedules(job: Job, gpu: str, others: int) -> list[Explained]:
    """The default, then one with another size of block, then some with another field changed."""
    default, chance = explain(f"{job.shape.flags} --gpu {gpu}"), random.Random(job.shape.flags)
    nearest, own = default.rivals[:NEAREST_RIVALS], default.schedule.split(";")[0].split(",")
    changes = chance.sample(nearest, min(1, len(nearest))) + chance.sample(CHANGES, len(CHANGES))
    found = {default.schedule: default}
    for change in (x for x in changes if x not in own):
        if job.is_held_out or len(found) > others:
            break
        with contextlib.suppress(RefusedError):
            other = default.with_fields(change, gpu)
            found.setdefault(other.schedule, other)
    for explained in found.values():
        explained.precompile(gpu)
    return list(found.values())


def record(
    args: argparse.Namespace, card: str, gpu: str, measure: Callable[[Explained], float], to: TextIO
) -> None:
    """Later shapes compile while earlier ones are timed."""
    end, work = time.monotonic() + args.seconds, list(jobs(args.kinds, args.count))
    pool = ThreadPoolExecutor(args.jobs)
    futures = [pool.submit(compiled_schedules, job, gpu, args.others) for job in work]
    try:
        for index, (job, future) in enumerate(zip(work, futures, strict=True)):
            try:
                seconds = {x.schedule: measure(x) for x in future.result()}
            except (RefusedError, attnc.InvalidArgumentError) as error:
                print(f"left out {job.shape.flags}: {error}", flush=True)
                continue
            if to.tell() == 0:
                to.write(recorded.first_line(card, gpu, next(iter(seconds))))
            to.write(recorded.shape_line(job.shape, job.is_held_out, seconds))
            to.flush()
            print(f"{index + 1} of {len(work)}:", job.shape.flags, flush=True)
            if time.monotonic() > end:
                break
    finally:
        pool.shutdown(cancel_futures=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cores = max(1, (os.cpu_count() or 1) - 2)
    parser.add_argument("-o", "--output", type=Path, default=recorded.TIMINGS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--count", type=int, default=60, help="shapes of each kind to fit (60)")
    parser.add_argument("--others", type=int, default=2, help="schedules beside the default (2)")
    parser.add_argument(
        "--jobs", type=int, default=cores, help="compilations at once (%(default)s)"
    )
    parser.add_argument("--seconds", type=float, default=600, help="stop after so long (600)")


def run(args: argparse.Namespace) -> None:
    for name in ("count", "jobs"):
        if getattr(args, name) < 1:
            args.error(f"--{name} is {getattr(args, name)}; give a number from 1 up")
    card, gpu = require_gpu(), report_of("explain", "")["gpu"]["name"]
    with args.output.open("w") as output:
        record(args, card, gpu, Explained.measure, output)
