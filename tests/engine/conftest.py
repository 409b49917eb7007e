"""Starts the real vLLM in this process, on the CPU, with attnc found as if pip had installed it.

vLLM changes PyTorch to run on the CPU, so no test of another folder may share the process.
"""

import gc
import importlib.util
import os
from pathlib import Path

import pytest
import tomllib
import torch

from attnc import _handles
from attnc.torch import _merge
from benchmarks.engine.starting import ENVIRONMENT, start_engine

# Before PyTorch looks for a GPU, and before Triton defines its first kernel.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

HERE = Path(__file__).parent
USUAL = {
    "attention_backend": "CUSTOM",
    "max_model_len": 320,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "block_size": 16,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.05,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}


@pytest.fixture(scope="session", autouse=True)
def vllm(tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.exit("these tests need vLLM; run `tools/dev test-vllm`", returncode=1)
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    groups = project["entry-points"] | {"vllm.platform_plugins": {"tests": "cpu_plugin:find"}}
    site = tmp_path_factory.mktemp("site")
    (info := site / "attnc-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: attnc\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in groups.items()
        )
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", f"{site}{os.pathsep}{HERE}", prepend=os.pathsep)
        patch.setenv("VLLM_LOGGING_LEVEL", os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"))
        for name, value in (ENVIRONMENT | {"VLLM_CACHE_ROOT": str(site / "cache")}).items():
            patch.setenv(name, value)
        yield importlib.import_module("vllm")


@pytest.fixture
def start(vllm, tmp_path, monkeypatch):
    """Gives the engine for a Transformers model."""
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.v1.attention import selector

    engines = []

    def start(model, **options):
        model.save_pretrained(tmp_path)
        engines.append(start_engine(tmp_path, **USUAL | options))
        return engines[-1]

    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # it would take half of a test's time
    selector._cached_get_attn_backend.cache_clear()
    yield start
    while engines:
        engines.pop().llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()
    torch.compiler.reset()


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that the library is asked for, from a start with none."""
    _handles.forget_kernels()
    _handles.compile_merge.cache_clear()
    _merge._launcher.cache_clear()
    kernels, original = [], _handles._compile
    monkeypatch.setattr(_handles, "_compile", lambda *x: kernels.append(x) or original(*x))
    return kernels
