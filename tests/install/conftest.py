"""These tests package the build folder as it is, and use the result away from the checkout."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
HINTS = ("PYTHONPATH", "LD_LIBRARY_PATH", "MLIR_DIR", "ATTNC_NVRTC", "ATTNC_GPU")


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def version():
    return re.search(r"project\(attnc VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]


@pytest.fixture(scope="session")
def run(build_dir, tmp_path_factory):
    """Runs a command that must succeed, or with `fails` must not, and returns what it printed."""
    if not (build_dir / "cmake_install.cmake").exists():
        pytest.skip("needs CMake's whole build folder, not a copy of its results")
    elsewhere = tmp_path_factory.mktemp("elsewhere")

    def run(*command, fails=False, **variables):
        environment = {name: value for name, value in os.environ.items() if name not in HINTS}
        result = subprocess.run(
            list(map(str, command)),
            cwd=elsewhere,
            env=environment | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert (result.returncode != 0) == fails, result.stdout
        return result.stdout

    return run


@pytest.fixture(scope="session")
def setting(run, build_dir):
    """The build folder's value of a CMake variable, or an empty string."""
    values = dict(re.findall(r"(?m)^(\w+):\w+=(.*)", (build_dir / "CMakeCache.txt").read_text()))
    return lambda name: values.get(name, "")


@pytest.fixture(scope="session")
def check_stands_alone(run):
    """A binary may need only the C and C++ runtimes, and may name no folder to search."""

    def check(binary):
        dynamic = run("readelf", "--dynamic", binary)
        needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([a-z_+]+)", dynamic))
        assert "c" in needed
        assert needed <= {"c", "m", "dl", "rt", "pthread", "stdc++", "gcc_s", "ld"}
        assert "RPATH" not in dynamic and "RUNPATH" not in dynamic

    return check
