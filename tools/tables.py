"""Runs a benchmark's cases, and prints their figures. NaN stands for a wrong result."""

import fnmatch
import math
import statistics
import sys
from collections.abc import Callable, Mapping

Figures = dict[str, dict[str, float]]


def tabulate(
    cases: Mapping[str, Callable[[], dict[str, float]]],
    patterns: list[str],
    names: list[str],
    unit: str = "TFLOP/s",
) -> Figures:
    for pattern in patterns:
        if not fnmatch.filter(cases, pattern):
            sys.exit(f"no case matches '{pattern}'; the cases are {', '.join(cases)}")
    print(f"{unit:20}", *(f"{name:>8}" for name in names))
    figures = {}
    for label, run in cases.items():
        if any(fnmatch.fnmatch(label, pattern) for pattern in patterns):
            row = figures[label] = run()
            cells = {n: "WRONG" if math.isnan(rate) else f"{rate:.0f}" for n, rate in row.items()}
            print(
                f"{label:20}", *(cells.get(n, "-").rjust(max(8, len(n))) for n in names), flush=True
            )
    return figures


def summarize(figures: Figures, ours: str, theirs: str) -> None:
    ratios = {
        case: row[ours] / row[theirs]
        for case, row in figures.items()
        if row.get(ours, 0) > 0 and row.get(theirs, 0) > 0
    }
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        print(
            f"{ours} / {theirs}: geometric mean {statistics.geometric_mean(ratios.values()):.3f}x "
            f"over {len(ratios)} cases, lowest {ratios[worst]:.3f}x ({worst})"
        )
