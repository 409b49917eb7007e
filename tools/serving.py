"""The benchmark's serving suites: decoding from shuffled pages, prefill, and the cache formats."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from measuring import (
    FORMATS,
    PAGE_SIZE,
    PRUNED_SHARE,
    ROW_TOLERANCE,
    TOLERANCE,
    Call,
    Format,
    errors,
    peer,
    race,
)
from tables import Figures, summarize, tabulate
from torch import Tensor

COLD_BYTES = 200e6  # several times an L2 cache
CHECKED_REQUESTS, CHECKED_QUERIES = 6, 128


class Problem(NamedTuple):
    calls: dict[str, Call]
    is_right: Callable[[], bool]  # attnc's result
    work: float  # the bytes of the cache that a call reads, or its FLOPs


def _random(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _is_right(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Of a request's last queries under a causal mask. Each tensor is [tokens, heads, size]."""
    out, q = out[-CHECKED_QUERIES:], q[-CHECKED_QUERIES:]
    grouped = torch.unflatten(q.double(), 1, (k.shape[1], -1)).transpose(0, 1)
    scores = grouped.flatten(1, 2) @ k.double().permute(1, 2, 0) / math.sqrt(q.shape[-1])
    key = torch.arange(len(k), device=k.device)
    own = key[-len(q) :].repeat_interleave(grouped.shape[2])
    mixed = scores.masked_fill(key > own[:, None], -math.inf).softmax(-1) @ v.double().transpose(
        0, 1
    )
    wanted = mixed.view(grouped.shape[:3] + v.shape[-1:]).transpose(0, 1).flatten(1, 2)
    whole, worst_row = errors(out, wanted)
    return whole <= TOLERANCE and worst_row <= ROW_TOLERANCE


def _shuffled_table(lengths: Sequence[int], page_size: int, device: str) -> Tensor:
    """Gives out the pages from 0 up, each once. Entries past a request's length are -1."""
    counts = torch.tensor([math.ceil(length / page_size) for length in lengths])
    used = torch.arange(int(counts.max())) < counts[:, None]
    table = torch.full(used.shape, -1).masked_scatter(used, torch.randperm(int(counts.sum())))
    return table.int().to(device)


def _pages(pool: Tensor, numbers: Tensor) -> Tensor:
    """Through bytes, since PyTorch can't index 8-bit floats on every device."""
    return pool.view(torch.uint8)[numbers].view(pool.dtype)


def _in_turn(calls: list[Call]) -> Call:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


@dataclass(frozen=True)
class Decode:
    lengths: Sequence[int]
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    tokens: int = 1
    latent_size: int | None = None  # MLA: the values are this many leading columns of the keys
    page_size: int = PAGE_SIZE
    format: Format | None = None

    def _pool(self, pages: int, device: str) -> tuple[Tensor, Tensor | None]:
        from attnc.torch import quantize_cache

        pool = _random(device, pages, self.page_size, self.kv_heads, self.size)
        return quantize_cache(pool, *self.format) if self.format else (pool, None)

    def _rows(self, pool: Tensor, scales: Tensor | None, pages: Tensor) -> Tensor:
        from attnc.torch import dequantize_cache

        rows = _pages(pool, pages)
        if self.format and scales is not None:
            rows = dequantize_cache(
                rows, self.format.codes, scales[pages] if scales.ndim else scales
            )
        return rows.flatten(0, 1)

    def problem(self, peers: list[str], device: str, cold_bytes: float = COLD_BYTES) -> Problem:
        """Calls take turns over copies of the cache that fill `cold_bytes`, to miss the L2."""
        from attnc.torch import flash_attn_with_kvcache

        batch = len(self.lengths)
        q = _random(device, batch, self.tokens, self.heads, self.size)
        table = _shuffled_table(self.lengths, self.page_size, device)
        pages = int(table.max()) + 1
        pools = [self._pool(pages, device) for _ in ("k" if self.latent_size else "kv")]
        stored = sum(x.nbytes for pool in pools for x in pool if x is not None and x.ndim)
        read = stored * sum(self.lengths) / (pages * self.page_size)
        copies = math.ceil(cold_bytes / read)
        options: dict[str, Any] = {
            "cache_seqlens": torch.tensor(self.lengths, dtype=torch.int32, device=device),
            "block_table": table,
            "causal": True,
            "k_descale": pools[0][1],
            "v_descale": pools[-1][1],
        }

        def ours(copy: int) -> Call:
            caches = [codes.clone() if copy else codes for codes, _ in pools]
            values = caches[-1][..., : self.latent_size]
            return partial(flash_attn_with_kvcache, q, caches[0], values, **options)

        def theirs(name: str) -> Call:
            k, v = (codes[table].flatten(1, 2).transpose(1, 2) for codes, _ in pools)
            return partial(peer, name, q.transpose(1, 2), k, v, False)

        calls = {"attnc": _in_turn([ours(copy) for copy in range(copies)])}
        is_dense = set(self.lengths) == {table.shape[1] * self.page_size} and self.tokens == 1
        if is_dense and not self.format and not self.latent_size:
            calls |= {name: _in_turn([theirs(name) for _ in range(copies)]) for name in peers}

        def is_right() -> bool:
            out = calls["attnc"]()
            for b in {0, batch - 1, *torch.randperm(batch)[: CHECKED_REQUESTS - 2].tolist()}:
                own = table[b][table[b] >= 0]
                rows = [self._rows(*pool, own)[: self.lengths[b]] for pool in pools]
                if not _is_right(out[b], q[b], rows[0], rows[-1][..., : self.latent_size]):
                    return False
            return bool(out.isfinite().all())

        return Problem(calls, is_right, read)


