"""The measuring tools, and the serving example."""

import importlib
import json
import re
import subprocess
import sys
from dataclasses import replace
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    "suite, case, column",
    [("decode", "b1-2k", "copy"), ("prefill", "packed", "plain"), ("formats", "int4", "us")],
)
def test_the_benchmark_times_serving(cli, suite, case, column):
    result = tool("bench.py", suite, case, "--json", "j")
    assert result.returncode == 0, result.stderr
    assert json.loads(Path("j").read_text())["figures"][case][column] > 0


@pytest.fixture
def serving(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module("serving")


def assert_tells_right_from_wrong(problem):
    assert problem.is_right()
    out = problem.calls["attnc"]()
    problem.calls["attnc"] = lambda: out * 1.02
    assert not problem.is_right()


@pytest.mark.parametrize(
    "case, token_bytes",
    [("speculative-4", 1024), ("mla-16-heads", 1152), ("fp8-cache", 512), ("int6", 416)],
)
def test_decoding_cases_count_bytes_and_check_results(serving, device, case, token_bytes):
    full = (serving.DECODE | serving.FORMAT_STEPS)[case]
    small = replace(full, lengths=[70, 9], heads=4, kv_heads=min(full.kv_heads, 2))
    problem = small.problem([], device, cold_bytes=1e5)
    assert problem.work == pytest.approx(79 * token_bytes)
    assert_tells_right_from_wrong(problem)


def test_a_peer_decodes_the_same_cache(serving, device):
    problem = serving.Decode([32, 32], heads=4, kv_heads=2).problem(["flash"], device, 1e5)
    ours, theirs = (problem.calls[name]() for name in ("attnc", "flash"))
    torch.testing.assert_close(ours, theirs.transpose(1, 2), atol=2e-2, rtol=0)


@pytest.mark.parametrize("case", ["paged", "packed"])
def test_prefill_cases_match_the_dense_kernel(serving, device, case):
    problem = replace(serving.PREFILL[case], batch=2, length=160, heads=8).problem(device)
    plain = problem.calls["plain"]().transpose(1, 2)
    torch.testing.assert_close(problem.calls["attnc"]().view_as(plain), plain, atol=2e-2, rtol=0)
    assert_tells_right_from_wrong(problem)


@pytest.mark.parametrize("place", ["interpreter", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_the_serving_example(cli, monkeypatch, place):
    if place != "GPU":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = subprocess.run([cli.program.with_name("attnc-serve")], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"mixed, [1-9]\d* requests finished: .* P99", result.stdout)
    assert re.search(rf"on the {place}: the worst of [1-9]\d+ rows .*: right", result.stdout)


def test_perplexity_runs_a_model_through_each_cache(monkeypatch, device):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(TOOLS)
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).to(device)
    ids = torch.randint(50, (80,), device=device)
    (_, exact), *others = importlib.import_module("perplexity").predictions(model, ids, 64)
    miss = {name: float((predicted - exact).std()) for name, predicted in others}
    assert 0 < miss["bf16"] < miss["int8"] < miss["int6"] < miss["int4"] < 0.5
    assert miss["bf16"] < 0.02 < miss["e4m3"] < miss["e5m2"]
    assert miss["bf16"] < miss["bf16, 25% pruned by weight"] < miss["bf16, 25% pruned at random"]
