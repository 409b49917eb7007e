import os
import re
import subprocess

import pytest


class Cli:
    """Runs `attnc` in the test's own folder."""

    def __init__(self, program):
        self.program = program

    def start(self, *args, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.run([self.program, *map(str, args)], timeout=120, **options)

    def __call__(self, *args, **options):
        result = self.start(*args, **options)
        assert result.returncode == 0, result.stderr
        return result

    def refuses(self, *args, says, status=1, **options):
        """A clean refusal, whose message matches each pattern in `says`."""
        result = self.start(*args, **options)
        assert result.returncode == status, result.stderr
        assert not result.stdout
        assert "error" in result.stderr
        for pattern in [says] if isinstance(says, str) else says:
            assert re.search(pattern, result.stderr), result.stderr
        return result


@pytest.fixture
def cli(build_dir, tmp_path, monkeypatch):
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ATTNC_GPU", raising=False)
    return Cli(build_dir / "bin/attnc")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def no_nvrtc(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNC_NVRTC", str(tmp_path / "nothing"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def mock_driver(build_dir, monkeypatch):
    """The folder of a driver that runs nothing, which the command then finds first."""
    folder = build_dir / "tests/mock"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("needs the mock driver, which is built with the C++ tests")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("MOCK_KERNEL_MICROSECONDS", "1000")
    return folder
