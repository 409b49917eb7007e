"""Attention across the ranks of torch.distributed: by sequence in a ring, or by head or batch."""

from attnc.torch.distributed._ring import ring_attention
from attnc.torch.distributed._sequence import shard_sequence, unshard_sequence
from attnc.torch.distributed._shards import on_shards

__all__ = ["on_shards", "ring_attention", "shard_sequence", "unshard_sequence"]
