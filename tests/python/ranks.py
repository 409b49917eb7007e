"""A group of processes over gloo, which starts once and runs one test function after another."""

import contextlib
import datetime
import functools
import importlib
import inspect
import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

PATIENCE = 240  # seconds for one test, in which a GPU's ranks compile its kernels
SLOW_IMPORTS = ["pytest", "torch._dynamo", "torch.distributed.tensor"]


class Ranks:
    def __init__(self, count, device, folders):
        self.count, self.device, self._folders = count, device, folders
        self._processes, self._pipes = [], []

    def _start(self):
        """Ranks on the CPU share one import of PyTorch. CUDA may not survive a fork."""
        context = multiprocessing.get_context("forkserver" if self.device == "cpu" else "spawn")
        context.set_forkserver_preload(SLOW_IMPORTS)
        store = self._folders.mktemp("ranks") / "store"
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, self.count, store, self.device
            process = context.Process(target=serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def _first_failure(self):
        waiting = list(self._pipes)
        while waiting:
            ready = wait(waiting, PATIENCE)
            if not ready:
                return f"the ranks {list(map(self._pipes.index, waiting))} hang"
            try:
                failure = ready[0].recv()
            except (EOFError, ConnectionError):
                failure = "the process died"
            if failure:
                return f"rank {self._pipes.index(ready[0])}: {failure}"
            waiting.remove(ready[0])
        return None

    def run(self, function, **arguments):
        """A failure may leave some ranks waiting, so the next test gets new ones."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        if failure := self._first_failure():
            self.stop()
            pytest.fail(failure, pytrace=False)


def on_ranks(function):
    """Makes a test of function(device, *parameters), which each of the `ranks` runs."""

    @functools.wraps(function)
    def test(ranks, **parameters):
        ranks.run(function, **parameters)

    signature = inspect.signature(function)
    first, *others = signature.parameters.values()
    test.__signature__ = signature.replace(parameters=[first.replace(name="ranks"), *others])
    return test


def through_host(collective, tensor, *arguments):
    result = collective(tensor.cpu().contiguous(), *arguments)
    return torch.ops._c10d_functional.wait_tensor(result).to(tensor.device)


def stage_collectives():
    """NCCL refuses ranks that share a GPU, and gloo has not all of DTensor's collectives on one."""
    for space, names in {
        "_c10d_functional": ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
        "_dtensor": ("shard_dim_alltoall",),
    }.items():
        for name in names:
            collective = getattr(getattr(torch.ops, space), name)
            torch.library.impl(
                f"{space}::{name}", "cuda", functools.partial(through_host, collective)
            )


def serve(pipe, rank, count, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.pop("ATTNC_GPU", None)
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=count, rank=rank)
    if device == "cuda":
        torch.zeros(1, device=device)  # or a DeviceMesh would choose a GPU by the rank
        stage_collectives()
    with contextlib.suppress(EOFError):
        while True:
            module, name, arguments = pipe.recv()
            torch.manual_seed(0)
            try:
                getattr(importlib.import_module(module), name).__wrapped__(device, **arguments)
            except BaseException:  # pytest's failures are no Exceptions
                pipe.send(traceback.format_exc())
            else:
                pipe.send(None)
