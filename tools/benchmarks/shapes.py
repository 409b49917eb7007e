"""Draws attention problems from a seed, as the flags of `attnc`."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

KV_HEADS = (1, 2, 4, 6, 8, 8, 12, 16, 20, 32)
GROUPS = (1, 1, 1, 2, 4, 4, 7, 8)
USUAL_SIZES = (64, 128, 128, 256)
HEAD_SIZES = (*USUAL_SIZES, *USUAL_SIZES, 72, 80, 96, 112, 160, 192)
LATENT_SIZE, LATENT_HEADS = 576, (16, 32, 64, 128)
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

    def prepared(self) -> str:
        first = self._random.choice((" --rope half", " --int8-qk"))
        return self._sizes(USUAL_SIZES) + self._mask(full=1, causal=2, window=0) + first

    def _step(self, codes: str, is_latent: bool = False) -> str:
        size = LATENT_SIZE if is_latent else self._random.choice(USUAL_SIZES)
        tokens, page = self._random.choice((1, 1, 1, 2, 4)), self._random.choice((16, 16, 64, 256))
        width = 2 if codes == "bf16" else 1
        while True:
            heads, kv_heads = (self._random.choice(LATENT_HEADS), 1) if is_latent else self._heads()
            keys = self._length(512, 131072)
            each = (1 if is_latent else 2) * kv_heads * keys * size
            batch = round(self._between(LEAST_CACHE_BYTES, MOST_CACHE_BYTES) / (each * width))
            if 1 <= batch <= MOST_BATCH and batch * each <= 16 * self._most_elements:
                return (
                    f"--batch {batch} --heads {heads} --kv-heads {kv_heads} --seq {tokens} "
                    f"--kv-seq {keys} --head-dim {size} --decode --page-size {page} "
                    f"--kv-dtype {codes}{' --latent' if is_latent else ''}"
                )

    def decode(self) -> str:
        return self._step(self._random.choices(("bf16", "fp8"), (3, 1))[0])

    def serving(self) -> str:
        form = self._random.choice(("latent", "int8", "prefill"))
        if form == "prefill":
            page = self._random.choice((16, 64, 256))
            return f"{self._sizes(USUAL_SIZES)} --decode --page-size {page}"
        return self._step("bf16", is_latent=True) if form == "latent" else self._step("int8")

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
    "prepared": _Drawer.prepared,
    "decode": _Drawer.decode,
    "serving": _Drawer.serving,
    "backward": _Drawer.backward,
}


def draw(seed: int, kinds: list[str], count: int, most_elements: float = 2**26) -> list[Shape]:
    """`count` of each kind, the kinds in turns. No tensor but a cache has over `most_elements`."""
    return [
        Shape(kind, KINDS[kind](_Drawer(f"{seed} {kind} {index}", most_elements)))
        for index in range(count)
        for kind in kinds
    ]
