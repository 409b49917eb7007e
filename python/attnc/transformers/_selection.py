"""What a sparse model gets in the place of the dense mask that it would make of its lists."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnc.transformers._dense import DenseOnUse

_BUILDER = "build_attention_mask_from_topk"
# For any implementation but "eager" and "sdpa", these give blocks, and leave the padding out.
_BLOCK_INDEXERS = {"MiniMaxM3VLIndexer"}


class _AsSdpa:
    """A config that names "sdpa" whenever the real one names attnc."""

    def __init__(self, config: Any) -> None:
        self.real = config

    @property
    def _attn_implementation(self) -> Any:
        name = self.real._attn_implementation
        return "sdpa" if name == "attnc" else name

    @_attn_implementation.setter
    def _attn_implementation(self, name: Any) -> None:
        self.real._attn_implementation = name

    def __getattr__(self, name: str) -> Any:
        if name == "real" or name.startswith("__"):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.real, name)


@dataclasses.dataclass(eq=False)
class Selection(DenseOnUse):
    """Each query sees the keys that its list names, and no other term applies.

    Attributes:
        shape: of the dense mask that this stands for.
        lists: [batch, groups of heads, queries, count].
        build: Transformers' own function, given all but the config.
    """

    shape: tuple[int, int, int, int]
    lists: Tensor
    config: Any
    build: Callable[[Any], Tensor]
    built: Tensor | None = None  # the dense mask, once the model has used this as one

    def booleans(self) -> Tensor:
        """The mask that Transformers builds for `sdpa`, with a head for each group."""
        return self.build(_AsSdpa(self.config))

    def dense(self) -> Tensor:
        if self.built is None:
            repeats = self.shape[1] // self.lists.shape[1]
            self.built = self.build(self.config).repeat_interleave(repeats, 1)
        return self.built

    def repeat_interleave(self, repeats: Any, dim: int | None = None) -> Any:
        if self.built is not None or dim != 1 or not isinstance(repeats, int):
            return self.dense().repeat_interleave(repeats, dim)
        batch, heads, queries, keys = self.shape
        return Selection(
            (batch, heads * repeats, queries, keys), self.lists, self.config, self.build
        )


def defer_masks() -> None:
    """Transformers has no hook for this. A model that doesn't name attnc is left as it is."""
    original = getattr(masking_utils, _BUILDER, None)
    if original is None:
        return

    def selection(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        lists = topk_indices[:, None] if topk_indices.ndim == 3 else topk_indices
        batch, groups, queries, _ = lists.shape

        def build(own: Any) -> Any:
            return original(own, topk_indices, query_states, kv_length)

        return Selection((batch, groups, queries, kv_length), lists, config, build)

    @functools.wraps(original)
    def builder(config: Any, *args: Any, **options: Any) -> Any:
        make = selection if config._attn_implementation == "attnc" else original
        return make(config, *args, **options)

    for module in list(sys.modules.values()):  # those that have imported it by name
        if getattr(module, "__dict__", {}).get(_BUILDER) is original:
            setattr(module, _BUILDER, builder)


def list_tokens(model: torch.nn.Module) -> None:
    """Has its indexers list the visible tokens of their blocks, as they do for eager attention."""
    part: Any
    for part in model.modules():
        if type(part).__name__ in _BLOCK_INDEXERS and not isinstance(part.config, _AsSdpa):
            part.config = _AsSdpa(part.config)
