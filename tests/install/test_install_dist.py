"""What `tools/dev dist` made, run by glibc 2.28's loader with no library of this system."""

import json
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest

PYTHON = os.environ.get("ATTNC_TEST_OLDEST_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="`tools/dev test-dist` runs these")

GRAPH = ["--heads", 2, "--seq", 40, "--head-dim", 16, "--causal"]
USE_THE_PACKAGE = """
import json, os, sys
import attnc, numpy

values = numpy.ones((1, 1, 3, 8), "float16") * numpy.array([[2], [4], [12]], "float16")
attend = attnc.compile_attention(head_size=8, dtype="float16", causal=True, device="cpu")
report = {"means": attend(0 * values, 0 * values, values)[0, 0, :, 0].tolist()}
try:
    attnc.compile_attention(head_size=9999, dtype="float16", device="cpu")
except ValueError as error:
    report["refusal"] = str(error)
report["python"], report["glibc"] = sys.version_info[:2], os.confstr("CS_GNU_LIBC_VERSION")
report["libraries"] = [line.split()[-1] for line in open("/proc/self/maps") if ".so" in line]
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def sysroot(setting):
    return Path(setting("ATTNC_SYSROOT"), "x86_64-conda-linux-gnu/sysroot")


@pytest.fixture(scope="module")
def run_old(run, sysroot, tmp_path_factory):
    """Beside glibc there are only libgcc_s, and libstdc++ for NVRTC."""
    extra = tmp_path_factory.mktemp("gcc")
    for name in ("libgcc_s.so.1", "libstdc++.so.6"):
        (extra / name).symlink_to(Path(PYTHON).parents[1] / "lib" / name)
    loader = [sysroot / "lib64/ld-2.28.so", "--inhibit-cache"]
    loader += ["--library-path", f"{sysroot / 'lib64'}:{extra}"]
    return lambda *command, **rest: run(*loader, *command, LD_BIND_NOW=1, **rest)


@pytest.fixture(scope="module")
def wheel(build_dir, version):
    return build_dir / f"dist/attnc-{version}-py310-none-manylinux_2_28_x86_64.whl"


@pytest.fixture(scope="module")
def packages(run, wheel, tmp_path_factory):
    """As pip installs it for the oldest Python on the oldest system."""
    folder = tmp_path_factory.mktemp("packages")
    where = ["--platform", "manylinux_2_28_x86_64", "--python-version", "3.10", "--target", folder]
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", *where, wheel)
    return folder


@pytest.fixture(scope="module")
def prefix(run, build_dir, version, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    archive = build_dir / f"dist/attnc-{version}-linux-x86_64.tar.gz"
    run("tar", "-xf", archive, "-C", folder, "--strip-components=1")
    return folder


def test_auditwheel_finds_the_wheel_fit_for_its_tag(run, wheel):
    report = json.loads(run(sys.executable, "-m", "auditwheel", "show", "--json", wheel))
    assert int(re.fullmatch(r"manylinux_2_(\d+)_x86_64", report["overall_tag"])[1]) <= 28
    with zipfile.ZipFile(wheel) as archive:
        grafted = [name for name in archive.namelist() if ".libs/" in name]
    assert not grafted


def test_the_binaries_need_only_glibc_and_libgcc(run, packages, prefix, check_stands_alone):
    binaries = [prefix / name for name in ("bin/attnc", "bin/attnc-opt", "lib/libattnc.so")]
    for binary in [*binaries, packages / "attnc/bin/attnc", packages / "attnc/lib/libattnc.so"]:
        check_stands_alone(binary)
        assert "libstdc++" not in run("readelf", "--dynamic", binary)
        versions = run("readelf", "--version-info", binary)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions))) <= 28
        assert max(map(int, re.findall(r"GCC_(\d+)", versions))) <= 7  # as manylinux_2_28 has it


def test_the_wheel_computes_on_the_oldest_python_and_glibc(run_old, packages, sysroot):
    report = json.loads(run_old(PYTHON, "-c", USE_THE_PACKAGE, PYTHONPATH=packages))
    assert (report["python"], report["glibc"]) == ([3, 10], "glibc 2.28")
    assert report["means"] == [2, 3, 6]
    assert "9999" in report["refusal"]  # an exception was thrown and caught in the library
    assert str(packages / "attnc/lib/libattnc.so") in report["libraries"]
    ours = (packages, sysroot.resolve(), Path(PYTHON).parents[1].resolve())
    assert all(any(Path(name).is_relative_to(one) for one in ours) for name in report["libraries"])


@pytest.mark.parametrize("source", ["wheel", "archive"])
def test_the_command_runs_and_compiles(run_old, packages, prefix, build_dir, tmp_path, source):
    attnc = (packages / "attnc" if source == "wheel" else prefix) / "bin/attnc"
    run_old(attnc, "run", "--device", "cpu", *GRAPH, "--check")
    assert "--nonsense" in run_old(attnc, "emit", "--nonsense", fails=True)
    nvrtc = build_dir / "lib/nvrtc"  # where tools/dev found no toolkit
    variables = {"ATTNC_CACHE_DIR": tmp_path} | ({"ATTNC_NVRTC": nvrtc} if nvrtc.exists() else {})
    ptx = run_old(attnc, "emit", *GRAPH, "--gpu", "a100", "--format", "ptx", **variables)
    assert ".target sm_80" in ptx
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_attnc_opt_runs_a_pass(run_old, prefix, tmp_path):
    run_old(prefix / "bin/attnc", "graph", *GRAPH, "-o", tmp_path / "graph.mlir")
    assert "attn.attention" not in (tmp_path / "graph.mlir").read_text()
    fused = run_old(prefix / "bin/attnc-opt", "--fuse-attention", tmp_path / "graph.mlir")
    assert "attn.attention" in fused


def test_a_program_links_to_the_archive_there(
    run, run_old, root, prefix, setting, sysroot, tmp_path
):
    (gcc,) = sysroot.parents[1].glob("lib/gcc/*/*/libgcc.a")
    there = [f"--sysroot={sysroot}", f"-B{gcc.parent}", f"-L{gcc.parent}"]
    there += [f"-Wl,-rpath-link,{sysroot / 'lib64'}:{gcc.parent}"]
    attnc = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lattnc", f"-Wl,-rpath,{prefix}/lib"]
    program = tmp_path / "attend"
    run(setting("CMAKE_C_COMPILER"), root / "examples/attend.c", *there, *attnc, "-o", program)
    assert "are 2, 3 and 6" in run_old(program)
