"""What `attnc explain` says of some flags, and calls of the very kernels that it speaks of."""

import json
import math
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc import Parameter, compile_graph
from benchmarks import BUILD_DIR
from benchmarks.clock import round_robin

COLD_BYTES = 150e6  # several times an L2 cache


def command(name: str, flags: str) -> dict[str, Any]:
    """The JSON report of one of attnc's commands."""
    words = [str(BUILD_DIR / "bin/attnc"), name, "--json", *flags.split()]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"attnc {name} {flags} failed: {result.stderr.strip()}")
    report: dict[str, Any] = json.loads(result.stdout)["graphs"][0]
    return report


class Explained(NamedTuple):
    graph: str
    sizes: dict[str, int]
    seconds: float
    forward: "Explained | None"  # of a backward pass, whose outputs that takes

    def inputs(self, device: str) -> dict[str, Tensor]:
        """Random, but every request fills its cache, as `attnc explain` takes it to."""
        known: dict[str, Tensor] = {}
        if self.forward:
            known = self.forward.inputs(device)
            forward = compile_graph(self.forward.graph, device=device)
            outputs = [p.name for p in forward.parameters if p.role == "output"]
            known |= dict(zip(outputs, forward(**known), strict=True))
        parameters = compile_graph(self.graph, device=device).parameters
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
        compiled, inputs = compile_graph(self.graph, device=device), self.inputs(device)
        count = math.ceil(cold_bytes / sum(x.nbytes for x in inputs.values()))
        copies = [{name: x.clone() for name, x in inputs.items()} for _ in range(count - 1)]
        return round_robin(partial(compiled, **x) for x in (inputs, *copies))


def _shape(parameter: Parameter, sizes: dict[str, int]) -> list[int]:
    return [factor * (sizes[symbol] if symbol else 1) for factor, symbol in parameter.shape]


def _random(parameter: Parameter, shape: list[int], device: str) -> Tensor:
    if parameter.name == "slopes":
        return torch.exp2(-8 * torch.arange(1, shape[0] + 1, device=device) / shape[0])
    values = torch.randn(shape, dtype=torch.bfloat16, device=device)
    return values.to(getattr(torch, parameter.dtype))


def explain(flags: str) -> Explained:
    """This also leaves the kernels in the cache."""
    report = command("explain", flags)
    graph = "\n".join(line[1:] for line in report["passes"][0]["lines"])
    forward = explain(flags.replace("--backward", "")) if "--backward" in flags else None
    return Explained(graph, report["sizes"], report["predicted_seconds"], forward)
