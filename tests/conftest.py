"""What all pytest tests share: the build folder, a private cache and the `gpu` marker."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import pytest
from switch import Simulator

ROOT = Path(__file__).resolve().parent.parent
BUILD_DIR = Path(os.environ.get("ATTNC_BUILD_DIR") or ROOT / "build").resolve()

# Child processes find the same build as the tests do.
os.environ["ATTNC_BUILD_DIR"] = str(BUILD_DIR)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(BUILD_DIR / "python"), os.environ.get("PYTHONPATH")])
)
sys.path.insert(0, str(BUILD_DIR / "python"))


@functools.cache
def has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return (
        driver.cuInit(0) == 0
        and driver.cuDeviceGetCount(ctypes.byref(count)) == 0
        and count.value > 0
    )


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="stop if there is no GPU, instead of skipping"
    )
    parser.addoption(
        "--simulate", action="store_true", help="run the GPU tests' kernels on the simulator"
    )


def pytest_configure(config):
    config.simulator = Simulator(BUILD_DIR) if config.getoption("--simulate") else None
    if config.getoption("--require-gpu") and not has_gpu():
        raise pytest.UsageError("no NVIDIA GPU or driver here; `attnc doctor` says what to do")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def simulator(request, monkeypatch):
    """With --simulate, and else None."""
    if request.config.simulator:
        request.config.simulator.hide_torchs_cuda(monkeypatch)
    return request.config.simulator


@pytest.fixture(scope="session")
def build_dir():
    return BUILD_DIR


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("ATTNC_TUNING", raising=False)
        yield
