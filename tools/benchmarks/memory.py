"""The memory of a causal training step at 128k tokens, beyond its inputs and their gradients."""

import argparse
from dataclasses import replace

import torch

from benchmarks.contest import first_call
from benchmarks.reports import add_report_arguments, begin_report, save
from benchmarks.suites import training
from benchmarks.tables import matching, tabulate

CASES = {"llama3-8b-128k": replace(training.CASES["llama3-8b-8k"], seq=128 * 1024)}


def _mebibytes(case: training.Plain, names: list[str]) -> dict[str, float]:
    contenders, found = case.problem("cuda").contenders, {}
    before = torch.cuda.memory_allocated()  # once: a step's gradients may be freed a moment late
    for contender in (x for x in contenders if x.name in names):
        torch.cuda.reset_peak_memory_stats()
        gradients = sum(x.nbytes for x in first_call(contender)[1])
        found[contender.name] = (torch.cuda.max_memory_allocated() - before - gradients) / 2**20
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns")
    add_report_arguments(parser, ["cudnn"])


def run(args: argparse.Namespace) -> None:
    cases, report = matching(CASES, args.cases), begin_report()
    names = [*training.SUITE.own, *args.peers]
    figures = tabulate(cases, lambda case: _mebibytes(CASES[case], names), names, "MiB")
    save(report | {"figures": figures}, args.json)
