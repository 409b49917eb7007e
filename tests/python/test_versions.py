"""The frameworks' releases: those that are refused, and what differs among the others."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from attention_checks import randn

import attnc
import attnc.torch as at
from attnc._versions import OLDEST, VLLM, check_version

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("torch", "2.7.1+cu126"),
        ("torch", "1.13.1"),
        ("torch", "3.0.0a0+git1234567"),
        ("transformers", "4.57.6"),
        ("transformers", "5.3.0"),
        ("transformers", "6.0.0.dev0"),
    ],
)
def test_an_unsupported_release_is_refused_by_name(package, version, monkeypatch):
    monkeypatch.setattr(importlib.import_module(package), "__version__", version)
    monkeypatch.delitem(sys.modules, f"attnc.{package}", raising=False)
    with pytest.raises(ImportError) as raised:
        importlib.import_module(f"attnc.{package}")
    assert f"this is {version}; run pip install '{package}>=" in str(raised.value)


@pytest.mark.parametrize("version", ["2.8.0", "2.10.0a0+b558c98.nv25.11", "2.99.0.dev20300101+cpu"])
def test_a_vendors_or_nightly_build_is_taken(version):
    assert check_version("torch", version) is None


@pytest.mark.parametrize("package", OLDEST)
def test_the_range_is_stated_as_it_is_checked(package):
    major, minor = OLDEST[package]
    for name in "pyproject.toml", "docs/install.md":
        assert f"{package}>={major}.{minor},<{major + 1}" in (ROOT / name).read_text()


def test_ci_runs_the_oldest_pytorch():
    assert "torch_versions=({}.{}.".format(*OLDEST["torch"]) in (ROOT / "tools/dev").read_text()


def test_ci_runs_every_vllm_that_is_taken():
    tested = " ".join(f"{major}.{minor}.0" for major, minor in VLLM)
    assert f"vllm_versions=({tested})" in (ROOT / "tools/dev").read_text()


@pytest.mark.skipif(torch.__version__ >= "2.11", reason="this PyTorch can")
def test_an_older_pytorch_cannot_swap_its_flash_attention():
    with pytest.raises(attnc.UnsupportedError, match=r"upgrade to 2\.11"):
        at.use_as_flash_attention()


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_changes_under_torch_compile(dynamic):
    fused = at.fuse(lambda q, k, warmth: (q @ k.mT / warmth).softmax(-1) @ q)

    def attend(q, warmth):
        return fused(q, q * 2, warmth), at.flex_attention(q, q, q, lambda s, b, h, i, j: s / warmth)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    q = randn("cpu", 2, 3, 8, 32)
    for warmth in 8.0, 20.0, 50.0:
        torch.testing.assert_close(compiled(q, warmth), attend(q, warmth), atol=0.02, rtol=0.02)
