"""The mask function. It runs once for each kind of layer in a forward pass."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnc._errors import InvalidArgumentError
from attnc.transformers import _mods
from attnc.transformers._mask import FEW_QUERIES, Mask
from attnc.transformers._terms import NO_WINDOW, Terms, terms_of


def _keys_kept(padding: Tensor, batch: int, first_key: int, keys: int) -> Tensor:
    if padding.ndim != 2 or padding.shape[0] not in (1, batch):
        raise InvalidArgumentError(
            f"attention_mask is {list(padding.shape)}; it must be [{batch}, keys], or have 4 "
            "dimensions"
        )
    if (missing := first_key + keys - padding.shape[1]) > 0:  # a static cache's empty slots
        padding = torch.nn.functional.pad(padding, (0, missing))
    return padding[:, first_key : first_key + keys].bool().expand(batch, keys)


def _simplified(keep: Tensor, used: int, decodes: bool) -> tuple[Tensor | None, Tensor | None]:
    """`keep` if it hides anything, and each row's pad if all are on the left. It waits once."""
    rows = keep[:, :used].cpu()
    if rows.all():
        return None, None
    if decodes and (rows[:, 1:] >= rows[:, :-1]).all():
        return keep, (~keep[:, :used]).sum(1, dtype=torch.int32)
    return keep, None


def _custom(terms: Terms, first_query: int | Tensor, first_key: int) -> _mods.Mod | None:
    mod = functools.reduce(_mods.both, terms.documents + terms.others, None)
    if mod is None or (isinstance(first_query, int) and first_query == first_key == 0):
        return mod
    return _mods.shifted(mod, first_query, first_key)


class _Request(NamedTuple):
    """The arguments of `make_mask`, which are those of Transformers' own mask functions."""

    given: tuple[Any, ...]  # from `batch_size` to `attention_mask`
    dtype: torch.dtype
    device: torch.device
    use_vmap: bool

    def dense(self) -> Tensor:
        mask: Tensor = masking_utils.eager_mask(
            *self.given, dtype=self.dtype, device=self.device, use_vmap=self.use_vmap
        )
        return mask

    def last(self, queries: int) -> Mask | None:
        batch, all_queries, keys, first, first_key, function, padding = self.given
        given = batch, queries, keys, first + (all_queries - queries), first_key, function, padding
        return make_mask(
            *given,
            allow_is_causal_skip=False,
            dtype=self.dtype,
            device=self.device,
            use_vmap=self.use_vmap,
        )


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: _mods.Mod = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    config: Any = None,
    **hints: Any,
) -> Mask | None:
    """Describes `mask_function` and the padding, for `transformers.AttentionMaskInterface`.

    Query i has position q_offset + i, and key j has position kv_offset + j. `hints` say how other
    back ends should build a dense mask, and change no mask's meaning.
    """
    if isinstance(attention_mask, Mask):  # `generate` makes a static cache's masks beforehand
        return attention_mask
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache adds to its own in place
    given = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
    source = _Request(given, dtype, torch.device(device), use_vmap)
    terms = terms_of(mask_function)
    settles_window = terms.window != NO_WINDOW or len(terms.others) > 0
    on_device = isinstance(q_offset, Tensor)
    end: Any = q_offset + (q_length - kv_offset)  # of the keys, up to the last query's own
    if terms.causal:
        aligned = on_device or 0 < end <= kv_length
    else:
        aligned = terms.window == NO_WINDOW or (not on_device and end == kv_length)
    if not aligned:
        terms = Terms(others=(mask_function,))

    decodes = q_length <= FEW_QUERIES and q_length < kv_length
    used = lengths = None
    if terms.causal and on_device:
        lengths = end.expand(batch_size).to(torch.int32)
    elif terms.causal and end < kv_length:
        used = end
        if decodes:  # as a tensor, it leaves the call the same from step to step
            lengths = torch.full((batch_size,), end, dtype=torch.int32, device=device)
    custom = _custom(terms, q_offset, kv_offset)

    keep = left_pads = None
    if attention_mask is not None:
        keep = _keys_kept(attention_mask, batch_size, kv_offset, kv_length)
        # Reading the padding stalls the GPU, so it is done only where the sdpa back end does it.
        whole = not on_device and (q_length in (1, kv_length) or q_offset == 0)
        asked = allow_is_bidirectional_skip or (allow_is_causal_skip and whole)
        if asked and (local_size is None or kv_length < local_size) and not is_tracing(keep):
            keep, left_pads = _simplified(keep, used or kv_length, decodes and custom is None)

    # Where eager attention gets no mask, a model may count on that. But if the caller has given
    # `is_causal`, which the config then holds, a layer with no mask would apply it.
    unmasked = keep is None and mask_function is masking_utils.bidirectional_mask_function
    if unmasked and allow_is_bidirectional_skip and not hasattr(config, "is_causal"):
        return None
    left, right = terms.window
    return Mask(
        shape=(batch_size, 1, q_length, kv_length),
        causal=terms.causal,
        window=(  # a side that hides nothing would only cost a kernel of its own
            left if left < kv_length - 1 else -1,
            right if right < q_length - 1 and not terms.causal else -1,
        ),
        settles_window=settles_window,
        used=used,
        lengths=lengths,
        keep=keep,
        left_pads=left_pads,
        custom=custom,
        source=source,
    )
