"""Fills the disk caches of attnc and of the peers that compile, in parallel processes.

The suites then spend their time on timing. They compile whatever is still missing themselves.
"""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import torch

from benchmarks import peers
from benchmarks.clock import require_gpu
from benchmarks.contest import cause, first_call
from benchmarks.suites import SUITES

_COMPILING = [name for name, peer in peers.PEERS.items() if peer.compiles]


class Job(NamedTuple):
    suite: str
    case: str
    contenders: tuple[str, ...]


def jobs(suites: list[str], rivals: list[str]) -> list[Job]:
    """The peers' come first, since they take longest."""
    theirs = [
        Job(suite, case, (peer,))
        for peer in rivals
        for suite in suites
        for case in SUITES[suite].cases
        if peer in SUITES[suite].peers
    ]
    ours = [Job(x, case, tuple(SUITES[x].own)) for x in suites for case in SUITES[x].cases]
    return theirs + ours


def call_once(job: Job, device: str = "cuda") -> str | None:
    """Gives the cause of a failure."""
    try:
        for contender in SUITES[job.suite].cases[job.case].problem(device).contenders:
            if contender.name in job.contenders:
                first_call(contender)
    except Exception as error:
        return cause(error)
    return None


def _work(job: Job) -> str | None:
    failure = call_once(job)
    torch.cuda.empty_cache()  # the processes share one GPU
    return failure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--peers", nargs="*", choices=_COMPILING, default=_COMPILING)
    parser.add_argument(
        "--jobs", type=int, default=8, help="processes, each with up to 5 GB of the GPU (8)"
    )


def run(args: argparse.Namespace) -> None:
    if args.jobs < 1:
        args.error(f"--jobs is {args.jobs}; give a number from 1 up")
    require_gpu()
    began, work = time.perf_counter(), jobs(args.suites, peers.installed(args.peers, print))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        try:
            for job, failure in zip(work, pool.map(_work, work), strict=True):
                if failure:
                    print(f"{job.suite} {job.case}: {job.contenders[0]}: {failure}", flush=True)
        except BrokenProcessPool:
            sys.exit("a process died; try fewer --jobs, or leave a peer out with --peers")
    print(f"{len(work)} jobs in {time.perf_counter() - began:.0f} s")
