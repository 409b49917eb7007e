"""Draws attention problems from a seed, as the flags of `attnc`."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

KV_HEADS = (1, 2, 4, 6, 8, 8, 12, 16, 20, 32)
GROUPS = (1, 1, 1, 2, 4, 4, 7, 8)
USUAL_SIZES = (64, 128, 128, 256)
HEAD_SIZES = (*USUAL_SIZES, *USUAL_SIZES, 72, 80, 96, 112, 160, 192)
MOST_HEADS, MOST_BATCH = 128, 256
LEAST_FLOPS, MOST_FLOPS = 4e9, 2e12  # of a forward pass with no mask
LEAST_CACHE_BYTES, MOST_CACHE_BYTES = 8e6, 2e9


class Shape(NamedTuple):
    kind: str
    flags: str


class _Drawer:
    def __init__(self, seed: str, most_elements: float) -> None:
        self._random, self._most_elements = random.Random(seed), most_elements

    def _between(self, least: float, most: float) -> float:
        """As likely in one octave as in another."""
        return math.exp(self._random.uniform(math.log(least), math.log(most)))

    def _length(self, least: int, most: int) -> int:
        """Half of them are multiples of 256."""
        step = self._random.choice((1, 256))
        return math.ceil(self._between(least, most) / step) * step

    def _heads(self) -> tuple[int, int]:
        while True:
            kv_heads, group = self._random.choice(KV_HEADS), self._random.choice(GROUPS)
            if kv_heads * group <= MOST_HEADS:
                return kv_heads * group, kv_heads

    def _sizes(self, head_sizes: tuple[int, ...], is_square: bool = True) -> str:
        size = self._random.choice(head_sizes)
        values = " --v-dim 128" if size == 192 else ""
        while True:
            (heads, kv_heads), seq = self._heads(), self._length(200, 16384)
            keys = seq if is_square else self._length(200, 16384)
            batch = round(self._between(LEAST_FLOPS, MOST_FLOPS) / (4 * heads * seq * keys * size))
            elements = batch * max(heads * seq, kv_heads * keys) * size
            if 1 <= batch <= MOST_BATCH and elements <= self._most_elements:
                return (
                    f"--batch {batch} --heads {heads} --kv-heads {kv_heads} --seq {seq} "
                    f"--kv-seq {keys} --head-dim {size}{values}"
                )

    def _mask(self, *, full: int, causal: int, window: int) -> str:
        """The arguments are odds."""
        masks = "", " --causal", f" --causal --window {self._length(128, 4096) - 1},0"
        return self._random.choices(masks, (full, causal, window))[0]

    def _score(self) -> str:
        return self._random.choice((" --softcap 30", " --alibi"))

    def dense(self) -> str:
        return self._sizes(HEAD_SIZES, is_square=self._random.random() < 0.7)

    def masked(self) -> str:
        return self._sizes(HEAD_SIZES) + self._mask(full=0, causal=3, window=2)

    def scored(self) -> str:
        return self._sizes(USUAL_SIZES) + self._mask(full=1, causal=2, window=1) + self._score()

    def fp8(self) -> str:
        return self._sizes(USUAL_SIZES) + self._mask(full=2, causal=2, window=1) + " --fp8"

    def decode(self) -> str:
        size, tokens = self._random.choice(USUAL_SIZES), self._random.choice((1, 1, 1, 2, 4))
        page = self._random.choice((16, 16, 64, 256))
        codes, width = self._random.choices((("bf16", 2), ("fp8", 1)), (3, 1))[0]
        while True:
            (heads, kv_heads), keys = self._heads(), self._length(512, 131072)
            each = 2 * kv_heads * keys * size
            batch = round(self._between(LEAST_CACHE_BYTES, MOST_CACHE_BYTES) / (each * width))
            if 1 <= batch <= MOST_BATCH and batch * each <= 16 * self._most_elements:
                return (
                    f"--batch {batch} --heads {heads} --kv-heads {kv_heads} --seq {tokens} "
                    f"--kv-seq {keys} --head-dim {size} --decode --page-size {page} "
                    f"--kv-dtype {codes}"
                )

    def backward(self) -> str:
        variant = self._mask(full=2, causal=3, window=1)
        if self._random.random() < 0.2:
            variant += self._score()
        return self._sizes(HEAD_SIZES) + variant + " --lse --backward"


KINDS: dict[str, Callable[[_Drawer], str]] = {
    "dense": _Drawer.dense,
    "masked": _Drawer.masked,
    "scored": _Drawer.scored,
    "fp8": _Drawer.fp8,
    "decode": _Drawer.decode,
    "backward": _Drawer.backward,
}


def draw(seed: int, kinds: list[str], count: int, most_elements: float) -> list[Shape]:
    """`count` of each kind. No tensor but a cache has over `most_elements`."""
    return [
        Shape(kind, KINDS[kind](_Drawer(f"{seed} {kind} {index}", most_elements)))
        for kind in kinds
        for index in range(count)
    ]
