"""The shapes of plain attention, and the grid of them in the FlashAttention papers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from benchmarks.inputs import random_heads

T = TypeVar("T")

TOKENS, HIDDEN = 16384, 2048


@dataclass(frozen=True)
class Dense:
    batch: int
    heads: int
    kv_heads: int
    seq: int
    head_dim: int
    v_dim: int
    causal: bool

    def flops(self) -> float:
        """Of a forward pass."""
        scores = self.batch * self.heads * self.seq**2 / (2 if self.causal else 1)
        return 2 * scores * (self.head_dim + self.v_dim)

    def tensors(self, device: str) -> tuple[Tensor, Tensor, Tensor]:
        return (
            random_heads(self.batch, self.heads, self.seq, self.head_dim, device),
            random_heads(self.batch, self.kv_heads, self.seq, self.head_dim, device),
            random_heads(self.batch, self.kv_heads, self.seq, self.v_dim, device),
        )


def grid(kind: Callable[..., T], dims: Iterable[int], seqs: tuple[int, ...]) -> dict[str, T]:
    """`kind` takes the fields of a `Dense`."""
    return {
        f"d{dim}-s{seq}-{'causal' if causal else 'full'}": kind(
            TOKENS // seq, HIDDEN // dim, HIDDEN // dim, seq, dim, dim, causal
        )
        for dim in dims
        for seq in seqs
        for causal in (False, True)
    }
