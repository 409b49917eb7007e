"""What `attnc explain` says of some flags, and calls of the very kernels that it speaks of."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc import CompiledGraph, Parameter, compile_graph
from benchmarks.clock import race, round_robin
from benchmarks.program import report_of, run_attnc

COLD_BYTES = 150e6  # several times an L2 cache
BURST_SECONDS, REST_SECONDS = 0.004, 0.03


class Explained(NamedTuple):
    graph: str
    sizes: dict[str, int]
    seconds: float
    schedule: str  # every field of each kernel's
    rivals: list[str]  # of the first kernel: the cheapest with each other size of block, in order
    forward: "Explained | None"  # of a backward pass, whose outputs that takes

    def with_fields(self, fields: str, gpu: str) -> "Explained":
        """The same graph, with these fields of its first kernel's schedule fixed."""
        report = report_of("explain", f"- --gpu {gpu} --schedule {fields};", self.graph)
        return _explained(report, self.forward)._replace(graph=self.graph)

    def precompile(self, gpu: str) -> None:
        """Leaves in the cache all that `call` would compile."""
        run_attnc(f"emit - --gpu {gpu} --schedule {self.schedule}", self.graph)
        if self.forward:
            self.forward.precompile(gpu)

    def _compiled(self, device: str) -> CompiledGraph:
        return compile_graph(self.graph, device=device, schedule=self.schedule)

    def inputs(self, device: str) -> dict[str, Tensor]:
        """Random, but every request fills its cache, as `attnc explain` takes it to."""
        known: dict[str, Tensor] = {}
        if self.forward:
            known = self.forward.inputs(device)
            forward = self.forward._compiled(device)
            outputs = [p.name for p in forward.parameters if p.role == "output"]
            known |= dict(zip(outputs, forward(**known), strict=True))
        parameters = self._compiled(device).parameters
        wanted = {p.name: p for p in parameters if p.role in ("input", "updated")}
        sizes = dict(self.sizes)
        if "page_table" in wanted:
            batch, pages = _shape(wanted["page_table"], sizes)
            (_, pool), _, (page_size, _), _ = wanted["k"].shape
            sizes[str(pool)] = batch * pages
            known["page_table"] = torch.randperm(batch * pages).view(batch, pages).int().to(device)
            known["key_lengths"] = torch.full([batch], pages * page_size).int().to(device)
        return {
            name: known[name] if name in known else _random(p, _shape(p, sizes), device)
            for name, p in wanted.items()
        }

    def call(self, device: str, cold_bytes: float = COLD_BYTES) -> Callable[[], Any]:
        """Calls rotate over copies of the inputs that fill `cold_bytes`, to miss the L2."""
        compiled, inputs = self._compiled(device), self.inputs(device)
        count = math.ceil(cold_bytes / sum(x.nbytes for x in inputs.values()))
        copies = [{name: x.clone() for name, x in inputs.items()} for _ in range(count - 1)]
        return round_robin(partial(compiled, **x) for x in (inputs, *copies))

    def measure(self) -> float:
        """Seconds, in short bursts after a rest, which keep the card below its power limit."""
        call = self.call("cuda")
        time.sleep(REST_SECONDS)
        return race({"": call}, BURST_SECONDS)[""]


def _shape(parameter: Parameter, sizes: dict[str, int]) -> list[int]:
    return [factor * (sizes[symbol] if symbol else 1) for factor, symbol in parameter.shape]


def _random(parameter: Parameter, shape: list[int], device: str) -> Tensor:
    if parameter.name == "slopes":
        return torch.exp2(-8 * torch.arange(1, shape[0] + 1, device=device) / shape[0])
    values = torch.randn(shape, dtype=torch.bfloat16, device=device)
    return values.to(getattr(torch, parameter.dtype))


def _explained(report: dict[str, Any], forward: Explained | None) -> Explained:
    graph = "\n".join(line[1:] for line in report["passes"][0]["lines"])
    schedule = ";".join(attention["schedule"] for attention in report["attentions"])
    _, *others = report["attentions"][0]["groups"]
    rivals = [group["best"] for group in others if group["cycles"] is not None]
    return Explained(graph, report["sizes"], report["predicted_seconds"], schedule, rivals, forward)


def explain(flags: str) -> Explained:
    """This also leaves the kernels in the cache."""
    forward = explain(flags.replace("--backward", "")) if "--backward" in flags else None
    return _explained(report_of("explain", flags), forward)
