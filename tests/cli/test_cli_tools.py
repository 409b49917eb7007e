"""The measuring tools, and the serving example."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import ROOT, perplexity
from benchmarks.cli import COMMANDS, main

BENCH = ROOT / "tools/bench.py"


def bench(*args):
    return subprocess.run([sys.executable, BENCH, *args], capture_output=True, text=True)


def test_accuracy_compares_with_float64(cli):
    safetensors = pytest.importorskip("safetensors.torch")
    heads = {"q": 4, "k": 2, "v": 2}
    tensors = {name: torch.randn(2, count, 200, 64).half() for name, count in heads.items()}
    safetensors.save_file(tensors, "in.safetensors")
    result = bench("accuracy", "compare", "in.safetensors")
    assert result.returncode == 0, result.stderr
    ours, rounding = (
        float(re.search(rf"{n} +whole (\S+)", result.stdout)[1])
        for n in ("attnc", "rounding alone")
    )
    assert 0 < rounding <= ours < 2 * rounding


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    if command == "models":
        pytest.importorskip("transformers")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f" {command} [-h]" in capsys.readouterr().out


def test_the_start_up_probe_pays_for_importing_attnc():
    program = "import sys, benchmarks.cli, benchmarks.startup; sys.exit('attnc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=BENCH.parent).returncode == 0


@pytest.mark.parametrize("words", [["forward"], ["compile", "forward"]])
def test_the_benchmark_needs_a_gpu(no_gpu, words):
    result = bench(*words)
    assert result.returncode == 1
    assert "needs an NVIDIA GPU" in result.stderr


@pytest.mark.gpu
def test_the_benchmark_times_right_results(cli):
    result = bench("forward", "llama3-8b-512", "--schedule", "blockN=64", "--json", "j")
    assert result.returncode == 0, result.stderr
    row = json.loads(Path("j").read_text())["figures"]["llama3-8b-512"]
    assert all(row[name] > 0 for name in ("attnc", "blockN=64", "flash"))
    assert "attnc / flash: geometric mean" in result.stdout
    assert "attnc / best peer: geometric mean" in result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("suite, case", [("variants", "causal"), ("graphs", "textbook")])
def test_the_benchmark_times_traced_attention(cli, suite, case):
    result = bench(suite, case, "--peers")
    assert result.returncode == 0, result.stderr
    assert "attnc / plain: geometric mean" in result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    "suite, case, column",
    [("decode", "b1-2k", "copy"), ("prefill", "packed", "plain"), ("formats", "int4", "us")],
)
def test_the_benchmark_times_serving(cli, suite, case, column):
    result = bench(suite, case, "--json", "j")
    assert result.returncode == 0, result.stderr
    assert json.loads(Path("j").read_text())["figures"][case][column] > 0


@pytest.mark.parametrize("place", ["interpreter", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_the_serving_example(cli, monkeypatch, place):
    if place != "GPU":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = subprocess.run([cli.program.with_name("attnc-serve")], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"mixed, [1-9]\d* requests finished: .* P99", result.stdout)
    assert re.search(rf"on the {place}: the worst of [1-9]\d+ rows .*: right", result.stdout)


def test_perplexity_runs_a_model_through_each_cache(device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).to(device)
    ids = torch.randint(50, (80,), device=device)
    (_, exact), *others = perplexity.predictions(model, ids, 64)
    miss = {name: float((predicted - exact).std()) for name, predicted in others}
    assert 0 < miss["bf16"] < miss["int8"] < miss["int6"] < miss["int4"] < 0.5
    assert miss["bf16"] < 0.02 < miss["e4m3"] < miss["e5m2"]
    assert miss["bf16"] < miss["bf16, 25% pruned by weight"] < miss["bf16, 25% pruned at random"]
