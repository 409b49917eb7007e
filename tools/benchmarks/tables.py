"""Prints a benchmark's figures, and sums them up. NaN stands for a wrong result."""

import fnmatch
import math
import statistics
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

Figures = dict[str, dict[str, float]]  # by case and by column

BEST_PEER = "best peer"


def matching(cases: Collection[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(cases, pattern):
            sys.exit(f"no case matches '{pattern}'; the cases are {', '.join(cases)}")
    return [case for case in cases if any(fnmatch.fnmatch(case, x) for x in patterns)]


def tabulate(
    cases: Sequence[str],
    measure: Callable[[str], dict[str, float]],
    columns: Sequence[str],
    unit: str,
) -> Figures:
    print(f"{unit:20}", *(f"{name:>8}" for name in columns))
    figures = {}
    for case in cases:
        row = figures[case] = measure(case)
        cells = {name: "WRONG" if math.isnan(x) else f"{x:.0f}" for name, x in row.items()}
        print(f"{case:20}", *(cells.get(x, "-").rjust(max(8, len(x))) for x in columns), flush=True)
    return figures


class Speedup(NamedTuple):
    ratio: float
    over: str  # the column that it is against


def speedups(figures: Figures, ours: str, rivals: Collection[str]) -> dict[str, Speedup]:
    """Over the fastest of `rivals`, in each case where both sides have a rate."""
    found = {}
    for case, row in figures.items():
        rates = {name: row[name] for name in rivals if 0 < row.get(name, 0) < math.inf}
        if rates and row.get(ours, 0) > 0:
            best = max(rates, key=rates.__getitem__)
            found[case] = Speedup(row[ours] / rates[best], best)
    return found


def summarize(
    figures: Figures, ours: str, rivals: Mapping[str, Collection[str]]
) -> dict[str, dict[str, object]]:
    """Prints and returns the speed of `ours` over each named set of columns that has a rate."""
    summary: dict[str, dict[str, object]] = {}
    for title, columns in rivals.items():
        if not (found := speedups(figures, ours, columns)):
            continue
        mean = statistics.geometric_mean(x.ratio for x in found.values())
        worst = min(found, key=found.__getitem__)
        print(
            f"{ours} / {title}: geometric mean {mean:.3f}x over {len(found)} cases, "
            f"lowest {found[worst].ratio:.3f}x ({worst})"
        )
        summary[title] = {
            "geometric_mean": mean,
            "worst": found[worst].ratio,
            "worst_case": worst,
            "cases": {case: x._asdict() for case, x in found.items()},
        }
    return summary
