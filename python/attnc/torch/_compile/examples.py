"""The sizes and tensors of the call that is being compiled, in the place of symbolic ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


def hint(number: Any) -> Any:
    """A symbolic number's value in that call, or None. It adds no guard."""
    return number.node.hint if hasattr(number, "node") else number


class Example(NamedTuple):
    """A fake tensor as it is in that call."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> "Example":
        shape, strides = tuple(map(hint, x.shape)), tuple(map(hint, x.stride()))
        return Example(shape, strides, x.dtype, x.device, x.requires_grad)

    def made(self, factory: Any) -> Tensor:
        """A real one, by `torch.zeros` or `torch.empty`."""
        axes = zip(self.shape, self.strides, strict=True)
        count = 1 + sum(max(size - 1, 0) * stride for size, stride in axes)
        memory: Tensor = factory(count, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides).requires_grad_(self.requires_grad)
