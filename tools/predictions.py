#!/usr/bin/env python3
"""Checks the cost model on shapes drawn from a seed, on the GPU in this machine."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from benchmarks.clock import race
from benchmarks.explained import command, explain
from benchmarks.shapes import KINDS, Shape, draw

# isort: split
import attnc  # from the build folder, which `benchmarks` puts on the path

T = TypeVar("T")

SECONDS_PER_CANDIDATE = 0.035


class Row(NamedTuple):
    shape: Shape
    seconds: float
    reference: float  # what `seconds` should be

    @property
    def error(self) -> float:
        return self.seconds / self.reference - 1


def on_all_cores(work: Callable[[str], T], shapes: list[Shape]) -> list[T]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(work, (shape.flags for shape in shapes)))


def predicted_and_measured(shapes: list[Shape]) -> Iterator[Row]:
    for shape, explained in zip(shapes, on_all_cores(explain, shapes), strict=True):
        yield Row(shape, explained.seconds, race({"": explained.call("cuda")})[""])


def default_and_tuned(shapes: list[Shape]) -> Iterator[Row]:
    """A first tuning of all at once only fills the cache, since they disturb each other."""
    on_all_cores(lambda flags: command("tune", f"{flags} --dry-run --seconds 0.001"), shapes)
    for shape, explained in zip(shapes, on_all_cores(explain, shapes), strict=True):
        call = explained.call("cuda", cold_bytes=1)  # the tuner makes its own copies
        with attnc.tuning(seconds_per_candidate=SECONDS_PER_CANDIDATE, dry_run=True) as results:
            call()
        (result,) = results
        seconds = result.winner.seconds or 0
        yield Row(shape, seconds * result.speedup, seconds)


class Mode(NamedTuple):
    about: str
    columns: tuple[str, str]
    rows: Callable[[list[Shape]], Iterator[Row]]
    each: int  # shapes of a kind
    most_elements: float


MODES = {
    "times": Mode(
        "the time that `attnc explain` predicts, against the measured one",
        ("predicted", "measured"),
        predicted_and_measured,
        each=12,
        most_elements=2**26,
    ),
    "tuned": Mode(
        "the default schedule's time, against that of the tuner's winner",
        ("default", "tuned"),
        default_and_tuned,
        each=2,
        most_elements=2**23,  # the tuner compares each candidate's results on the CPU
    ),
}


def summarize(rows: list[Row]) -> dict[str, dict[str, float]]:
    """For each kind and for all: the mean of the errors' sizes, and the largest with its sign."""
    errors: dict[str, list[float]] = {}
    for row in rows:
        errors.setdefault(row.shape.kind, []).append(row.error)
    errors["all"] = [row.error for row in rows]
    return {
        kind: {"mean": statistics.fmean(map(abs, own)), "worst": max(own, key=abs)}
        for kind, own in errors.items()
    }


def report(mode: Mode, measured: Iterator[Row]) -> dict[str, object]:
    """Prints each row as it comes, and then the summary."""
    print(f"{'us':9}", *(f"{name:>9}" for name in mode.columns))
    rows, cases = [], []
    for row in measured:
        (kind, flags), *times = row
        print(f"{kind:9}", *(f"{t * 1e6:9.1f}" for t in times), f"{row.error:+7.1%} ", flags)
        rows.append(row)
        cases.append({"kind": kind, "flags": flags, **dict(zip(mode.columns, times, strict=True))})
    summary = summarize(rows)
    for kind, errors in summary.items():
        print(f"{kind:9} mean {errors['mean']:5.1%}, worst {errors['worst']:+6.1%}")
    return {"cases": cases, "errors": summary}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    for name, mode in MODES.items():
        options = modes.add_parser(name, help=mode.about)
        options.add_argument("--seed", type=int, default=1, help="of the shapes (1)")
        options.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
        options.add_argument(
            "--count", type=int, default=mode.each, help=f"shapes of each kind ({mode.each})"
        )
        options.add_argument("--json", type=Path, help="write every figure here")
    args = parser.parse_args()
    if args.count < 1:
        parser.error(f"--count is {args.count}; give a number from 1 up")
    if not torch.cuda.is_available():
        sys.exit("measuring needs an NVIDIA GPU; `attnc doctor` says what is missing")

    os.environ["ATTNC_TUNING"] = "off"  # or stored winners would stand in for the defaults
    mode, card = MODES[args.mode], torch.cuda.get_device_name()
    print(f"{card}, seed {args.seed}")
    figures = report(mode, mode.rows(draw(args.seed, args.kinds, args.count, mode.most_elements)))
    if args.json:
        args.json.write_text(json.dumps({"card": card, "seed": args.seed, **figures}, indent=1))


if __name__ == "__main__":
    main()
