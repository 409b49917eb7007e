"""Runs a float32 model on eager attention and then on attnc, and compares each layer's attention.

Both get Q, K and V rounded to float16. Each of attnc's results is checked and then replaced by the
eager one, so that no error grows from layer to layer and every row can be held to a tight bound.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

TOLERANCE = 5e-3  # of any one row, against its norm or the mean one


class MismatchError(Exception):
    pass


class Reference(NamedTuple):
    calls: list[tuple[str, Tensor]]  # each layer's class, and its attention
    outputs: list[Tensor]


@contextlib.contextmanager
def intercepted(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each layer calls `wrapper` with the name of its attention function, and that function."""
    look_up = AttentionInterface.get_interface

    def get_interface(functions: Any, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: Any, *args: Any, **options: Any) -> Any:
            operands = args[:3] or [options.pop(x) for x in ("query", "key", "value")]
            return wrapper(
                name, look_up(functions, name, default), module, operands, *args[3:], **options
            )

        return call

    torch.manual_seed(0)
    with mock.patch.object(AttentionInterface, "get_interface", get_interface):
        yield


def _floats(result: Any) -> list[Tensor]:
    """Of the model's first output, or of the steps of generation."""
    first = result["logits"] if "sequences" in getattr(result, "keys", list)() else result
    first = first if isinstance(first, Tensor) else next(iter(tree_leaves(first)), None)
    return [x for x in tree_leaves(first) if isinstance(x, Tensor) and x.is_floating_point()]


def _assert_close(what: str, got: Tensor, wanted: Tensor) -> None:
    if got.shape != wanted.shape:
        raise MismatchError(f"{what} is {list(got.shape)}, and eager's {list(wanted.shape)}")
    got, wanted = (x.float().nan_to_num(posinf=0, neginf=0).clamp(-1e9, 1e9) for x in (got, wanted))
    gaps, norms = (got - wanted).norm(dim=-1), wanted.norm(dim=-1)
    if not (gaps <= TOLERANCE * norms.maximum(norms.mean())).all():
        raise MismatchError(f"{what} is off by {(gaps / norms.maximum(norms.mean())).max():.3f}")


def _eager(
    _: str,
    function: Any,
    module: Any,
    operands: Any,
    attention_mask: Tensor | None = None,
    *,
    zeros: bool = False,
    **options: Any,
) -> Any:
    """`zeros`: for a query that sees no key, as from attnc. Eager attention averages all values."""
    mask = attention_mask
    if mask is not None and mask.dtype == torch.bool:  # eager would add it; `sdpa` hides by it
        mask = torch.where(mask, 0, torch.finfo(torch.float32).min)
    out, *others = function(module, *(x.half().float() for x in operands), mask, **options)
    if zeros and mask is not None:
        hidden = (mask < -1e38).all(-1, keepdim=True)
        out = out.masked_fill(hidden[(None,) * (4 - mask.ndim)].transpose(1, 2), 0)
    return out, *others


def on_eager(call: Callable[[], Any]) -> Reference:
    calls = []

    def record(name: str, function: Any, module: Any, *args: Any, **options: Any) -> Any:
        out, *others = _eager(name, function, module, *args, zeros=True, **options)
        calls.append((type(module).__name__, out.clone()))
        return out, *others

    with intercepted(record):
        outputs = _floats(call())
    if not all(out.isfinite().all() for _, out in calls):
        raise ValueError("eager attention isn't finite")
    return Reference(calls, outputs)


def compare(call: Callable[[], Any], reference: Reference) -> None:
    """Raises unless attnc served every call that eager attention did, and gave the same."""
    calls = iter(reference.calls)

    def check(
        name: str, function: Any, module: Any, operands: Any, *args: Any, **options: Any
    ) -> Any:
        layer, wanted = next(calls, ("no layer", torch.empty(0)))
        if (name, layer) != ("attnc", type(module).__name__):
            raise MismatchError(f"{type(module).__name__} called {name} in the place of {layer}")
        out, *others = function(module, *(x.half() for x in operands), *args, **options)
        _assert_close(f"the attention of {layer}", out, wanted)
        return wanted.clone(), *others

    with intercepted(check):
        outputs = _floats(call())
    for layer, _ in calls:
        raise MismatchError(f"{layer} didn't call attnc")
    for got, wanted in zip(outputs, reference.outputs, strict=True):
        _assert_close("the model's output", got, wanted)


def compare_unpadded(model: Any, given: dict[str, Any], reference: Reference, keep: Tensor) -> None:
    """Raises if the zeros for queries that see no key change a token that isn't padding.

    A model whose tokens depend on what the padding holds, even on eager attention, is exempt.
    """

    def tokens(outputs: list[Tensor]) -> list[Tensor]:
        return [x[keep.bool()] for x in outputs if x.shape[:2] == keep.shape]

    def run(**changes: Tensor) -> list[Tensor]:
        with intercepted(_eager):
            return tokens(_floats(model(**given | changes)))

    if all(out.any(-1).all() for _, out in reference.calls):
        return
    outputs, ids = run(), given.get("input_ids")
    if ids is not None and ids.shape == keep.shape:
        others = run(input_ids=ids + 1 - keep)
        if not all(torch.allclose(x, y, atol=1e-2) for x, y in zip(outputs, others, strict=True)):
            return
    for got, wanted in zip(tokens(reference.outputs), outputs, strict=True):
        _assert_close("the output beside padding", got, wanted)
