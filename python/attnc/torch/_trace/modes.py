"""PyTorch's thread-wide modes, each of which may change what an op does."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

_native: Any = torch._C
_is_any_autocast_enabled = _native._is_any_autocast_enabled
_count_modes = _native._len_torch_function_stack


def has_users_mode() -> bool:
    """Whether a torch function mode is active that is neither PyTorch's nor attnc's."""
    modes = map(_native._get_function_stack_at, range(_count_modes()))
    return any(x.__class__.__module__.partition(".")[0] not in ("torch", "attnc") for x in modes)


@contextlib.contextmanager
def beneath_users_modes(mode: Any) -> Iterator[None]:
    """Enters `mode` so that the user's see each op first, as they would without a trace."""
    lifted = []
    while has_users_mode():
        lifted.append(_native._pop_torch_function_stack())
    for item in mode, *lifted[::-1]:
        _native._push_on_torch_function_stack(item)
    try:
        yield
    finally:
        for _ in range(len(lifted) + 1):
            _native._pop_torch_function_stack()
        for item in lifted[::-1]:
            _native._push_on_torch_function_stack(item)


def _autocast_types() -> Hashable:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)


if hasattr(_native, "_get_fp32_precision_getter"):

    def allows_tf32() -> bool:
        return bool(_native._get_fp32_precision_getter("cuda", "matmul") == "tf32")

else:
    allows_tf32 = _native._get_cublas_allow_tf32


def ambient_modes() -> Hashable:
    """A trace serves only calls that share these."""
    return (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        allows_tf32(),
        _is_any_autocast_enabled() and _autocast_types(),
        _count_modes() > 0 and has_users_mode(),
    )
