"""Continuous batching, as in `generate_batch`: requests are packed, and come with no mask."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

from attnc._errors import UnsupportedError
from attnc._versions import release
from attnc.torch import flash_attn_varlen_func
from attnc.transformers._attention import attention, in_halves
from attnc.transformers._masking import make_mask
from attnc.transformers._options import check_options

_RELEASE = release(transformers.__version__)
# The releases in which its batching changed. Before the last, attention updates the cache.
_KEEPS_WINDOWS, _DROPS_PREFIX, _UPDATES_IN_LAYERS = (5, 17), (5, 19), (5, 24)

# What a model's config names while it is batched. Transformers builds no masks for a name with
# "flash" in it, or in its earlier releases for one with this prefix.
_NAME = "paged|attnc" if _RELEASE < _DROPS_PREFIX else "attnc_flash"
_BOOKKEEPING = {"read_index", "write_index", "logits_indices", "logits_processor_args"}


def _layer_type(module: Any) -> str:
    """By the rule of Transformers' cache, which keeps only what such a layer sees."""
    types = getattr(module.config, "layer_types", None)
    slides = getattr(module.config, "sliding_window", None) is not None
    kind: str = types[module.layer_idx] if types else f"{'sliding' if slides else 'full'}_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise UnsupportedError(f"continuous batching has no mask for {kind}; use generate()")
    return kind


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Any = None,
    max_length_q: int = 0,
    max_length_k: int = 0,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """On [1, heads, tokens, size]. The keys and values are all that the requests can see."""
    check_options({name: x for name, x in options.items() if name not in _BOOKKEEPING})
    if cu_seq_lens_q is None or not isinstance(cu_seq_lens_k, Tensor):
        raise UnsupportedError(
            f"{type(module).__name__} got no keys from continuous batching's cache; call "
            'set_attn_implementation("attnc"), and use generate()'
        )
    if attention_mask is not None or is_causal is False:
        raise UnsupportedError("continuous batching takes only causal attention; use generate()")
    slides = _layer_type(module) == "sliding_attention"
    query, key, value = (x[0].transpose(0, 1) for x in in_halves(query, key, value))
    out = flash_attn_varlen_func(
        query,
        key,
        value,
        cu_seq_lens_q.to(torch.int32),
        cu_seq_lens_k.to(torch.int32),
        max_length_q,
        max_length_k,
        dropout,
        scaling,
        causal=True,
        window_size=(module.config.sliding_window - 1, 0) if slides else None,
        softcap=softcap or 0.0,
        sinks=s_aux,
    )
    return out[None], None


def _update_by_indices(module: Any, key: Tensor, value: Tensor, options: dict[str, Any]) -> Any:
    kind = _layer_type(module)
    if kind != "full_attention" and _RELEASE < _KEEPS_WINDOWS:
        raise UnsupportedError(
            f"the paged cache of Transformers {transformers.__version__} gives a window the "
            "wrong keys after a long prompt; upgrade it, or use generate()"
        )
    for name in "cu_seq_lens_k", "max_seqlen_k":
        if isinstance(options[name], dict):
            options[name] = options[name][kind]
    options["max_length_q"] = options.pop("max_seqlen_q")
    options["max_length_k"] = options.pop("max_seqlen_k")
    indices = options["read_index"], options["write_index"]
    rows = options["cache"].update(key, value, module.layer_idx, *indices)
    return [x.transpose(0, 1)[None] for x in rows]


def _update_and_attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, None]:
    """An ordinary call has no mask here, so `_attend` refuses it."""
    if "read_index" in options and _RELEASE < _DROPS_PREFIX:
        key, value = _update_by_indices(module, key, value, options)
    elif "read_index" in options:
        key, value = options["cache"].update(key, value, module.layer_idx, options)
    return _attend(module, query, key, value, *args, **options)


def _attend_either_way(*args: Any, **options: Any) -> tuple[Tensor, None]:
    """The manager also makes an ordinary call, to learn what the layers cache."""
    function: Any = _attend if "read_index" in options else attention
    results: tuple[Tensor, None] = function(*args, **options)
    return results


def register_batching() -> None:
    """The manager admits only names that it knows, and has no hook for others."""
    if _RELEASE < _UPDATES_IN_LAYERS:  # which would use a mask function at each step
        transformers.AttentionInterface.register(_NAME, _update_and_attend)
    else:
        transformers.AttentionInterface.register(_NAME, _attend_either_way)
        transformers.AttentionMaskInterface.register(_NAME, make_mask)
    original = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if original is None:
        return

    @functools.wraps(original)
    def switch(manager: Any, model: Any, *args: Any, **options: Any) -> None:
        if model.config._attn_implementation == "attnc":
            # set_attn_implementation would try to load FlashAttention for this name.
            model.config._attn_implementation, manager._original_attn_impl = _NAME, "attnc"
        else:
            original(manager, model, *args, **options)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch
