"""Tensors that have no memory of their own: DTensors, pending collectives, and PyTorch's fakes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc._errors import UnsupportedError


def is_wrapper(item: object) -> bool:
    dispatch = Tensor.__torch_dispatch__
    return isinstance(item, Tensor) and type(item).__torch_dispatch__ is not dispatch


def start_of(tensor: Tensor) -> int:
    """Tells tensors that start at one place from others, on `meta` too, where no address does."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # its entries may lie anywhere
        return id(tensor)
    return tensor.data_ptr() + (tensor.untyped_storage()._cdata << 48 if tensor.is_meta else 0)


def is_ordinary(item: object) -> bool:
    return not isinstance(item, Tensor) or type(item) in (Tensor, torch.nn.Parameter)


def refuse_wrapper(name: str, item: object) -> None:
    if is_wrapper(item):
        kind = type(item).__name__
        way_out = {"DTensor": "its to_local()", "AsyncCollectiveTensor": "its wait()"}
        raise UnsupportedError(
            f"{name} is a {kind}, which has no memory of its own; pass "
            + way_out.get(kind, "a plain tensor")
        )


def has_kind(kinds: Sequence[str], items: Sequence[Any]) -> bool:
    return any(type(item).__name__ in kinds for item in items)
