"""What dropout needs from PyTorch: a checked share, and a seed for each call."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError
from attnc._handles import Layout
from attnc.torch._eager.launcher import constant

SEED = torch.int32, Layout((2,), (1,))
# Within an op, whose seeds are arguments so that its backward op gets the same.
given_seeds: ContextVar[Iterator[Tensor] | None] = ContextVar("given_seeds", default=None)


def checked_share(dropout_p: Any) -> float:
    share = constant("dropout_p", dropout_p)
    if not 0 <= share <= 1:
        raise InvalidArgumentError(f"dropout_p is {share}; it must be from 0 to 1")
    return share


def draw_seed(device: torch.device) -> Tensor:
    """A kernel on the device draws it, so each replay of a CUDA graph gets a new one."""
    if seeds := given_seeds.get():
        return next(seeds)
    return torch.randint(2**31, SEED[1].shape, dtype=SEED[0], device=device)
