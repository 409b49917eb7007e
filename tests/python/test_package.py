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


def test_public_names_load_on_first_use():
    code = """if True:
        import attnc, sys
        print(sorted(name for name in sys.modules if name.startswith("attnc.")))
        assert all(getattr(attnc, name) and name in dir(attnc) for name in attnc.__all__)
        print(hasattr(attnc, "nothing"), {"numpy", "torch"} & set(sys.modules))
    """
    result = run(sys.executable, "-c", code)
    assert result.stdout.endswith("\nFalse set()\n"), result.stderr
    assert "_arrays" not in result.stdout


def test_the_command_passes_on_arguments_status_and_nvrtcs_folders(build_dir, tmp_path):
    shutil.copytree(build_dir / "python", tmp_path / "python")
    shutil.copytree(build_dir / "lib", tmp_path / "lib", ignore=shutil.ignore_patterns("nvrtc"))
    folders = [tmp_path / "python/nvidia" / name / "lib" for name in ("cu13", "cuda_nvrtc")]
    for folder in [*folders, tmp_path / "bin"]:
        folder.mkdir(parents=True)
    command = [sys.executable, "-S", "-m", "attnc", "a b"]
    variables = {"PYTHONPATH": tmp_path / "python", "LD_LIBRARY_PATH": tmp_path}
    assert "error: can't start" in run(*command, **variables).stderr

    (tmp_path / "bin/attnc").write_text('#!/bin/sh\necho "$1:$LD_LIBRARY_PATH"\nexit 3\n')
    (tmp_path / "bin/attnc").chmod(0o755)
    result = run(*command, **variables)
    assert result.stdout.strip().split(":") == ["a b", *map(str, [tmp_path, *folders])]
    assert result.returncode == 3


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