@dataclass(frozen=True)
class Prefill:
    paged: bool
    batch: int = 4
    length: int = 4096
    heads: int = 32
    kv_heads: int = 8
    size: int = 128

    def problem(self, device: str) -> Problem:
        """`plain` is attnc's dense kernel on the same numbers."""
        import attnc.torch as ours

        table = _shuffled_table([self.length] * self.batch, PAGE_SIZE, device)
        pools = [_random(device, table.numel(), PAGE_SIZE, self.kv_heads, self.size) for _ in "kv"]
        q = _random(device, self.batch, self.length, self.heads, self.size)
        k, v = (pool[table].flatten(1, 2) for pool in pools)
        offsets = torch.arange(self.batch + 1, dtype=torch.int32, device=device) * self.length
        call: Callable[..., Tensor]
        if self.paged:
            call = partial(ours.flash_attn_with_kvcache, q, pools[0], pools[1], block_table=table)
            call = partial(call, cache_seqlens=offsets.diff())
        else:
            packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            call = partial(ours.flash_attn_varlen_func, *packed)
            call = partial(call, offsets, offsets, self.length, self.length)
        views = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        dense = partial(ours.scaled_dot_product_attention, *views)
        calls: dict[str, Call] = {
            "attnc": partial(call, causal=True),
            "plain": partial(dense, is_causal=True, enable_gqa=True),
        }

        def is_right() -> bool:
            out = calls["attnc"]().view_as(q)
            return bool(out.isfinite().all()) and all(
                _is_right(*(x[b, :end] for x in (out, q, k, v)))
                for b in (0, self.batch - 1)
                for end in (self.length // 8, self.length)
            )

        return Problem(calls, is_right, 2 * q.numel() * self.length)


_MLA = partial(Decode, [4096] * 128, kv_heads=1, size=576, latent_size=512, page_size=64)
DECODE = {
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
PREFILL = {"paged": Prefill(paged=True), "packed": Prefill(paged=False)}
FORMAT_STEPS = {name: Decode([4096] * 64, format=form) for name, form in FORMATS.items()} | {
    "bf16-pruned": Decode([round(4096 * (1 - PRUNED_SHARE))] * 64)
}


def _seconds(problem: Problem) -> dict[str, float]:
    """Of each call that runs. attnc's are NaN if it is wrong before or after the timing."""
    was_right, calls = problem.is_right(), {}
    for name, call in problem.calls.items():
        try:
            call()
            calls[name] = call
        except RuntimeError as error:
            if name == "attnc":
                raise
            print(f"  {name}: {str(error).splitlines()[0]}", file=sys.stderr)
    seconds = race(calls)
    return seconds if was_right and problem.is_right() else seconds | {"attnc": math.nan}


def _rates(problem: Problem, unit: float) -> dict[str, float]:
    return {name: problem.work / seconds / unit for name, seconds in _seconds(problem).items()}


def _copy_rate() -> float:
    """GB/s, read and written."""
    halves = torch.zeros(2, 1 << 30, dtype=torch.uint8, device="cuda")
    return halves.nbytes / race({"": partial(halves[1].copy_, halves[0])})[""] / 1e9


def decode(patterns: list[str], peers: list[str]) -> Figures:
    def run(case: Decode) -> dict[str, float]:
        return _rates(case.problem(peers, "cuda"), 1e9) | {"copy": copy}

    copy = _copy_rate()
    cases = {label: partial(run, case) for label, case in DECODE.items()}
    figures = tabulate(cases, patterns, ["attnc", *peers, "copy"], "GB/s")
    for rival in *peers, "copy":
        summarize(figures, "attnc", rival)
    return figures


def prefill(patterns: list[str]) -> Figures:
    def run(case: Prefill) -> dict[str, float]:
        return _rates(case.problem("cuda"), 1e12)

    cases = {label: partial(run, case) for label, case in PREFILL.items()}
    figures = tabulate(cases, patterns, ["attnc", "plain"])
    summarize(figures, "attnc", "plain")
    return figures


def formats(patterns: list[str]) -> Figures:
    def run(case: Decode) -> dict[str, float]:
        problem = case.problem([], "cuda")
        seconds, read = _seconds(problem)["attnc"], problem.work
        return {"us": seconds * 1e6, "MiB": read / 2**20, "GB/s": read / seconds / 1e9}

    cases = {label: partial(run, case) for label, case in FORMAT_STEPS.items()}
    return tabulate(cases, patterns, ["us", "MiB", "GB/s"], "64 requests of 4,096")
