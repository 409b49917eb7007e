"""Random operands, and the formats of a cache."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    """Of a cache: the arguments of `quantize_cache` that follow it."""

    codes: Literal["e4m3", "e5m2", "int8", "int6", "int4"]
    by: Literal["tensor", "token"] | int
    scale_dtype: torch.dtype = torch.float32


FORMATS = {
    "bf16": None,
    "e4m3": Format("e4m3", "tensor"),
    "e5m2": Format("e5m2", "tensor"),
    "int8": Format("int8", "token"),
    "int6": Format("int6", 32, torch.float16),
    "int4": Format("int4", 32, torch.float16),
}
PAGE_SIZE = 16
PRUNED_SHARE = 0.25


def random(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def random_heads(batch: int, heads: int, seq: int, dim: int, device: str) -> Tensor:
    """Random bf16 [batch, heads, seq, dim], laid out as a model's projection leaves it."""
    return random(device, batch, seq, heads, dim).transpose(1, 2)


def shuffled_table(lengths: list[int], page_size: int, device: str) -> Tensor:
    """Gives out the pages from 0 up, each once. Entries past a request's length are -1."""
    counts = torch.tensor([-(-length // page_size) for length in lengths])
    used = torch.arange(int(counts.max())) < counts[:, None]
    table = torch.full(used.shape, -1).masked_scatter(used, torch.randperm(int(counts.sum())))
    return table.int().to(device)


def offsets(batch: int, length: int, device: torch.device) -> Tensor:
    """The `cu_seqlens` of sequences of one length."""
    return torch.arange(batch + 1, dtype=torch.int32, device=device) * length
