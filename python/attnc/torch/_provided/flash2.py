"""FlashAttention-2's functions, run by attnc."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from attnc.torch import _flash, _kvcache
from attnc.torch._provided.conventions import forward_only, window_of
from attnc.torch._provided.weights import with_weights

__all__ = [
    "USE_TRITON_ROCM",
    "_get_block_size_n",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False


def _get_block_size_n(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a maximum in the weights that a call returns: here, all of them."""
    return 2**29


def _provided(function: Callable[..., Any]) -> Callable[..., Any]:
    """attnc's function has these parameters first, and then keywords of its own."""
    whole = inspect.signature(function)
    parameters = [x for x in whole.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    names = [x.name for x in parameters]

    @functools.wraps(function)
    def provided(*args: Any, **keywords: Any) -> Any:
        named = {names[n]: x for n, x in enumerate(args[: len(names)])}
        named.update(keywords)
        if len(named) != len(args) + len(keywords) or any(x not in names for x in keywords):
            signature.bind(*args, **keywords)  # which says what is wrong
        if "window_size" in named:
            named["window_size"] = window_of(named["window_size"])
        if named.get("dropout_p") and named.get("return_attn_probs"):
            return with_weights(function, named)
        if function is _flash.flash_attn_varlen_func and named.get("block_table") is not None:
            call = functools.partial(function, **named)
            return forward_only("a call with block_table", call, list(named.values()))
        return function(**named)

    provided.__module__ = __name__  # where pickle finds it
    signature = vars(provided)["__signature__"] = whole.replace(parameters=parameters)
    return provided


flash_attn_func = _provided(_flash.flash_attn_func)
flash_attn_kvpacked_func = _provided(_flash.flash_attn_kvpacked_func)
flash_attn_qkvpacked_func = _provided(_flash.flash_attn_qkvpacked_func)
flash_attn_varlen_func = _provided(_flash.flash_attn_varlen_func)
flash_attn_varlen_kvpacked_func = _provided(_flash.flash_attn_varlen_kvpacked_func)
flash_attn_varlen_qkvpacked_func = _provided(_flash.flash_attn_varlen_qkvpacked_func)
flash_attn_with_kvcache = _provided(_kvcache.flash_attn_with_kvcache)
