"""Times vLLM on attnc and on its own attention, with a few layers of Llama 3 8B and random weights.

The engines start side by side, each in a process of its own, and then take turns. Each round has
new requests, which are the same for all engines. Tokens are the prompts' and the answers'.
"""

import argparse
import importlib.util
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.engine.worker import Choices, Run, work
from benchmarks.engine.workloads import LLAMA_3_8B, TINY, Setup, Workload

OURS = "attnc"
TOLERANCE = 0.15  # on a log-probability; a logit of bfloat16 moves in steps of 0.03


class Engines:
    """The workers, by name. One that fails or is late is ended, and the others go on."""

    def __init__(self, args: argparse.Namespace, setup: Setup, folder: Path) -> None:
        self._deadline = time.monotonic() + args.timeout
        self.failures: dict[str, str] = {}
        self.workers: dict[str, tuple[Any, Any]] = {}
        context = multiprocessing.get_context("spawn")
        for name, backend in ({OURS: "CUSTOM"} | {peer: peer for peer in args.peers}).items():
            ours, theirs = context.Pipe()
            own = Path(tempfile.mkdtemp(dir=folder))
            process = context.Process(target=work, args=(theirs, own, backend, setup, args.layers))
            process.start()
            theirs.close()
            self.workers[name] = process, ours

    def ask(self, name: str, job: tuple[Workload, int] | None = None) -> Any:
        """Its next message, or None."""
        pipe = self.workers[name][1]
        try:
            if job:
                pipe.send(job)
            if pipe.poll(max(self._deadline - time.monotonic(), 0)):
                return pipe.recv()
            self.failures[name] = "ran past --timeout"
        except (EOFError, OSError):
            self.failures[name] = "failed"
        print(name, self.failures[name], flush=True)
        self.end(name)
        return None

    def end(self, name: str) -> None:
        process, pipe = self.workers.pop(name)
        process.kill()
        process.join()
        pipe.close()


def gap(ours: list[Choices], theirs: list[Choices]) -> float:
    """Between the best log-probabilities, until a near tie sends two answers different ways."""
    gaps = []
    for answers in zip(ours, theirs, strict=True):
        for (token, ours_value), (other, value) in zip(*answers, strict=True):
            gaps.append(abs(ours_value - value))
            if token != other:
                break
    return max(gaps) if all(x >= 0 for x in gaps) else float("nan")


def figures_of(runs: list[Run]) -> dict[str, float]:
    steps = sorted(step for run in runs for step in run.steps)
    return {
        "tokens/s": sum(run.tokens for run in runs) / sum(run.time for run in runs),
        "first token, ms": 1e3 * statistics.median(x for run in runs for x in run.first_tokens),
        "P99 step, ms": 1e3 * steps[len(steps) * 99 // 100],
    }


def take_turns(engines: Engines, setup: Setup, rounds: int) -> dict[str, dict[str, list[Run]]]:
    """By workload and engine. Round 0 is shorter, and only warms up."""
    runs: dict[str, dict[str, list[Run]]] = {title: {} for title in setup.workloads}
    for seed in range(rounds + 1):
        for title, whole in setup.workloads.items():
            workload = whole if seed else whole._replace(requests=whole.requests // 3 + 1)
            order = list(engines.workers)[:: 1 if seed % 2 else -1]
            done = {name: run for name in order if (run := engines.ask(name, (workload, seed)))}
            if seed and done:
                rates = (f"{name} {x.tokens / x.time:.0f}" for name, x in sorted(done.items()))
                print(f"round {seed}, {title}, tokens/s:", *rates, flush=True)
                for name, run in done.items():
                    runs[title].setdefault(name, []).append(run)
    return runs


def tabulate(title: str, runs: dict[str, list[Run]]) -> dict[str, Any]:
    """Prints and returns the figures of the rounds that all these engines finished."""
    rounds = min(map(len, runs.values()))
    figures = {name: figures_of(its[:rounds]) for name, its in runs.items()}
    print(f"\n{title:16}", *(f"{column:>16}" for column in next(iter(figures.values()))))
    for name, row in figures.items():
        print(f"{name:16}", *(f"{x:16.2f}" for x in row.values()))
    ratios = {}
    for peer in runs.keys() - {OURS} if OURS in runs else ():
        each = [b.time / a.time for a, b in zip(runs[OURS], runs[peer], strict=False)]
        ratios[peer] = figures[OURS]["tokens/s"] / figures[peer]["tokens/s"]
        print(
            f"{OURS} / {peer}: {ratios[peer]:.3f}x; by round {min(each):.3f}x to {max(each):.3f}x"
        )
    return {"rounds": rounds, "figures": figures, "ratios": ratios}


def measure(engines: Engines, setup: Setup, rounds: int) -> dict[str, Any]:
    began = time.monotonic()
    print("starting", *engines.workers, flush=True)
    ready = {name: x for name in list(engines.workers) if (x := engines.ask(name))}
    if OURS not in ready:
        return {}
    print(f"{ready[OURS].versions}; started in {time.monotonic() - began:.0f} s", flush=True)
    gaps = {name: gap(ready[OURS].answers, x.answers) for name, x in ready.items() if name != OURS}
    for name, found in gaps.items():
        print(f"log-probabilities differ from {name}'s by {found:.3f}", flush=True)
        if not found <= TOLERANCE:
            engines.failures[name] = f"disagrees with {OURS}"
    runs = take_turns(engines, setup, rounds)
    workloads = {title: tabulate(title, found) for title, found in runs.items() if found}
    return {"versions": ready[OURS].versions, "gaps": gaps, "workloads": workloads}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "vLLM's names of back ends (FLASH_ATTN). CUSTOM is attnc again, which shows the noise"
    parser.add_argument("--peers", nargs="*", default=["FLASH_ATTN"], metavar="NAME", help=about)
    parser.add_argument("--layers", type=int, default=4, help="of the model (4)")
    parser.add_argument("--rounds", type=int, default=4, help="of each workload (4)")
    parser.add_argument("--timeout", type=float, default=600, help="in seconds, for all (600)")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and load, as a test")
    parser.add_argument("--json", type=Path, help="write every figure here")


def run(args: argparse.Namespace) -> int:
    if min(args.layers, args.rounds) < 1:
        args.error("--layers and --rounds must be at least 1")
    if importlib.util.find_spec("vllm") is None:
        args.error("this needs vLLM; run it with a Python that has that installed")
    if not args.tiny and not torch.cuda.is_available():
        args.error("this needs a GPU")
    setup = TINY if args.tiny else LLAMA_3_8B
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        engines = Engines(args, setup, Path(folder))
        try:
            report = measure(engines, setup, args.rounds)
        finally:
            for name in list(engines.workers):
                engines.end(name)
    if args.json:
        args.json.write_text(json.dumps(report | {"failures": engines.failures}, indent=1))
    for name, failure in engines.failures.items():
        print(f"vllm: {name} {failure}", file=sys.stderr)
    return bool(engines.failures)
