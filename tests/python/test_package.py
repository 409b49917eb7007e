"""The package and the examples, each in a process of its own."""

import os
import re
import shutil
import subprocess
import sys

import pytest


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_copied_build_imports_without_torch(build_dir, tmp_path):
    shutil.copytree(build_dir / "python", tmp_path / "python")
    code = "import attnc, sys; print(attnc.__version__, 'torch' in sys.modules)"
    without_library = run(sys.executable, "-c", code, PYTHONPATH=tmp_path / "python")
    assert "ImportError: can't load attnc's library" in without_library.stderr

    (tmp_path / "lib").mkdir()
    shutil.copy(build_dir / "lib" / "libattnc.so", tmp_path / "lib")
    result = run(sys.executable, "-c", code, PYTHONPATH=tmp_path / "python")
    assert re.fullmatch(r"\d+\.\d+\.\d+ False\n", result.stdout), result.stderr


@pytest.mark.gpu
def test_a_cache_that_is_not_writable_is_one_warning(tmp_path):
    (tmp_path / "file").touch()
    code = """if True:
        import torch, attnc.torch
        x = torch.ones(1, 1, 8, 8, dtype=torch.bfloat16, device="cuda")
        print(all(attnc.torch.scaled_dot_product_attention(x, x, x).equal(x) for _ in range(2)))
    """
    result = run(sys.executable, "-c", code, ATTNC_CACHE_DIR=tmp_path / "file" / "cache")
    assert result.stdout == "True\n", result.stderr
    assert result.stderr.count("RuntimeWarning: attnc: the cache isn't writable") == 1


@pytest.mark.parametrize("place", ["interpreter", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_the_embedding_example(build_dir, place):
    hidden = {} if place == "GPU" else {"CUDA_VISIBLE_DEVICES": ""}
    result = run(build_dir / "bin" / "attnc-embed", **hidden)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"on the {place}:" in result.stdout


@pytest.mark.gpu
def test_the_launch_timer_runs(build_dir):
    result = run(build_dir / "bin" / "attnc-launch-time")
    assert result.stdout.count("median") == 2, result.stderr
