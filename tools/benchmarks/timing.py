"""Checks and times attnc beside its peers, on the GPU in this machine."""

import argparse
import math
import sys

from benchmarks import peers
from benchmarks.contest import Suite, measure
from benchmarks.reports import add_report_arguments, begin_report, save
from benchmarks.suites import SUITES, drawn, forward
from benchmarks.tables import BEST_PEER, matching, summarize, tabulate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    name = parser.get_default("command")
    parser.set_defaults(peers=[], schedule=[], seed=0)
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns, as 'd128-*'")
    add_report_arguments(parser, SUITES[name].peers)
    if name == "forward":
        about = "also time attnc with this, as in blockN=64,stages=4"
        parser.add_argument("--schedule", action="append", help=about)
    if name.startswith("drawn"):
        parser.add_argument("--seed", type=int, help="of the shapes (0)")


def time_suite(
    suite: Suite, cases: list[str], rivals: list[str], schedules: list[str], device: str
) -> tuple[dict[str, object], bool]:
    """Prints and returns the report, and says whether attnc was right in every case."""
    notes, right = [], True

    def note(text: str) -> None:
        notes.append(text)
        print(f"  {text}", file=sys.stderr, flush=True)

    def row(case: str) -> dict[str, float]:
        nonlocal right
        problem = suite.cases[case].problem(device)
        chosen = [x for x in problem.contenders if x.name in (*ours, *rivals)]
        seconds = measure(chosen, suite.own, lambda text: note(f"{case}: {text}"))
        right = right and not any(math.isnan(seconds.get(name, 0)) for name in ours)
        return suite.figures(problem.work, seconds)

    ours, rivals = [*suite.own, *schedules], peers.installed(rivals, note)
    compares = suite.peers or len(suite.own) > 1
    columns = [*ours, *rivals, *suite.more_columns] if compares else [*suite.more_columns]
    figures = tabulate(cases, row, columns, suite.unit)
    for schedule in schedules:
        summarize(figures, schedule, {"attnc": ["attnc"]})
    each = {name: [name] for name in columns if name not in ("attnc", *schedules)}
    summary = summarize(figures, "attnc", {**each, BEST_PEER: rivals})
    return {"figures": figures, "summary": summary, "notes": notes}, right


def run(args: argparse.Namespace) -> None:
    suite = forward.suite(args.schedule) if args.schedule else SUITES[args.command]
    if args.seed:
        suite = drawn.suite(args.command == "drawn-training", args.seed)
    cases, report = matching(suite.cases, args.cases), begin_report()
    measured, right = time_suite(suite, cases, args.peers, args.schedule, "cuda")
    save(report | measured, args.json)
    if not right:
        sys.exit("attnc failed, or gave a wrong result")
