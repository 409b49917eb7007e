"""A training step: its speed on plain attention and on variants, and its memory at 128k tokens."""

import math
from collections.abc import Callable
from functools import partial

import suites
import torch
from measuring import errors, peer, race, random_heads
from tables import Figures, summarize, tabulate
from torch import Tensor

Attend = Callable[..., Tensor]

TOLERANCE = 6e-3
PLAIN = {
    f"d{dim}-s{seq}-{'causal' if causal else 'full'}": (
        (16384 // seq, 2048 // dim, 2048 // dim, seq, dim, causal)
    )
    for dim in (64, 128, 256)
    for seq in (2048, 8192)
    for causal in (False, True)
} | {"llama3-8b-8k": (1, 32, 8, 8192, 128, True)}
VARIANTS = ("window", "documents", "alibi", "softcap")


class Step:
    def __init__(self, batch: int, heads: int, kv_heads: int, seq: int, dim: int) -> None:
        self.inputs = [
            random_heads(batch, n, seq, dim).requires_grad_() for n in (heads, kv_heads, kv_heads)
        ]
        self.upstream = random_heads(batch, heads, seq, dim)

    def __call__(self, attend: Attend) -> tuple[Tensor, ...]:
        return torch.autograd.grad(attend(*self.inputs), self.inputs, self.upstream)

    def is_right(self, gradients: tuple[Tensor, ...], adjust: Attend) -> bool:
        """Checks the last batch's last group of heads. `adjust` masks and modifies its scores."""
        group = self.inputs[0].shape[1] // self.inputs[1].shape[1]
        last = [(-1, slice(-n, None)) for n in (group, 1, 1)]
        q, k, v = (
            x[at].detach().float().requires_grad_() for x, at in zip(self.inputs, last, strict=True)
        )
        out = adjust(q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        wanted = torch.autograd.grad(out, (q, k, v), self.upstream[last[0]].float())
        return all(
            errors(got[at], right.double())[0] <= TOLERANCE
            for got, at, right in zip(gradients, last, wanted, strict=True)
        )

    def rates(
        self, contenders: dict[str, Attend], adjust: Attend, flops: float
    ) -> dict[str, float]:
        """TFLOP/s, counting 3.5 times the forward's `flops`. attnc's are NaN if they are wrong."""
        calls = {name: partial(self, x) for name, x in contenders.items()}
        return {
            name: 3.5 * flops / seconds / 1e12
            if name not in ("attnc", "deterministic")
            or self.is_right(self(contenders[name]), adjust)
            else math.nan
            for name, seconds in race(calls).items()
        }

    def extra_mebibytes(self, attend: Attend, before: int) -> float:
        """The peak beyond the gradients and the `before` bytes that hold the inputs."""
        torch.cuda.reset_peak_memory_stats()
        gradients = sum(x.nbytes for x in self(attend))
        return (torch.cuda.max_memory_allocated() - before - gradients) / 2**20


def _contenders(causal: bool, peers: list[str]) -> dict[str, Attend]:
    from attnc.torch import scaled_dot_product_attention

    ours = partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    theirs: dict[str, Attend] = {name: partial(peer, name, causal=causal) for name in peers}
    return {"attnc": ours, "deterministic": partial(ours, deterministic=True)} | theirs


def _plain(label: str, peers: list[str]) -> dict[str, float]:
    batch, heads, kv_heads, seq, dim, causal = PLAIN[label]
    hidden = torch.ones(seq, seq, dtype=torch.bool, device="cuda").triu(1) & causal
    return Step(batch, heads, kv_heads, seq, dim).rates(
        _contenders(causal, peers),
        lambda s: s.masked_fill(hidden, -math.inf),
        4 * batch * heads * seq**2 * dim / (2 if causal else 1),
    )


def _variant(name: str, peers: list[str]) -> dict[str, float]:
    from attnc.torch import flex_attention

    mods = suites.Mods(name)
    contenders: dict[str, Attend] = {
        "attnc": partial(flex_attention, score_mod=mods.score, mask_mod=mods.mask)
    }
    if "flex" in peers:
        contenders["flex"] = mods.compiled_flex()
    return Step(suites.BATCH, suites.HEADS, suites.HEADS, suites.MOD_LENGTH, suites.DIM).rates(
        contenders, lambda s: mods.apply(s, suites.BATCH - 1, suites.HEADS - 1), mods.flops()
    )


def _memory(peers: list[str]) -> dict[str, float]:
    step = Step(1, 32, 8, 128 * 1024, 128)
    before = torch.cuda.memory_allocated()  # once: a step's gradients may be freed a moment late
    return {name: step.extra_mebibytes(x, before) for name, x in _contenders(True, peers).items()}


def plain(patterns: list[str], peers: list[str]) -> Figures:
    names = ["attnc", "deterministic", *peers]
    figures = tabulate({x: partial(_plain, x, peers) for x in PLAIN}, patterns, names)
    for name in names[1:]:
        summarize(figures, "attnc", name)
    return figures


def variants(patterns: list[str], peers: list[str]) -> Figures:
    figures = tabulate(
        {x: partial(_variant, x, peers) for x in VARIANTS}, patterns, ["attnc", *peers]
    )
    summarize(figures, "attnc", "flex")
    return figures


def memory(patterns: list[str], peers: list[str]) -> Figures:
    names = ["attnc", "deterministic", *peers]
    return tabulate({"llama3-8b-128k": partial(_memory, peers)}, patterns, names, unit="MiB")


MODES = {"training": plain, "variants-training": variants, "training-memory": memory}
