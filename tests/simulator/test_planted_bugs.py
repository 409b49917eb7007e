"""The simulator catches what NVRTC accepts, and says what it is."""

import re
import subprocess
import sys

import pytest

SMALL = "--device=cuda", "--causal", "--heads=2", "--seq=600", "--head-dim=64", "--block-m=128"
WRONG = "check FAILED"

BUGS = {
    "no swizzle": ("a100", "(unit ^ swizzle) * 16 => unit * 16", WRONG),
    "a descriptor's step": ("h100", "k % 4 * 32 : k * 16 * 128 => k % 4 * 32 : k * 8 * 128", WRONG),
    "a barrier that counts too many": (
        "h100",
        '"n"(Readers * kRoleWarps) => "n"(Readers * kRoleWarps + 1)',
        r"deadlock.*\(producer\): waiting for the mbarrier.*lacks 1 of.*Port.acquire\(\)"
        r".*\(consumer\): waiting for the mbarrier.*Port.await\(\)",
    ),
    "a barrier that counts too few": (
        "h100",
        '"n"(Readers * kRoleWarps) => "n"(1)',
        "deadlock|is awaited",
    ),
    "a lax wait for copies": (
        "a100",
        '"n"(Leaving) => "n"(Leaving + 1)',
        "used before a copy into it is awaited",
    ),
    "a lax wait for matmuls": (
        "h100",
        '"n"(Leaving) => "n"(Leaving + 1)',
        r"a product is used before it is awaited.*\(consumer\).*waitFor",
    ),
    "no wait for the keys": (
        "h100",
        "advance(reading, full(reading.slot)) => reading.slot",
        "is awaited|deadlock|outside",
    ),
    "no wait for a free slot": (
        "h100",
        "return advance(writing, empty(writing.slot)); => return writing.slot++ % Depth;",
        "is awaited|deadlock",
    ),
    "no barrier among the warps": ("a100", "__syncthreads(); => ", "is awaited"),
    "no wait for a store": (
        "h100",
        "cp.async.bulk.wait_group.read 0 => cp.async.bulk.wait_group.read 9",
        "a store",
    ),
    "a read past shared memory": (
        "a100",
        "INLINE Matrix view(Slot slot) const { return {addressOf(slot)}; } => "
        "INLINE Matrix view(Slot slot) const { return {addressOf(slot) + 1048576}; }",
        "outside the .* of shared memory",
    ),
    "a store past the last row": (
        "a100",
        "return row < sizes[2]; => return true;",
        "outside every tensor",
    ),
    "a mask that is off by one": ("h100", "(c) >= own) => (c) > own)", WRONG),
    "an unknown instruction": (
        "h100",
        "ex2.approx.ftz => ex2.exact",
        "ex2.exact.f32 isn't modelled",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_caught(attnc, bug):
    gpu, edit, says = BUGS[bug]
    report = attnc("run", *SMALL, "--check", "--gpu", gpu, fails=True, SIMULATOR_EDIT=edit)
    assert re.search(says, report, re.DOTALL), report


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_the_kernel_is_right_without_them(attnc, gpu):
    assert "check passed" in attnc("run", *SMALL, "--check", "--gpu", gpu)


def test_the_switch_runs_a_gpu_test_of_the_python_package(pytestconfig, monkeypatch):
    test = "tests/python/test_accuracy.py::test_a_head_that_reads_one_late_key[h100-19]"
    command = sys.executable, "-m", "pytest", "--simulate", "-p", "no:cacheprovider", test
    options = {"cwd": pytestconfig.rootpath, "capture_output": True, "text": True}
    assert "1 passed" in subprocess.run(command, **options).stdout
    monkeypatch.setenv("SIMULATOR_EDIT", BUGS["a lax wait for matmuls"][1])
    assert "before it is awaited" in subprocess.run(command, **options).stdout
