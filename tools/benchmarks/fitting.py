"""Fits the constants of the model of time to recorded timings, and rewrites their header.

The predictions come from the compiler's own code, through `attnc-model`. No GPU is needed.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from benchmarks import BUILD_DIR, ROOT, recorded
from benchmarks.program import run_attnc
from benchmarks.recorded import Timing

Vector = NDArray[np.float64]

HEADER = ROOT / "compiler/cost/Constants.h"
CONSTANT = re.compile(r"(?<= = )[0-9.e+-]+(?=[,;])")

OTHERS_WEIGHT = 0.25  # of a schedule that isn't the default, while the ranking is held
TYPICAL_ERROR = 0.05  # larger errors count by their size, and no longer by its square
# The error that a factor of e on a constant is worth. Four-fold cross-validation chose it.
STIFFNESS = 0.2
FIRST_STEP = 0.3  # the most that it moves the logarithms of the constants


class Model:
    """The predicted seconds of each timing, for any constants."""

    def __init__(self, process: "subprocess.Popen[str]", timings: list[Timing]) -> None:
        self._process = process
        flags = list({timing.shape.flags for timing in timings})
        with ThreadPoolExecutor() as pool:
            texts = pool.map(lambda x: run_attnc(f"graph {x.replace('--backward', '')}"), flags)
        graphs = dict(zip(flags, texts, strict=True))
        cases = [
            {
                "gpu": timing.gpu,
                "graph": graphs[timing.shape.flags],
                "backward": "--backward" in timing.shape.flags,
                "schedule": timing.schedule,
            }
            for timing in timings
        ]
        answer = self._ask(cases)
        self.built_in: Vector = np.array(answer["constants"], dtype=float)
        self.ranking: int = answer["ranking"]  # so many of the first constants rank schedules

    def __call__(self, constants: Vector) -> Vector:
        return np.array(self._ask(constants.tolist()))

    def _ask(self, question: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit("attnc-model stopped"))


@contextmanager
def model_of(timings: list[Timing]) -> Iterator[Model]:
    program, pipe = BUILD_DIR / "bin/attnc-model", subprocess.PIPE
    with subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True) as process:
        yield Model(process, timings)


def constants_in(header: str) -> Vector:
    return np.array([float(x) for x in CONSTANT.findall(header)])


def with_constants(header: str, constants: Vector) -> str:
    values = iter(constants)
    return CONSTANT.sub(lambda _: f"{next(values):g}", header)


def fit(model: Model, timings: list[Timing], start: Vector, held: int, steps: int) -> Vector:
    """Moves all but the first `held` constants. It works on logarithms, of those and of times."""
    measured = np.array([timing.seconds for timing in timings])
    others = OTHERS_WEIGHT if held else 1
    weights = np.array([0 if x.is_held_out else 1 if x.is_default else others for x in timings])

    def moved(logs: Vector) -> Vector:
        return np.concatenate([start[:held], start[held:] * np.exp(logs)])

    def residuals(logs: Vector) -> Vector:
        return np.concatenate([weights * np.log(model(moved(logs)) / measured), STIFFNESS * logs])

    logs = least_squares(
        residuals,
        np.zeros(len(start) - held),
        loss="soft_l1",
        f_scale=TYPICAL_ERROR,
        x_scale=FIRST_STEP,
        ftol=1e-4,
        max_nfev=steps + 1,
    ).x
    return np.array([float(f"{x:.3g}") for x in moved(logs)])


def errors_of(timings: list[Timing], predicted: Vector) -> dict[str, recorded.Summary]:
    groups: dict[str, list[tuple[str, float]]] = {}
    for timing, seconds in zip(timings, predicted, strict=True):
        group = "held out" if timing.is_held_out else "default" if timing.is_default else "other"
        groups.setdefault(group, []).append((timing.shape.kind, seconds / timing.seconds - 1))
    return {group: recorded.summarize(errors) for group, errors in groups.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "files that `record` wrote, from any cards (its default one)"
    parser.add_argument("timings", nargs="*", type=Path, default=[recorded.TIMINGS], help=about)
    parser.add_argument("--header", type=Path, default=HEADER, help="to start from and to rewrite")
    parser.add_argument("--steps", type=int, default=30, help="the most; 0 only reports (30)")
    about = "also move the constants that rank schedules, which changes kernels"
    parser.add_argument("--ranking", action="store_true", help=about)


def run(args: argparse.Namespace) -> None:
    if args.steps < 0:
        args.error(f"--steps is {args.steps}; give a number from 0 up")
    for path in (*args.timings, args.header):
        if not path.is_file():
            args.error(f"there is no file {path}")
    timings = [timing for path in args.timings for timing in recorded.read(path)]
    header = args.header.read_text()
    constants = constants_in(header)
    with model_of(timings) as model:
        if len(constants) != len(model.built_in):
            sys.exit(f"attnc-model has other constants than {args.header}; build it again")
        if args.steps:
            held = 0 if args.ranking else model.ranking
            constants = fit(model, timings, constants, held, args.steps)
            args.header.write_text(with_constants(header, constants))
        for group, summary in errors_of(timings, model(constants)).items():
            print(f"{group} schedules" if group != "held out" else "held-out shapes")
            recorded.print_summary(summary)
