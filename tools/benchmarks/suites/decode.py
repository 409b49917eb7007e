"""One decoding step from shuffled pages. cuDNN reads an unpaged copy of the cache."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from attnc.torch import dequantize_cache, flash_attn_with_kvcache, quantize_cache
from benchmarks.checks import FP8_PEER_TOLERANCE, PEER_TOLERANCE, TOLERANCE, is_request
from benchmarks.clock import COLD_BYTES, Call, race, round_robin
from benchmarks.contest import Contender, Problem, Suite
from benchmarks.inputs import FORMATS, PAGE_SIZE, PRUNED_SHARE, Format, random, shuffled_table
from benchmarks.peers import dense, paged

CHECKED_REQUESTS = 6


def _unpaged(name: str, step: paged.Step) -> Call:
    def one(cache: tuple[Tensor, Tensor]) -> Call:
        k, v = (pool[step.table].flatten(1, 2).transpose(1, 2) for pool in cache)
        call = dense.sdpa(name, step.q.transpose(1, 2), k, v, False)
        return lambda: call().transpose(1, 2)

    return round_robin(map(one, step.caches))


@dataclass(frozen=True)
class Decode:
    lengths: list[int]
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    tokens: int = 1
    latent_size: int | None = None  # MLA: the values are this many leading columns of the keys
    page_size: int = PAGE_SIZE
    format: Format | None = None
    cold_bytes: float = COLD_BYTES  # that the copies of the cache fill

    def _pool(self, pages: int, device: str) -> tuple[Tensor, Any]:
        """The codes, and their scales or None."""
        pool = random(device, pages, self.page_size, self.kv_heads, self.size)
        return quantize_cache(pool, *self.format) if self.format else (pool, None)

    def _rows(self, pool: Tensor, scales: Any, pages: Tensor) -> Tensor:
        # Through bytes, since PyTorch can't index 8-bit floats on every device.
        rows = pool.view(torch.uint8)[pages].view(pool.dtype)
        if self.format:
            scales = scales[pages] if scales.ndim else scales
            rows = dequantize_cache(rows, self.format.codes, scales)
        return rows.flatten(0, 1)

    def problem(self, device: str) -> Problem:
        batch = len(self.lengths)
        q = random(device, batch, self.tokens, self.heads, self.size)
        table = shuffled_table(self.lengths, self.page_size, device)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        pages = int(table.max()) + 1
        pools = [self._pool(pages, device) for _ in ("k" if self.latent_size else "kv")]
        stored = sum(x.nbytes for pool in pools for x in pool if x is not None and x.ndim)
        read = stored * sum(self.lengths) / (pages * self.page_size)
        copies = [
            [codes.clone() if n else codes for codes, _ in pools]
            for n in range(math.ceil(self.cold_bytes / read))
        ]
        caches = [(copy[0], copy[-1][..., : self.latent_size]) for copy in copies]
        descales = pools[0][1], pools[-1][1]

        def ours() -> Call:
            attend = partial(flash_attn_with_kvcache, cache_seqlens=lengths, block_table=table)
            attend = partial(attend, causal=True, k_descale=descales[0], v_descale=descales[1])
            return round_robin(partial(attend, q, k, v) for k, v in caches)

        def is_right(tolerance: float, out: Tensor) -> bool:
            for b in {0, batch - 1, *torch.randperm(batch)[: CHECKED_REQUESTS - 2].tolist()}:
                own = table[b][table[b] >= 0]
                rows = [self._rows(*pool, own)[: self.lengths[b]] for pool in pools]
                values = rows[-1][..., : self.latent_size]
                if not is_request(out[b], q[b], rows[0], values, tolerance):
                    return False
            return bool(out.isfinite().all())

        contenders = [Contender("attnc", ours, partial(is_right, TOLERANCE))]
        step = paged.Step(q, caches, table, lengths, descales if self.format else None)
        loosely = partial(is_right, FP8_PEER_TOLERANCE if self.format else PEER_TOLERANCE)
        if self.format in (None, FORMATS["e4m3"]):
            contenders += step.contenders(loosely)
        is_dense = set(self.lengths) == {table.shape[1] * self.page_size} and self.tokens == 1
        if is_dense and not self.format and not self.latent_size:
            contenders += [
                Contender(x, partial(_unpaged, x, step), loosely) for x in dense.BACKENDS
            ]
        return Problem(contenders, read)


@cache
def _copy_rate() -> float:
    """GB/s, read and written."""
    halves = torch.zeros(2, 1 << 30, dtype=torch.uint8, device="cuda")
    return halves.nbytes / race({"": partial(halves[1].copy_, halves[0])})[""] / 1e9


def _bandwidths(read: float, seconds: Mapping[str, float]) -> dict[str, float]:
    return {name: read / time / 1e9 for name, time in seconds.items()} | {"copy": _copy_rate()}


def _costs(read: float, seconds: Mapping[str, float]) -> dict[str, float]:
    time = seconds["attnc"]
    return {"us": time * 1e6, "MiB": read / 2**20, "GB/s": read / time / 1e9}


_MLA = partial(Decode, [4096] * 128, kv_heads=1, size=576, latent_size=512, page_size=64)
CASES = {
    "b1-2k": Decode([2048]),
    "b1-32k": Decode([32768]),
    "b1-128k": Decode([131072]),
    "b16-8k": Decode([8192] * 16),
    "b64-4k": Decode([4096] * 64),
    "b256-1k": Decode([1024] * 256),
    "ragged": Decode([32768, 20000, *(20 + n * 1543 % 4000 for n in range(46))]),
    "speculative-4": Decode([8192] * 16, tokens=4),
    "one-kv-head": Decode([8192] * 64, heads=8, kv_heads=1),
    "d64": Decode([8192] * 32, heads=64, size=64),
    "fp8-cache": Decode([4096] * 64, format=FORMATS["e4m3"]),
    "mla-16-heads": _MLA(heads=16),
    "mla-128-heads": _MLA(heads=128),
}
FORMAT_STEPS = {name: Decode([4096] * 64, format=form) for name, form in FORMATS.items()} | {
    "bf16-pruned": Decode([round(4096 * (1 - PRUNED_SHARE))] * 64)
}
SUITE = Suite(
    CASES,
    ("cudnn", "flash", "fa3", "fa4", "flashmla"),
    unit="GB/s",
    figures=_bandwidths,
    more_columns=("copy",),
)
FORMATS_SUITE = Suite(
    FORMAT_STEPS,
    (),
    unit="64 requests of 4,096",
    figures=_costs,
    more_columns=("us", "MiB", "GB/s"),
)
