"""Runs tests on the interpreter and on each GPU target, and splits them among processes."""

import os
import zlib
from pathlib import Path

import pytest
import torch

from attnc import _handles
from attnc.torch import _merge

# Inductor's probing of the CPU takes most of its time, and a process can't change its mind.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"

FAMILIES = ("h100", "a100")
OTHER_TARGETS = ("l4", "a10", "l40s", "rtx3090", "rtx4090", "h200", "b200", "rtx5090")
SHARED_KIB = {"h100": 227, "h200": 227, "b200": 227, "a100": 163}


def on_gpu(*names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


def pytest_collection_modifyitems(config, items):
    """ATTNC_TEST_SHARD=I/N keeps the I-th of N parts of this folder's tests, counting from 0."""
    index, count = map(int, os.environ.get("ATTNC_TEST_SHARD", "0/1").split("/"))
    others = [
        item
        for item in items
        if item.path.parent == Path(__file__).parent
        and zlib.crc32(item.nodeid.encode()) % count != index
    ]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def fresh_state():
    """The package reads ATTNC_GPU when it compiles, so no test may keep another's kernels."""
    torch.manual_seed(0)
    _handles.forget_kernels()
    _merge._launcher.cache_clear()
    _handles.compile_merge.cache_clear()


def select(request, monkeypatch):
    target = request.param
    if target == "cpu":
        monkeypatch.delenv("ATTNC_GPU", raising=False)
        return "cpu"
    monkeypatch.setenv("ATTNC_GPU", target)
    if request.config.simulator:
        request.config.simulator.take_cpu_tensors(monkeypatch)
        return "cpu"
    present = torch.cuda.get_device_properties(0)
    if target in ("h100", "h200") and present.major != 9:
        pytest.skip(f"needs a Hopper GPU to stand in for {target}")
    if SHARED_KIB.get(target, 99) * 1024 > present.shared_memory_per_block_optin:
        pytest.skip(f"needs a GPU with the shared memory of {target}")
    return "cuda"


@pytest.fixture(params=["cpu", *on_gpu(*FAMILIES)])
def device(request, monkeypatch):
    """The interpreter, and each instruction family."""
    return select(request, monkeypatch)


@pytest.fixture(params=on_gpu(*FAMILIES))
def cuda(request, monkeypatch):
    return select(request, monkeypatch)


@pytest.fixture(params=on_gpu("l4"))
def small_gpu(request, monkeypatch):
    """The least shared memory of any target."""
    return select(request, monkeypatch)


@pytest.fixture(params=on_gpu(*OTHER_TARGETS))
def other_gpu(request, monkeypatch):
    return select(request, monkeypatch)


GROUPS = [("cpu", 2), ("cpu", 4)]
GROUPS += [pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (2, 4)]


@pytest.fixture(scope="module", params=GROUPS, ids=lambda group: f"{group[0]}{group[1]}")
def ranks(request, tmp_path_factory):
    from ranks import Ranks  # it imports torch.distributed

    device, count = request.param
    group = Ranks(count, device, tmp_path_factory)
    yield group
    group.stop()
