"""FlashAttention's functions under `torch.vmap` and `torch.func`, whose tensors have no address."""

from typing import Any

from torch import Tensor

from attnc._errors import UnsupportedError
from attnc.torch._eager import calls
from attnc.torch._eager.arguments import Given, Settings
from attnc.torch._eager.extents import extents_of
from attnc.torch._eager.requests import PreparedRequests
from attnc.torch._trace.mods import bind_mods

_REFUSED = "out", "check", "return_key_weights", "int8_qk"


def attend_mapped(
    leading: tuple[Any, ...],
    options: tuple[Any, ...],
    dropout: float,
    deterministic: bool,
    extras: dict[str, Any],
) -> list[Tensor]:
    """`attend`, always by way of autograd, since a mapped tensor hides that it needs a gradient."""
    refused = [x for x in _REFUSED if extras.get(x) is not None and extras[x] is not False]
    if refused or leading[0].dtype.itemsize == 1:
        raise UnsupportedError(
            f"a call with {refused[0] if refused else 'FP8 queries'} doesn't run under torch.vmap "
            "or torch.func; loop over the entries"
        )
    if type(block := extras.get("descale_block")) is list:
        block = tuple(block)
    given = Given(*leading, **{x: extras.get(x) for x in Given._fields[len(leading) :]})
    invariant = extras.get("batch_invariant", False)
    more = False, invariant, extras.get("schedule"), block, False, extras.get("attention_chunk", 0)
    settings = Settings._make((*options, *more, dropout, True))
    mods = slots = None
    functions = extras.get("score_mod"), extras.get("mask_mod")
    if functions != (None, None):
        mods, slots = bind_mods(*functions, extents_of(given, settings), given.q.device)
    kinds = (
        (x.shape, x.stride(), x.dtype, x.device, x.is_neg()) if isinstance(x, Tensor) else x
        for x in given
    )
    key = "mapped", settings, mods, *kinds
    is_constant = not any(isinstance(x, Tensor) for x in (*settings, *settings.window))
    prepared = (is_constant and calls.find(key)) or PreparedRequests(given, settings, mods)
    if is_constant:
        calls.add(key, prepared, None)
    return prepared.run_recorded(given, slots, False, bool(deterministic or invariant))
