"""Finds which LSEs a fused function will save, since its op must declare them as results."""

import concurrent.futures
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc._errors import Error
from attnc.torch._compile.described import SavedLse, described
from attnc.torch._compile.examples import Example, hint


@functools.lru_cache(maxsize=256)
def _traced(call: str, numbers: tuple[int, ...], examples: tuple[Example, ...]) -> list[SavedLse]:
    def trace() -> list[SavedLse]:
        return described(call).saved_lses(numbers, [x.made(torch.empty) for x in examples])

    # A thread of its own has none of the modes by which PyTorch is tracing the caller.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(trace).result()
        except Error:  # which the op raises when it runs
            return []


def lses_of(call: str, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[SavedLse]:
    """It may miss some, at the price of a backward op that launches the forward pass again."""
    examples, hints = tuple(map(Example.of, tensors)), tuple(map(hint, numbers))
    if None in (*hints, *(n for x in examples for n in x.shape + x.strides)):
        return []
    if any(x.device.type == "cuda" for x in examples) and not torch.cuda.is_available():
        return []
    return _traced(call, hints, examples)
