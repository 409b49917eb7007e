"""What a model hands to its layers in the place of a dense mask."""

import dataclasses
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc.transformers import _mods
from attnc.transformers._dense import DenseOnUse
from attnc.transformers._terms import NO_WINDOW

FEW_QUERIES = 64  # the most that get a decoding schedule


class Source(Protocol):
    """What a model asked of the mask function."""

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def use_vmap(self) -> bool: ...
    def dense(self) -> Tensor: ...
    def last(self, queries: int) -> Any: ...


def _sequence_numbers(name: str, offsets: Tensor, batch: int, length: int) -> Tensor:
    """For each token. As for FlashAttention, the offsets run through the batch's rows in turn."""
    if not isinstance(offsets, Tensor) or offsets.ndim != 1 or offsets.is_floating_point():
        raise InvalidArgumentError(
            f"{name} must be a tensor of integers, [sequences + 1]; pass it for queries and keys"
        )
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.bucketize(tokens, offsets, right=True, out_int32=True)


def _last_rows(index: Any, queries: int) -> int | None:
    """How many queries an index keeps, if it keeps the last ones and all else."""
    if not isinstance(index, tuple) or len(index) < 3 or any(type(x) is not slice for x in index):
        return None
    bounds = [x for part in index for x in (part.start, part.stop, part.step)]
    start = bounds.pop(6)
    if start is None or any(x is not None for x in bounds) or start >= 0:
        return None
    return min(-int(start), queries)


