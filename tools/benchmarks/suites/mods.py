"""The variants' masks and score functions, in FlexAttention's form."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

BATCH, HEADS, DIM = 2, 16, 128

Mod = Callable[..., Tensor]


class Mods(NamedTuple):
    score: Mod | None = None
    mask: Mod | None = None
    table: Tensor | None = None  # that FlashAttention-4's form reads
    flash: dict[str, Any] | None = None  # the same as FlashAttention's own options
    mask_batch: int | None = None  # where the mask differs by batch
    mask_heads: int | None = None

    def apply(self, s: Tensor, b: int, h: int) -> Tensor:
        """To the scaled scores of one batch and head."""
        at = _indices(b, h, s.shape[-1], s.device)
        s = self.score(s, *at) if self.score else s
        return s.masked_fill(~self.mask(*at), -math.inf) if self.mask else s

    def flops(self, seq: int, device: str) -> float:
        """Of the visible scores, in a forward pass."""
        if (mask := self.mask) is None:
            return 4 * DIM * seq**2 * BATCH * HEADS
        pairs = [(b, h) for b in range(self.mask_batch or 1) for h in range(self.mask_heads or 1)]
        visible = sum(int(mask(*_indices(b, h, seq, device)).sum()) for b, h in pairs)
        return 4 * DIM * visible * BATCH * HEADS / len(pairs)


def _indices(b: int, h: int, seq: int, device: torch.device | str) -> tuple[Tensor, ...]:
    index = torch.arange(seq, device=device)
    return index[b], index[h], index[:, None], index[None, :]


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def all_mods(seq: int, device: str) -> dict[str, Mods]:
    rng, blocks = torch.Generator().manual_seed(1), seq // 128
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1) / HEADS).to(device)
    bias = torch.randn(HEADS, 257, generator=rng).to(device)
    prefix = torch.tensor([seq // 8 + 5, seq // 3], device=device)
    document = (torch.rand(BATCH, seq, generator=rng) < 1e-3).cumsum(1).int().to(device)
    drawn = torch.rand(HEADS, blocks, blocks, generator=rng) < 0.32
    kept = (drawn | torch.eye(blocks, dtype=torch.bool)).to(device)
    return {
        "causal": Mods(mask=_causal, flash={"causal": True}),
        "window": Mods(
            mask=lambda b, h, i, j: (j <= i) & (i - j < 1024),
            flash={"causal": True, "window_size": (1023, 0)},
        ),
        "window-and-first": Mods(mask=lambda b, h, i, j: (j <= i) & ((i - j < 1024) | (j < 4))),
        "prefix-lm": Mods(
            mask=lambda b, h, i, j: (j <= i) | (j < prefix[b]), table=prefix.int(), mask_batch=BATCH
        ),
        "documents": Mods(
            mask=lambda b, h, i, j: (j <= i) & (document[b, i] == document[b, j]),
            table=document,
            mask_batch=BATCH,
        ),
        "neighbourhood-2d": Mods(
            mask=lambda b, h, i, j: (
                ((i // 64 - j // 64).abs() <= 8) & ((i % 64 - j % 64).abs() <= 8)
            )
        ),
        "block-table": Mods(mask=lambda b, h, i, j: kept[h, i // 128, j // 128], mask_heads=HEADS),
        "alibi": Mods(lambda s, b, h, i, j: s + slopes[h] * (j - i), _causal),
        "softcap": Mods(
            lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
            _causal,
            flash={"causal": True, "softcap": 30.0},
        ),
        "relative-bias": Mods(
            lambda s, b, h, i, j: s + bias[h, (j - i).clamp(-128, 128) + 128], table=bias
        ),
    }
