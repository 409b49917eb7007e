"""PyTorch's SDPA on jagged tensors becomes a call on packed sequences, which needs no fusing."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnc._errors import Error
from attnc.torch._backend.extraction import refusal
from attnc.torch._backend.memory import Memory
from attnc.torch._backend.nodes import SDPA, name_of, tensors_of, value_of
from attnc.torch._compile.examples import hint
from attnc.torch._flash import flash_attn_varlen_func
from attnc.torch._jagged import on_jagged, sequences_of


def is_jagged(node: Node) -> bool:
    return name_of(node) == SDPA and any(x.is_nested for x in tensors_of(node))


def _sorted(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """SDPA's arguments, as `on_jagged` takes them."""
    given = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    others = {"enable_gqa": enable_gqa, "return_lse": False, "deterministic": False}
    operands = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    return operands, given | others | {"schedule": None}


def _estimate(sequences: Any) -> int:
    """The greatest length only steers the schedule, so it needs no guard."""
    return int(hint(sequences._maybe_max_seqlen) or hint(sequences._values.shape[0]) or 1)


def attend(*args: Any, **kwargs: Any) -> Tensor:
    return on_jagged(*_sorted(*args, **kwargs), _estimate)


def _try(operands: Any, options: dict[str, Any], trains: bool) -> None:
    """Runs it on zeros, with one token in each sequence."""
    rows, offsets = [], []
    for x in (sequences := sequences_of(operands, options)):
        shape = [hint(x.shape[axis]) for axis in (0, 2, 3)]
        rows.append(torch.zeros(shape, dtype=x.dtype, device=x.device, requires_grad=trains))
        offsets.append(torch.arange(shape[0] + 1, dtype=torch.int32, device=x.device))
    longest = [*map(_estimate, sequences[:2])]
    given: Any = (
        *rows,
        *offsets[:2],
        *longest,
        hint(options["dropout_p"]),
        None,
        options["is_causal"],
    )
    out = flash_attn_varlen_func(*given)
    if trains:
        out.backward(torch.zeros_like(out))


def take_jagged(call: Node) -> None:
    """Raises attnc.UnsupportedError if attnc doesn't take these sequences."""
    args: Any = map_arg((call.args, call.kwargs), value_of)
    trains = value_of(call).requires_grad
    try:
        casts = Memory(call.graph).autocast_at(call)
        with casts, torch.inference_mode(False), torch.set_grad_enabled(trains):
            _try(*_sorted(*args[0], **args[1]), trains)
    except Error as error:
        raise refusal(call, str(error).splitlines()[0]) from error
    call.target = attend
