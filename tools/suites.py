"""The benchmark's variants and whole layers, each with its rivals and its right result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from measuring import Call, peer, random_heads
from torch import Tensor

BATCH, HEADS, DIM = 2, 16, 128
MOD_LENGTH, LAYER_LENGTH = 8192, 4096

Mod = Callable[..., Tensor]


class Problem(NamedTuple):
    calls: dict[str, Call]  # `cudnn` and `plain` run causal attention of the same size
    wanted: Callable[[int, int], Tensor]  # the output for one batch and head
    flops: float


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def _mods(device: str) -> dict[str, tuple[Mod | None, Mod | None]]:
    """Each variant's score function and mask."""
    rng, blocks = torch.Generator().manual_seed(1), MOD_LENGTH // 128
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1) / HEADS).to(device)
    table = torch.randn(HEADS, 257, generator=rng).to(device)
    prefix = torch.tensor([MOD_LENGTH // 8 + 5, MOD_LENGTH // 3], device=device)
    document = (torch.rand(BATCH, MOD_LENGTH, generator=rng) < 1e-3).cumsum(1).int().to(device)
    drawn = torch.rand(HEADS, blocks, blocks, generator=rng) < 0.32
    kept = (drawn | torch.eye(blocks, dtype=torch.bool)).to(device)
    return {
        "causal": (None, _causal),
        "window": (None, lambda b, h, i, j: (j <= i) & (i - j < 1024)),
        "window-and-first": (None, lambda b, h, i, j: (j <= i) & ((i - j < 1024) | (j < 4))),
        "prefix-lm": (None, lambda b, h, i, j: (j <= i) | (j < prefix[b])),
        "documents": (None, lambda b, h, i, j: (j <= i) & (document[b, i] == document[b, j])),
        "neighbourhood-2d": (
            None,
            lambda b, h, i, j: ((i // 64 - j // 64).abs() <= 8) & ((i % 64 - j % 64).abs() <= 8),
        ),
        "block-table": (None, lambda b, h, i, j: kept[h, i // 128, j // 128]),
        "alibi": (lambda s, b, h, i, j: s + slopes[h] * (j - i), _causal),
        "softcap": (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), _causal),
        "relative-bias": (lambda s, b, h, i, j: s + table[h, (j - i).clamp(-128, 128) + 128], None),
    }


class Mods:
    """One variant's score function and mask."""

    def __init__(self, name: str, device: str = "cuda") -> None:
        self.name, self.device = name, device
        self.score, self.mask = _mods(device)[name]
        self._index = torch.arange(MOD_LENGTH, device=device)

    def _indices(self, b: int, h: int) -> tuple[Tensor, ...]:
        return self._index[b], self._index[h], self._index[:, None], self._index[None, :]

    def apply(self, s: Tensor, b: int, h: int) -> Tensor:
        """To the scaled scores of one batch and head."""
        s = self.score(s, *self._indices(b, h)) if self.score else s
        return s.masked_fill(~self.mask(*self._indices(b, h)), -math.inf) if self.mask else s

    def flops(self) -> float:
        """Of the visible scores."""
        if (mask := self.mask) is None:
            return 4 * DIM * MOD_LENGTH**2 * BATCH * HEADS
        each = (mask(*self._indices(b, h)) for b in range(BATCH) for h in range(HEADS))
        return 4 * DIM * sum(int(visible.sum()) for visible in each)

    def compiled_flex(self) -> Mod:
        """FlexAttention's block mask is built here, outside the timing."""
        from torch.nn.attention import flex_attention as flex

        torch._dynamo.reset()
        batches = BATCH if self.name in ("prefix-lm", "documents") else None
        sizes = batches, HEADS if self.name == "block-table" else None, MOD_LENGTH, MOD_LENGTH
        blocks = flex.create_block_mask(self.mask, *sizes, self.device) if self.mask else None
        compiled: Callable[..., Any] = torch.compile(flex.flex_attention, dynamic=False)
        return partial(compiled, score_mod=self.score, block_mask=blocks)


def variant(name: str, peers: list[str], device: str = "cuda") -> Problem:
    from attnc.torch import flex_attention, scaled_dot_product_attention

    mods = Mods(name, device)
    q, k, v = (random_heads(BATCH, HEADS, MOD_LENGTH, DIM, device) for _ in range(3))

    def wanted(b: int, h: int) -> Tensor:
        s = q[b, h].double() @ k[b, h].double().T / math.sqrt(DIM)
        return mods.apply(s, b, h).softmax(-1) @ v[b, h].double()

    calls: dict[str, Call] = {
        "attnc": partial(flex_attention, q, k, v, mods.score, mask_mod=mods.mask)
    }
    if "flex" in peers:
        calls["flex"] = partial(mods.compiled_flex(), q, k, v)
    if name == "causal":
        calls["plain"] = partial(scaled_dot_product_attention, q, k, v, is_causal=True)
    return Problem(calls, wanted, mods.flops())


def _scores(q: Tensor, k: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(i > i[:, None], -math.inf)


def textbook(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, k).softmax(-1) @ v


def spelled_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    s = _scores(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)) @ v


def rotary(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q, k = (
        x * cos + torch.cat((-x[..., DIM // 2 :], x[..., : DIM // 2]), -1) * sin for x in (q, k)
    )
    return textbook(q, k, v)


def normed_and_gated(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    q, k = (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) for x in (q, k))
    return textbook(q, k, v) * gate.sigmoid()


def sinks(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
    s = _scores(q, k)
    return torch.cat((s, sink.expand(*s.shape[:-1], 1)), -1).softmax(-1)[..., :-1] @ v


def sigmoid(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (_scores(q, k) - 8).sigmoid() @ v


def differential(q: Tensor, k: Tensor, v: Tensor, q2: Tensor, k2: Tensor) -> Tensor:
    return (_scores(q, k).softmax(-1) - 0.3 * _scores(q2, k2).softmax(-1)) @ v


def layer(function: Mod, peers: list[str], device: str = "cuda") -> Problem:
    from attnc.torch import fuse, scaled_dot_product_attention

    count = {"normed_and_gated": 4, "differential": 5}.get(function.__name__, 3)
    inputs = [random_heads(BATCH, HEADS, LAYER_LENGTH, DIM, device) for _ in range(count)]
    q, k, v = inputs[:3]
    if function is rotary:
        rates = 1e4 ** -torch.linspace(0, 1, DIM // 2)
        angles = (torch.arange(LAYER_LENGTH)[:, None] * rates).repeat(1, 1, 1, 2)
        inputs += [angles.cos().to(q), angles.sin().to(q)]
    if function is sinks:
        inputs.append((torch.randn(1, HEADS, 1, 1) + 5).to(q))
    passes = 2 if function is differential else 1

    def wanted(b: int, h: int) -> Tensor:
        return function(*(x.expand(BATCH, HEADS, -1, -1)[b, h].double() for x in inputs))

    calls: dict[str, Call] = {"attnc": partial(fuse(function), *inputs)}
    if "cudnn" in peers:
        calls["cudnn"] = lambda: [peer("cudnn", q, k, v, True) for _ in range(passes)][-1]
    if function in (textbook, spelled_out):
        calls["plain"] = partial(scaled_dot_product_attention, q, k, v, is_causal=True)
    return Problem(calls, wanted, 2 * BATCH * HEADS * LAYER_LENGTH**2 * DIM * passes)


_LAYERS: tuple[Mod, ...] = (
    *(textbook, spelled_out, rotary, normed_and_gated),
    *(sinks, sigmoid, differential),
)
SUITES: dict[str, dict[str, Callable[..., Problem]]] = {
    "variants": {name: partial(variant, name) for name in _mods("cpu")},
    "graphs": {f.__name__.replace("_", "-"): partial(layer, f) for f in _LAYERS},
}
