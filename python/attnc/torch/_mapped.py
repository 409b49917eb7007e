"""FlashAttention's functions under `torch.vmap` and `torch.func`, whose tensors have no address."""

from typing import Any

from torch import Tensor

from attnc._errors import UnsupportedError
from attnc.torch._eager import calls
from attnc.torch._eager.arguments import Given, Settings
from attnc.torch._eager.extents import extents_of
from attnc.torch._eager.requests import PreparedRequests
from attnc.torch._trace.mods import bind_mods


def attend_mapped(
    given: Given, settings: Settings, functions: tuple[Any, Any], check: bool, deterministic: bool
) -> list[Tensor]:
    """Always by way of autograd, since a mapped tensor hides that it needs a gradient.

    `functions` are the score's mod and the mask's.
    """
    if settings.function == "kvcache":
        raise UnsupportedError(
            "flash_attn_with_kvcache doesn't run under torch.vmap or torch.func; call "
            "flash_attn_func or flash_attn_varlen_func"
        )
    uses = {
        "out": given.out is not None,
        "check": check,
        "return_key_weights": settings.return_key_weights,
        "int8_qk": settings.int8_qk,
        "FP8 queries": given.q.dtype.itemsize == 1,
    }
    if refused := next((name for name, is_used in uses.items() if is_used), None):
        raise UnsupportedError(
            f"a call with {refused} doesn't run under torch.vmap or torch.func; loop over the "
            "entries"
        )
    settings = settings._replace(trains=True)
    mods = slots = None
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
    return prepared.run_recorded(
        given, slots, False, bool(deterministic or settings.batch_invariant)
    )
