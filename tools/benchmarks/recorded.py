"""The file of timings that the model of time is fitted to, and a summary of its errors.

The file has a JSON object on each line. The first names the card and the fields of a schedule. Each
other is a shape, with the microseconds that its schedules took, the default one first.
"""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarks.shapes import Shape

TIMINGS = Path(__file__).with_name("timings.jsonl")
HELD_OUT_SEED, FITTED_SEED = 1, 2

Summary = dict[str, dict[str, float]]


class Timing(NamedTuple):
    gpu: str
    shape: Shape
    is_held_out: bool
    is_default: bool
    schedule: str
    seconds: float


def _line(entry: dict[str, object]) -> str:
    return json.dumps(entry, separators=(",", ":")) + "\n"


def _fields(schedule: str) -> list[dict[str, str]]:
    """Of each kernel."""
    return [dict(x.split("=") for x in kernel.split(",")) for kernel in schedule.split(";")]


def first_line(card: str, gpu: str, schedule: str) -> str:
    """Any whole `schedule` will do."""
    return _line({"card": card, "gpu": gpu, "fields": list(_fields(schedule)[0])})


def shape_line(shape: Shape, is_held_out: bool, seconds: dict[str, float]) -> str:
    """`seconds` is by schedule."""
    times = {
        ";".join(" ".join(kernel.values()) for kernel in _fields(schedule)): float(f"{t * 1e6:.4g}")
        for schedule, t in seconds.items()
    }
    return _line({**shape._asdict(), "held_out": is_held_out, "us": times})


def read(path: Path) -> list[Timing]:
    head, *entries = map(json.loads, path.read_text().splitlines())

    def spelled(kernel: str) -> str:
        return ",".join(map("=".join, zip(head["fields"], kernel.split(), strict=True)))

    return [
        Timing(
            head["gpu"],
            Shape(entry["kind"], entry["flags"]),
            entry["held_out"],
            place == 0,
            ";".join(map(spelled, schedule.split(";"))),
            microseconds / 1e6,
        )
        for entry in entries
        for place, (schedule, microseconds) in enumerate(entry["us"].items())
    ]


def summarize(errors: Iterable[tuple[str, float]]) -> Summary:
    """For each kind and for all: the mean of the errors' sizes, and the largest with its sign."""
    by_kind: dict[str, list[float]] = {}
    for kind, error in errors:
        by_kind.setdefault(kind, []).append(error)
    by_kind["all"] = [error for own in by_kind.values() for error in own]
    return {
        kind: {"mean": statistics.fmean(map(abs, own)), "worst": max(own, key=abs)}
        for kind, own in by_kind.items()
    }


def print_summary(summary: Summary) -> None:
    for kind, errors in summary.items():
        print(f"{kind:9} mean {errors['mean']:5.1%}, worst {errors['worst']:+6.1%}")