@dataclasses.dataclass(eq=False)
class Mask(DenseOnUse):
    """The last query stands at the last key in use, as in FlashAttention.

    Attributes:
        shape: of the dense mask that this stands for.
        causal: no query sees a later key.
        window: the keys that a query sees before its own, and after it; -1 means all.
        settles_window: the mask's function had a window, or may have had one.
        used: how many keys are in use, if the host knows that those are fewer than all.
        lengths: int32 [batch]: the same on the device, for a cache's kernels.
        keep: bool [batch, keys]: False for padding.
        left_pads: int32 [batch], which says all that `keep` does.
        sequences: int32 [batch, queries] and [batch, keys]: a query sees the keys of its number.
        custom: any other terms, as a mask_mod.
        source: what it was made from.
        moved_to: its device, if that isn't the source's.
    """

    shape: tuple[int, int, int, int]
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    settles_window: bool = False
    used: int | None = None
    lengths: Tensor | None = None
    keep: Tensor | None = None
    left_pads: Tensor | None = None
    sequences: tuple[Tensor, Tensor] | None = None
    custom: _mods.Mod | None = None
    source: Source | None = None
    moved_to: torch.device | None = None

    def __post_init__(self) -> None:
        padding = None if self.keep is None else _mods.unpadded(self.keep)
        packing = None if self.sequences is None else _mods.same_sequence(*self.sequences)
        self.mod = _mods.both(_mods.both(self.custom, packing), padding)
        self._packed: tuple[Tensor, Tensor, Mask] | None = None
        self.built: Tensor | None = None  # the dense mask, once the model has used this as one

    def check(self, batch: int, queries: int, keys: int) -> None:
        """A kernel doesn't report a look-up outside its table."""
        own_batch, _, own_queries, own_keys = self.shape
        if (own_batch, own_queries, own_keys) == (batch, queries, keys):
            return
        by_query = self.causal or self.window != NO_WINDOW or self.custom is not None
        if (
            (by_query and own_queries != queries)
            or ((by_query or self.keep is not None) and own_keys != keys)
            or ((self.mod is not None or self.lengths is not None) and own_batch != batch)
        ):
            raise InvalidArgumentError(
                f"the attention mask was made for a batch of {own_batch} with {own_queries} "
                f"queries and {own_keys} keys, but this layer has {batch}, {queries} and {keys}; "
                "check the shape of attention_mask"
            )

    def keys_in_use(self) -> int:
        """It waits for the device if a static cache keeps the count there."""
        return self.used or (self.shape[3] if self.lengths is None else int(self.lengths[0]))

    def windowed(self, size: int | tuple[int, int]) -> "Mask":
        """With a layer's `sliding_window`, whose number counts the query's own key."""
        left, right = (size - 1, size - 1) if isinstance(size, int) else size
        if isinstance(size, int) and size < 1:
            raise InvalidArgumentError(f"sliding_window is {size}; it must be positive, or None")
        return dataclasses.replace(self, window=(left, -1 if self.causal else right))

    def packed(self, of_queries: Tensor, of_keys: Tensor, query: Tensor, keys: int) -> "Mask":
        """With `cu_seq_lens_q` and `cu_seq_lens_k`. Only layers get them, so the first makes it."""
        if self._packed and self._packed[0] is of_queries and self._packed[1] is of_keys:
            return self._packed[2]
        batch, _, queries, _ = query.shape
        if queries != keys and (self.causal or self.window != NO_WINDOW):
            raise UnsupportedError(
                f"cu_seq_lens_q packs {queries} queries, but a cache brings the keys to {keys}; "
                "pass packed sequences without a cache"
            )
        sequences = (
            _sequence_numbers("cu_seq_lens_q", of_queries, batch, queries).to(query.device),
            _sequence_numbers("cu_seq_lens_k", of_keys, batch, keys).to(query.device),
        )
        shape = batch, 1, queries, keys
        mask = dataclasses.replace(self, shape=shape, sequences=sequences, left_pads=None)
        self._packed = of_queries, of_keys, mask
        return mask

    def restricted(self, places: Tensor, heads: int, keys: int) -> Tensor:
        """Lists of [batch, groups of heads, queries, count], with `keys` for each hidden entry."""
        (left, right), (batch, groups, queries, _) = self.window, places.shape
        right = 0 if self.causal else right
        if self.mod is None and max(left, right) < 0:
            return places
        b, h, i = (torch.arange(n, device=places.device) for n in (batch, heads, queries))
        b, h, i = b.view(-1, 1, 1, 1, 1), h.view(groups, -1, 1, 1), i[:, None]
        places = places[:, :, None]
        j = places.clamp(max=keys - 1)
        own = i - queries + (self.used or keys if self.lengths is None else self.lengths[b])
        if left >= 0:
            places = places.where(j >= own - left, keys)
        if right >= 0:
            places = places.where(j <= own + right, keys)
        if self.mod is not None:
            is_scalar = self.source is not None and self.source.use_vmap
            mod = _mods.one_at_a_time(self.mod) if is_scalar else self.mod
            places = places.where(mod(b, h, i, j), keys)
        return places.flatten(1, 2)

    @property
    def dtype(self) -> torch.dtype:
        return self._asked().dtype

    @property
    def device(self) -> torch.device:
        return self._asked().device if self.moved_to is None else self.moved_to

    def _asked(self) -> Source:
        if self.source is None:
            raise UnsupportedError("this Mask isn't from make_mask, so it can't act as a tensor")
        return self.source

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = self._asked().dense().to(self.device)
        return self.built

    def written(self) -> bool:
        """Whether the model may have changed the dense mask, which then says what is visible."""
        if self.built is None:
            return False
        return is_dynamo_compiling() or self.built.is_inference() or self.built._version > 0

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4's layers that share keys run only the last queries, `[:, :, -n:, :]`."""
        rows = _last_rows(index, self.shape[2])
        if rows is None or self.written():
            return self.dense()[index]
        mask = self._asked().last(rows)
        return mask if self.moved_to is None else mask.to(self.moved_to)

    def to(self, *args: Any, **options: Any) -> Any:
        """A model that is spread over several GPUs moves each layer's arguments."""
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
        if self.written() or (dtype is not None and dtype != self.dtype):
            return self.dense().to(*args, **options)
        if device is None or (self.source and device == self.device):
            return self
        tables = {"lengths": self.lengths, "keep": self.keep, "left_pads": self.left_pads}
        moved: dict[str, Any] = {
            name: table.to(device, non_blocking=non_blocking)
            for name, table in tables.items()
            if table is not None
        }
        return dataclasses.replace(self, moved_to=device, **moved)
