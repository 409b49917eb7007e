"""Times a training step of GPT-2 under torch.compile, with attnc's back end and without it.

Its attention is written out by hand, or is PyTorch's scaled_dot_product_attention. Each block is
compiled, so that twelve cost one compile. Times are by the wall clock, so the host's work counts.
"""

import argparse
import copy
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import attnc.torch
from benchmarks.clock import ROUNDS
from benchmarks.tables import matching, tabulate

CASES = "written", "sdpa"
CONTENDERS = "attnc", "inductor"
STEPS = 3  # in a round
TOLERANCE = 0.05  # of each weight matrix's gradient, beside Inductor's


class Sizes(NamedTuple):
    layers: int
    heads: int
    width: int
    vocabulary: int


GPT2, TINY = Sizes(12, 12, 768, 50304), Sizes(2, 2, 32, 64)


class Block(nn.Module):
    def __init__(self, sizes: Sizes, is_written: bool) -> None:
        super().__init__()
        width = sizes.width
        self.heads, self.is_written = sizes.heads, is_written
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        grown = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *grown)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.is_written:
            visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
            scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
            attended = scores.masked_fill(~visible, -math.inf).softmax(-1) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, sizes: Sizes, tokens: int, is_written: bool) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(sizes.vocabulary, sizes.width) / 50)
        self.positions = nn.Parameter(torch.randn(tokens, sizes.width) / 50)
        self.blocks = nn.Sequential(*(Block(sizes, is_written) for _ in range(sizes.layers)))
        self.norm = nn.LayerNorm(sizes.width)

    def forward(self, ids: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16):
            x = self.blocks(F.embedding(ids[:, :-1], self.words) + self.positions)
            logits = F.linear(self.norm(x), self.words)
            return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def _compiled(model: Model, contender: str, rest: str) -> Any:
    own = copy.deepcopy(model)
    ours = {"backend": "attnc", "options": {"backend": rest, "strict": True}}
    for block in own.blocks:
        block.compile(fullgraph=True, **(ours if contender == "attnc" else {"backend": rest}))
    return own


def _seconds(step: Callable[[], None], device: torch.device) -> float:
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    wait()
    return (time.perf_counter() - began) / STEPS


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
    optimizer.zero_grad()
    model(ids).backward()
    optimizer.step()


def run_case(case: str, options: argparse.Namespace) -> dict[str, float]:
    """Tokens a second."""
    device, sizes = torch.device(options.device), TINY if options.tiny else GPT2
    with device:
        first = Model(sizes, options.tokens, case == "written")
        ids = torch.randint(sizes.vocabulary, (options.batch, options.tokens + 1))
    attnc.torch.compile_report(clear=True)
    models = {name: _compiled(first, name, options.rest) for name in CONTENDERS}
    for model in models.values():
        model(ids).backward()
    pairs = zip(*(model.parameters() for model in models.values()), strict=True)
    is_right = bool(attnc.torch.compile_report()) and all(
        (a.grad - b.grad).norm() <= TOLERANCE * b.grad.norm() for a, b in pairs if a.ndim > 1
    )
    steps = {
        name: functools.partial(_step, x, torch.optim.AdamW(x.parameters(), 1e-4, fused=True), ids)
        for name, x in models.items()
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for n in range(options.rounds + 1):  # the first warms up, and the order alternates
        for name in CONTENDERS[:: -1 if n % 2 else 1]:
            times[name].append(_seconds(steps[name], device))
    rates = {x: options.batch * options.tokens / statistics.median(times[x][1:]) for x in times}
    return rates if is_right else rates | {"attnc": math.nan}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", default=["*"], help=f"patterns: {', '.join(CASES)}")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try the command")
    parser.add_argument("--rest", default="inductor", help="the back end in Inductor's place")
    parser.add_argument("--device", default="cuda")


def run(options: argparse.Namespace) -> int:
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        options.error("there is no GPU; try the command with --device cpu --tiny --tokens 40")
    torch.manual_seed(0)
    measure = functools.partial(run_case, options=options)
    figures = tabulate(matching(CASES, options.cases), measure, CONTENDERS, "tokens/s")
    for case, row in figures.items():
        if row["attnc"] > 0:
            print(f"{case}: {row['attnc'] / row['inductor']:.3f}x plain torch.compile")
    return any(math.isnan(row["attnc"]) for row in figures.values())
