"""Refuses an `out` that overlaps an input of which the launch sees only a copy."""

from collections.abc import Iterable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc._errors import InvalidArgumentError
from attnc.torch._eager.subclasses import is_wrapper


def _span(x: object) -> range:
    """Empty for all that has no addresses."""
    try:
        if not isinstance(x, Tensor) or is_wrapper(x) or x.is_meta or not x.numel():
            return range(0)
        last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize)
    except RuntimeError:
        return range(0)


def check_apart(out: object, what: str, inputs: Iterable[object]) -> None:
    if out is None or is_dynamo_compiling():
        return
    own = _span(out)
    if any(max(own.start, x.start) < min(own.stop, x.stop) for x in map(_span, inputs)):
        raise InvalidArgumentError(
            f"out overlaps the address range of {what}; give it memory of its own"
        )
