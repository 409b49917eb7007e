"""Checks the model of time on shapes drawn from a seed, on the GPU in this machine."""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import attnc
from benchmarks.explained import explain
from benchmarks.program import report_of
from benchmarks.recorded import HELD_OUT_SEED, print_summary, summarize
from benchmarks.reports import add_report_arguments, begin_report, save
from benchmarks.shapes import KINDS, Shape, draw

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
        yield Row(shape, explained.seconds, explained.measure())


def default_and_tuned(shapes: list[Shape]) -> Iterator[Row]:
    """A first tuning of all at once only fills the cache, since they disturb each other."""
    on_all_cores(lambda flags: report_of("tune", f"{flags} --dry-run --seconds 0.001"), shapes)
    for shape, explained in zip(shapes, on_all_cores(explain, shapes), strict=True):
        # The tuner passes over a fixed schedule, and makes its own copies of the inputs.
        call = explained._replace(schedule="").call("cuda", cold_bytes=1)
        with attnc.tuning(seconds_per_candidate=SECONDS_PER_CANDIDATE, dry_run=True) as results:
            call()
        (result,) = results
        seconds = result.winner.seconds or 0
        yield Row(shape, seconds * result.speedup, seconds)


class Mode(NamedTuple):
    columns: tuple[str, str]
    rows: Callable[[list[Shape]], Iterator[Row]]
    each: int  # shapes of a kind
    most_elements: float


MODES = {
    "predicted": Mode(
        ("predicted", "measured"),
        predicted_and_measured,
        each=12,
        most_elements=2**26,
    ),
    "tuned": Mode(
        ("default", "tuned"),
        default_and_tuned,
        each=2,
        most_elements=2**23,  # the tuner compares each candidate's results on the CPU
    ),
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
    summary = summarize((row.shape.kind, row.error) for row in rows)
    print_summary(summary)
    return {"cases": cases, "errors": summary}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    each = MODES[parser.get_default("command")].each
    parser.add_argument(
        "--seed", type=int, default=HELD_OUT_SEED, help="of the shapes (%(default)s)"
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--count", type=int, default=each, help="shapes of each kind (%(default)s)")
    add_report_arguments(parser, rivals=())


def run(args: argparse.Namespace) -> None:
    if args.count < 1:
        args.error(f"--count is {args.count}; give a number from 1 up")
    os.environ["ATTNC_TUNING"] = "off"  # or stored winners would stand in for the defaults
    mode, card = MODES[args.command], begin_report()
    figures = report(mode, mode.rows(draw(args.seed, args.kinds, args.count, mode.most_elements)))
    save({**card, "seed": args.seed, **figures}, args.json)
