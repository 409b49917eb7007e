"""`tools/bench.py vllm`, as far as it goes without a GPU."""

import json
import math
import subprocess
import sys
from pathlib import Path

from benchmarks.engine.command import figures_of, gap
from benchmarks.engine.worker import Run

COMMAND = sys.executable, Path(__file__).parents[2] / "tools/bench.py", "vllm"


def test_two_engines_take_turns(tmp_path):
    path = tmp_path / "figures.json"
    flags = ["--tiny", "--layers", "1", "--rounds", "1", "--peers", "CUSTOM", "--json", path]
    subprocess.run([*COMMAND, *flags], check=True)
    report = json.loads(path.read_text())
    assert report["gaps"] == {"CUSTOM": 0}
    assert list(report["workloads"]) == ["short chats", "long prompts"]
    for found in report["workloads"].values():
        ours, theirs = found["figures"].values()
        assert min(ours.values()) > 0 and min(theirs.values()) > 0


def test_the_whole_model_needs_a_gpu():
    result = subprocess.run(COMMAND, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "needs a GPU" in result.stderr


def test_answers_are_compared_until_they_part():
    ours = [[(1, -1.0), (2, -2.0), (3, -3.0)]]
    assert gap(ours, [[(1, -1.0), (7, -2.25), (8, -9.0)]]) == 0.25
    assert math.isnan(gap(ours, [[(1, -1.0), (2, math.nan), (3, -3.0)]]))


def test_the_figures_pool_the_rounds():
    runs = [Run(100, 1.0, [0.5], [0.25] * 198), Run(500, 2.0, [1.0, 4.0], [2.0, 1.0])]
    assert figures_of(runs) == {"tokens/s": 200, "first token, ms": 1000, "P99 step, ms": 1000}
