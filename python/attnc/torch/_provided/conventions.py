"""Where both FlashAttentions differ from attnc's own functions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc.torch._eager.arguments import NO_WINDOW
from attnc.torch._eager.autograd import without_gradient


def window_of(window_size: Sequence[Any] | None) -> tuple[int, ...]:
    """Any negative side is no limit."""
    sides = NO_WINDOW if window_size is None else window_size
    return tuple(-1 if side is None else max(operator.index(side), -1) for side in sides)


def forward_only(what: str, call: Callable[[], Any], inputs: Sequence[Any]) -> Any:
    """They run a call that has no gradient even on inputs that ask for one."""
    if not (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)):
        return call()
    with torch.no_grad():
        results = call()
    if isinstance(results, tuple):
        return tuple(without_gradient(what, list(results), inputs))
    return without_gradient(what, [results], inputs)[0]
