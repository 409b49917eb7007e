"""The commands that hold the model of time to a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import predictions, recorded, shapes
from benchmarks.explained import explain

TOOLS = Path(__file__).resolve().parents[2] / "tools"
SMALL = "--gpu h100 --batch 2 --heads 4 --kv-heads 2 --head-dim 32 "


def tool(*args):
    command = [sys.executable, TOOLS / "bench.py", *args]
    return subprocess.run(command, capture_output=True, text=True)


def test_shapes_follow_from_the_seed():
    kinds = list(shapes.KINDS)
    drawn = shapes.draw(7, kinds, 4, 2**26)
    assert len(set(drawn)) == 4 * len(kinds)
    assert shapes.draw(7, ["fp8"], 2, 2**26) == [x for x in drawn if x.kind == "fp8"][:2]
    assert not set(drawn) & set(shapes.draw(8, kinds, 4, 2**26))


def test_every_kind_of_shape_has_a_prediction(cli, no_nvrtc):
    for shape in shapes.draw(7, list(shapes.KINDS), 2, 2**23):
        assert 1e-6 < explain(shape.flags + " --gpu h100").seconds < 0.1


@pytest.mark.parametrize(
    "flags, results",
    [
        ("--seq 40 --causal --alibi", [(2, 4, 40, 32)]),
        ("--seq 40 --fp8", [(2, 4, 40, 32)]),
        ("--decode --kv-seq 70 --page-size 16 --kv-dtype fp8", [(2, 4, 1, 32)]),
        ("--seq 40 --lse --backward", [(2, 4, 40, 32), (2, 2, 40, 32), (2, 2, 40, 32)]),
    ],
)
def test_calls_run_the_explained_graph(cli, no_nvrtc, flags, results):
    call = explain(SMALL + flags).call("cpu", cold_bytes=1e5)
    first, second = (x if isinstance(x, tuple) else (x,) for x in (call(), call()))
    assert [x.shape for x in first] == results
    assert all(x.isfinite().all() and x.float().std() > 0.01 for x in first)
    torch.testing.assert_close(first, second)


def test_requests_fill_pages_of_their_own(cli, no_nvrtc):
    explained = explain(SMALL + "--decode --kv-seq 70 --page-size 16")
    inputs = explained.inputs("cpu")
    assert inputs["key_lengths"].tolist() == [80, 80]
    assert sorted(inputs["page_table"].flatten().tolist()) == list(range(len(inputs["k"])))


def test_errors_are_summed_up_by_kind(capsys):
    times = [("dense", 1.1), ("dense", 0.7), ("decode", 1.05)]
    rows = (predictions.Row(shapes.Shape(kind, "--causal"), t * 1e-3, 1e-3) for kind, t in times)
    figures = predictions.report(predictions.MODES["predicted"], rows)
    assert figures["errors"] == {
        "dense": pytest.approx({"mean": 0.2, "worst": -0.3}),
        "decode": pytest.approx({"mean": 0.05, "worst": 0.05}),
        "all": pytest.approx({"mean": 0.15, "worst": -0.3}),
    }
    assert [case["measured"] for case in figures["cases"]] == [1e-3] * 3
    assert "mean 15.0%, worst -30.0%" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["predicted", "record"])
def test_measuring_needs_a_gpu(no_gpu, command):
    result = tool(command)
    assert result.returncode == 1
    assert "needs an NVIDIA GPU" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["predicted", "tuned"])
def test_each_mode_measures(cli, mode):
    result = tool(mode, "--seed", "7", "--kinds", "dense", "--count", "1", "--json", "j")
    assert result.returncode == 0, result.stderr
    assert json.loads(Path("j").read_text())["errors"]["dense"]["mean"] < 1


@pytest.mark.gpu
def test_a_recording_times_each_schedule(cli):
    result = tool("record", "--kinds", "dense", "--count", "1", "-o", "timings")
    assert result.returncode == 0, result.stderr
    timings = recorded.read(Path("timings"))
    assert [x.is_default for x in timings] == [True, False, False, True]
    assert all(1e-6 < x.seconds < 0.1 for x in timings)
