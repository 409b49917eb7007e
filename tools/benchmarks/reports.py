"""The flags and the JSON file that the commands which time on a GPU share."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.clock import require_gpu


def add_report_arguments(parser: argparse.ArgumentParser, rivals: Sequence[str]) -> None:
    if rivals:
        about = "by default, all that are installed"
        parser.add_argument("--peers", nargs="*", choices=rivals, default=rivals, help=about)
    parser.add_argument("--json", type=Path, help="write every figure here")


def begin_report() -> dict[str, object]:
    card = require_gpu()
    print(f"{card}, PyTorch {torch.__version__}")
    return {"card": card}


def save(report: dict[str, object], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1))
