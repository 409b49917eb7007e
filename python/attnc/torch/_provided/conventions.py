"""Where both FlashAttentions differ from attnc's own functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc.torch._eager.arguments import as_window, sides_of
from attnc.torch._eager.autograd import without_gradient


def window_of(window_size: Sequence[Any] | None) -> tuple[int, ...]:
    """Any negative side is no limit."""
    return tuple(max(side, -1) for side in sides_of(as_window(window_size)))


def forward_only(what: str, call: Callable[[], Any], inputs: Sequence[Any]) -> Any:
    """They run a call that has no gradient even on inputs that ask for one."""
    if not (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)):
        return call()
    with torch.no_grad():
        results = call()
    if isinstance(results, tuple):
        return tuple(without_gradient(what, list(results), inputs))
    return without_gradient(what, [results], inputs)[0]
