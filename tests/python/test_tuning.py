"""attnc.tuning: on the mock driver, in a process of its own, and on a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

import attnc
from attnc.torch import flash_attn_with_kvcache, scaled_dot_product_attention

# The mock's device memory is the host's, so NumPy's arrays can pass for a GPU's.
PRELUDE = """
import attnc, json, os, signal, warnings, numpy as np
from attnc import _handles, _tuning

class OnGpu:
    def __init__(self, array): self.array = array
    def __dlpack_device__(self): return 2, 0
    def __dlpack__(self, **options): return self.array.__dlpack__()

q, out = (OnGpu(np.zeros((1, 2, 64, 16), np.float16)) for _ in range(2))
workspace = OnGpu(np.zeros(0, np.uint8))
def call(**options):
    graph = attnc.compile_attention(head_size=16, dtype="float16", **options)
    for _ in range(2):
        graph(q, q, q, out=out, workspace=workspace)
"""


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.fixture
def on_mock(build_dir):
    if not (build_dir / "tests/mock/libcuda.so.1").exists():
        pytest.skip("needs the mock driver, which is built with the C++ tests")

    def run(code, roles):
        variables = {"LD_LIBRARY_PATH": str(build_dir / "tests/mock"), "MOCK_MODULES": roles}
        command = sys.executable, "-c", PRELUDE + "if True:" + code
        environment = os.environ | variables | {"ATTNC_GPU": ""}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run


def test_a_block_tunes_each_kernel_once_and_reports_what_it_dropped(on_mock, tuning_file):
    code = """
        with attnc.tuning(candidates=3, progress=True) as results:
            call()
            call(schedule="blockN=16")
        (result,) = results
        assert result.winner == result.candidates[2] and abs(result.speedup - 1.25) < 1e-3
        assert result.candidates[1].seconds is None and not _handles.tuners
        print(result.winner.schedule, end="")
    """
    result = on_mock(code, "1000,10wrong,800")
    assert json.loads(tuning_file.read_text())["winners"][0]["schedule"] == result.stdout
    assert "RuntimeWarning" in result.stderr and "it is wrong" in result.stderr
    assert "compiling  [" in result.stderr and "1.250x" in result.stderr


def test_an_interrupt_is_raised_once_the_winner_is_kept(on_mock, tuning_file):
    code = """
        def show(self, line):
            if "] 2/" in line:
                signal.raise_signal(signal.SIGINT)
        _tuning._Tuner._show = show
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        try:
            with attnc.tuning(candidates=300) as results:
                call()
        except KeyboardInterrupt:
            assert results[0].winner == results[0].candidates[1]
            print(results[0].candidates[-1].dropped)
    """
    assert "stopped" in on_mock(code, "1000,800" + 20 * ",2000").stdout
    assert tuning_file.exists()


def test_a_block_that_tunes_nothing_says_so(tuning_file):
    q = torch.randn(1, 2, 16, 16, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="nothing was tuned"), attnc.tuning() as results:
        inside = scaled_dot_product_attention(q, q, q)
    assert torch.equal(inside, scaled_dot_product_attention(q, q, q))
    assert not results and not tuning_file.exists()


@pytest.mark.parametrize(
    "options",
    [{"candidates": 0}, {"candidates": 2.5}, {"seconds_per_candidate": "1"}, {"tolerance": -1}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(attnc.InvalidArgumentError, match=next(iter(options))):
        attnc.tuning(**options).__enter__()


@pytest.mark.gpu
def test_a_training_step_tunes_both_passes_and_later_calls_take_the_winner(tuning_file):
    inputs = [torch.randn(2, 512, 8, 64).cuda().bfloat16().requires_grad_() for _ in range(3)]

    def step(**options):
        views = [x.transpose(1, 2) for x in inputs]
        out = scaled_dot_product_attention(*views, is_causal=True, **options)
        return out, *torch.autograd.grad(out, inputs, torch.ones_like(out))

    before = step()
    with attnc.tuning(candidates=3, seconds_per_candidate=0.02) as results:
        inside = step()
    assert ["backward" in result.name for result in results] == [False, True]
    assert all(c.dropped is None for result in results for c in result.candidates)
    assert torch.equal(before[0], inside[0])
    after = step()
    assert torch.equal(after[0], step(schedule=results[0].winner.schedule)[0])
    torch.testing.assert_close(after, before, atol=0.06, rtol=0.03)
    assert len(json.loads(tuning_file.read_text())["winners"]) == 2


@pytest.mark.gpu
def test_tuning_appends_to_a_cache_just_once():
    q, k, v = (torch.randn(4, 1, heads, 64).cuda().bfloat16() for heads in (8, 2, 2))
    lengths = torch.tensor([5, 300, 999, 64], dtype=torch.int32, device="cuda")
    caches = torch.randn(2, 4, 1024, 2, 64).cuda().bfloat16()
    twins = caches.clone()
    wanted = flash_attn_with_kvcache(q, *twins, k, v, cache_seqlens=lengths)
    with attnc.tuning(candidates=3, seconds_per_candidate=0.02, dry_run=True) as results:
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
    assert [c.dropped for c in results[0].candidates] == 3 * [None]
    assert torch.equal(out, wanted) and torch.equal(caches, twins)
