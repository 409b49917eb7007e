"""Bundles, counters and callbacks. They hold for a process, so each program runs in its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnc
from attnc.torch import flash_attn_with_kvcache, scaled_dot_product_attention

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "tests/runtime/samples/format1.bundle"
BARE = {"ATTNC_NVRTC": "/dev/null/nvrtc", "ATTNC_CACHE_DIR": "/dev/null/cache"}


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment.pop("ATTNC_GPU", None)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def python(code, **variables):
    return json.loads(run(sys.executable, "-c", "if True:" + code, **variables))


@pytest.fixture
def bundle(build_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: run(build_dir / "bin/attnc", "bundle", *map(str, flags))


@pytest.fixture
def mock_gpu(build_dir):
    if not (build_dir / "tests/mock/libcuda.so.1").exists():
        pytest.skip("needs the mock driver, which is built with the C++ tests")
    return {"LD_LIBRARY_PATH": build_dir / "tests/mock"}


def test_events_say_where_each_kernel_came_from(mock_gpu, tmp_path):
    code = f"""
        import attnc, json, sys
        from attnc import _handles
        events = []
        attnc.set_callback(events.append)
        def ask(size):
            _handles.compile_merge.__wrapped__((4, 16, 1), 2, size, (2, 0))
        attnc.load_bundle({str(SAMPLE)!r})
        for size in 64, 8, 8:
            ask(size)
        attnc.never_compile()
        try:
            ask(16)
        except attnc.UnavailableError as error:
            assert "merge_bf16_d16" in str(error)
        for kind, tally in attnc.counters().items():
            times = [event.seconds for event in events if event.kind == kind]
            assert tally == (len(times), sum(times)) and all(times)
        attnc.set_callback(None)
        ask(8)
        print(json.dumps([event.kind for event in events]))
    """
    for made in "compile", "disk_hit":
        kinds = python(code, **mock_gpu, ATTNC_CACHE_DIR=tmp_path)
        assert kinds == ["bundle_load", "bundle_hit", made, "memory_hit", "failure"]


@pytest.mark.parametrize("family", [{"model_type": "llama"}, {"sliding_window": 4096}])
def test_a_models_bundle_holds_what_pytorch_asks_for(bundle, mock_gpu, family):
    """Transformers asks for no window until it would hide a key."""
    config = {"model_type": "mistral", "num_attention_heads": 4, "num_key_value_heads": 2}
    Path("config.json").write_text(json.dumps(config | family | {"head_dim": 16}))
    bundle("--model", ".", "--seq", 1, "--kv-seq", 9, "--gpu", "l4", "-o", "model.bundle")
    code = """
        import attnc, attnc.torch as at, json, torch
        from attnc import _handles
        on_cpu = _handles._compile
        def on_both(graph, place, schedule):
            on_cpu(graph, (2, 2), schedule)  # the mock's L4
            return on_cpu(graph, place, schedule)
        _handles._compile = on_both
        q, k, v = (torch.ones(1, n, h, 16).bfloat16() for n, h in [(1, 4), (30, 2), (30, 2)])
        views = (x.transpose(1, 2) for x in (q, k, v))
        at.scaled_dot_product_attention(*views, is_causal=True, enable_gqa=True)
        at.flash_attn_func(q, k, v, causal=True)
        for lengths in 5, torch.tensor([5], dtype=torch.int32):
            at.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True)
        print(attnc.counters()["bundle_hit"].events)
    """
    assert python(code, **mock_gpu, **BARE, ATTNC_BUNDLE="model.bundle") == 4


def test_a_run_on_the_cpu_records_its_requests(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_RECORD", str(tmp_path / "list"))
    for length in 5, 6:
        q = torch.ones(1, 1, length, 8, dtype=torch.bfloat16, requires_grad=True)
        scaled_dot_product_attention(q, q.detach(), q.detach()).sum().backward()
    flash_attn_with_kvcache(*torch.ones(3, 1, 2, 1, 8, dtype=torch.bfloat16), cache_seqlens=2)
    forward, backward, decode = map(json.loads, (tmp_path / "list").read_text().splitlines())
    assert backward == forward | {"gradients": ["q"]} and forward["attention"]["return_lse"]
    assert decode["attention"]["key_layout"] == "cache"

    monkeypatch.setenv("ATTNC_RECORD", str(tmp_path / "missing/list"))
    with pytest.raises(attnc.InvalidArgumentError, match="ATTNC_RECORD: can't write"):
        scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 24, dtype=torch.bfloat16))


def test_wrong_arguments_are_refused(tmp_path):
    (tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:1000])
    for path, says in (tmp_path / "cut", "truncated"), (f"{SAMPLE}\0", "null character"):
        with pytest.raises(attnc.InvalidArgumentError, match=says):
            attnc.load_bundle(path)
    with pytest.raises(TypeError, match="callable"):
        attnc.set_callback("print")


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("llama.bundle").write_bytes(SAMPLE.read_bytes())
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    assert run(sys.executable, "-c", "\n".join(blocks)).startswith("bundle_load llama.bundle")


TRAINING = """
    import attnc, json, time, torch
    from attnc.torch import scaled_dot_product_attention
    shape = 1, 2, 2048, 64
    inputs = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for _ in "qkv"]
    torch.cuda.synchronize()
    start = time.perf_counter()
    attnc.load_bundle({path!r})
    attnc.never_compile()
    with torch.no_grad():
        scaled_dot_product_attention(*inputs, is_causal=True, return_lse=True)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    out = scaled_dot_product_attention(*inputs, is_causal=True)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    wanted = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True)
    got = out, *torch.autograd.grad(out, inputs, inputs[0].detach())
    wanted = wanted, *torch.autograd.grad(wanted, exact, exact[0].detach())
    error = max(((a - b).norm() / b.norm()).item() for a, b in zip(got, wanted))
    print(json.dumps([seconds, error, attnc.counters()["bundle_hit"].events]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("made", ["now", "by 0.1.0"])
def test_a_bundle_gives_its_first_result_at_once_without_nvrtc(made, bundle, capsys):
    if made == "now":
        bundle("--head-dim", 64, "--causal", "--seq", 4096, "--backward", "-o", "new.bundle")
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the sample is for Hopper")
    path = "new.bundle" if made == "now" else str(SAMPLE)
    seconds, error, hits = python(TRAINING.format(path=path), **BARE)
    with capsys.disabled():
        print(f"\nfrom loading a bundle made {made} to the first result: {seconds * 1e3:.1f} ms")
    assert error < 0.01 and hits == 2
    assert seconds < 0.05
