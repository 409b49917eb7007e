"""Runs the `attnc` command of the build folder."""

import json
import subprocess
from typing import Any

from benchmarks import BUILD_DIR


class RefusedError(Exception):
    pass


def run_attnc(arguments: str, given: str = "") -> str:
    """Its output. `given` is its input."""
    words = [str(BUILD_DIR / "bin/attnc"), *arguments.split()]
    result = subprocess.run(words, input=given, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RefusedError(f"attnc {arguments} failed: {result.stderr.strip()}")
    return result.stdout


def report_of(command: str, flags: str, given: str = "") -> dict[str, Any]:
    """The JSON report of a command, for its first graph."""
    report: dict[str, Any] = json.loads(run_attnc(f"{command} --json {flags}", given))["graphs"][0]
    return report
