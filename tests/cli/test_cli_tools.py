"""The benchmark and the accuracy tool."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TOOLS = Path(__file__).resolve().parents[2] / "tools"


def tool(name, *args):
    return subprocess.run([sys.executable, TOOLS / name, *args], capture_output=True, text=True)


def test_accuracy_compares_with_float64(cli):
    safetensors = pytest.importorskip("safetensors.torch")
    heads = {"q": 4, "k": 2, "v": 2}
    tensors = {name: torch.randn(2, count, 200, 64).half() for name, count in heads.items()}
    safetensors.save_file(tensors, "in.safetensors")
    result = tool("accuracy.py", "compare", "in.safetensors")
    assert result.returncode == 0, result.stderr
    ours, rounding = (
        float(re.search(rf"{n} +whole (\S+)", result.stdout)[1])
        for n in ("attnc", "rounding alone")
    )
    assert 0 < rounding <= ours < 2 * rounding


def test_the_benchmark_needs_a_gpu(no_gpu):
    result = tool("bench.py", "forward")
    assert result.returncode == 1
    assert "needs an NVIDIA GPU" in result.stderr


@pytest.mark.gpu
def test_the_benchmark_times_right_results(cli):
    result = tool("bench.py", "forward", "llama3-8b-512", "--schedule", "blockN=64", "--json", "j")
    assert result.returncode == 0, result.stderr
    row = json.loads(Path("j").read_text())["figures"]["llama3-8b-512"]
    assert all(row[name] > 0 for name in ("attnc", "blockN=64", "flash"))
    assert "attnc / flash: geometric mean" in result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("suite, case", [("variants", "causal"), ("graphs", "textbook")])
def test_the_benchmark_times_traced_attention(cli, suite, case):
    result = tool("bench.py", suite, case, "--peers")
    assert result.returncode == 0, result.stderr
    assert "attnc / plain: geometric mean" in result.stdout
