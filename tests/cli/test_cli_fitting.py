"""Recording timings, and fitting the model of time to them."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import ROOT, recorded, recording

fitting = pytest.importorskip("benchmarks.fitting", reason="needs SciPy")


def record(kinds, count, measure):
    args = argparse.Namespace(kinds=kinds, count=count, others=2, jobs=2, seconds=600)
    with Path("timings").open("w") as file:
        recording.record(args, "a card", "h100", measure, file)


def test_a_recording_reads_back(cli, no_nvrtc):
    timed = []

    def measure(explained):
        timed.append(explained)
        return explained.seconds

    record(["masked"], 1, measure)
    timings = recorded.read(Path("timings"))
    assert [x.schedule for x in timings] == [x.schedule for x in timed]
    assert len({x.schedule for x in timings[:3]}) == 3
    assert [x.is_default for x in timings] == [True, False, False, True]
    assert [x.is_held_out for x in timings] == [False, False, False, True]
    with fitting.model_of(timings) as model:  # which is that of `attnc explain`
        assert model.built_in.tolist() == fitting.constants_in(fitting.HEADER.read_text()).tolist()
        assert model(model.built_in) == pytest.approx([x.seconds for x in timed], rel=1e-9)
    assert [x.seconds for x in timings] == pytest.approx([x.seconds for x in timed], rel=1e-3)


@pytest.mark.parametrize("options", [[], ["--ranking"]])
def test_a_step_of_the_fit_follows_a_slower_card(cli, no_nvrtc, options):
    record(["dense", "decode"], 2, lambda explained: 1.3 * explained.seconds)
    before = fitting.HEADER.read_text()
    Path("header").write_text(before)

    def mean_error(steps):
        words = ["fit", "timings", "--header", "header", "--steps", steps, *options]
        command = [sys.executable, ROOT / "tools/bench.py", *words]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return float(re.search(r"all +mean +([0-9.]+)%", result.stdout)[1])

    assert mean_error("0") == pytest.approx(100 * (1 - 1 / 1.3), abs=0.1)
    assert Path("header").read_text() == before
    assert mean_error("1") < 15
    after = Path("header").read_text()
    assert fitting.CONSTANT.sub("", after) == fitting.CONSTANT.sub("", before)
    ranking_before, ranking_after = (x.split("These change no choice")[0] for x in (before, after))
    assert (ranking_after != ranking_before) == bool(options)


def test_the_constants_fit_the_timings(cli):
    timings = [x for x in recorded.read(recorded.TIMINGS) if x.is_default]
    with fitting.model_of(timings) as model:
        errors = fitting.errors_of(timings, model(model.built_in))
    for group, mean, worst in ("held out", 0.07, 0.21), ("default", 0.05, 0.15):
        assert errors[group]["all"]["mean"] < mean
        assert abs(errors[group]["all"]["worst"]) < worst
