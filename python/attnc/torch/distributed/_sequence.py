"""Which tokens of a sequence each rank holds."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from attnc._errors import InvalidArgumentError
from attnc.torch.distributed._peers import Peers

Layout = Literal["zigzag", "contiguous"]


def chunks_of(rank: int, ranks: int, layout: Layout) -> tuple[int, ...]:
    """The numbers of a rank's chunks, among the equal chunks of the whole sequence."""
    if layout == "zigzag":  # an early chunk and a late one, which see equally many keys together
        return rank, 2 * ranks - 1 - rank
    if layout == "contiguous":
        return (rank,)
    raise InvalidArgumentError(f"layout is {layout!r}; use 'zigzag' or 'contiguous'")


def chunk_length(name: str, length: int, chunks: int) -> int:
    if length % chunks or not length:
        raise InvalidArgumentError(
            f"{name} has {length} tokens, which don't make {chunks} equal chunks; pad the sequence "
            "before sharding it"
        )
    return length // chunks


def shard_sequence(
    tensor: Tensor, dim: int, *, group: dist.ProcessGroup | None = None, layout: Layout = "zigzag"
) -> Tensor:
    """A copy of this rank's tokens of a whole sequence. Nothing is sent.

    Args:
        tensor: the same on every rank: token ids, labels, positions or activations.
        dim: the dimension of the tokens.
        group: the ranks that share the sequence; by default, all.
        layout: "zigzag" gives rank r of n the chunks r and 2n - 1 - r of 2n, which balances a
            causal mask. "contiguous" gives it chunk r of n.
    """
    peers = Peers(group, tensor.device)
    own = chunks_of(peers.rank, peers.size, layout)
    length = chunk_length("tensor", tensor.size(dim), len(own) * peers.size)
    return torch.cat([tensor.narrow(dim, n * length, length) for n in own], dim)


def unshard_sequence(
    tensor: Tensor,
    dim: int,
    *,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "zigzag",
    check: bool = False,
) -> Tensor:
    """The whole sequence, on every rank: the inverse of `shard_sequence`.

    A shard's gradient is its own part of this rank's gradient for the whole, which is right where
    all ranks go on to compute the same loss. `check` is as in `ring_attention`.
    """
    peers = Peers(group, tensor.device)
    facts = {"the shape": list(tensor.shape), "the dtype": tensor.dtype, "layout": layout}
    peers.agree(facts, check)
    length = chunk_length("tensor", tensor.size(dim), len(chunks_of(0, peers.size, layout)))
    chunks: dict[int, Tensor] = {}
    for rank, part in enumerate(peers.gather(tensor)):
        numbers = chunks_of(rank, peers.size, layout)
        chunks.update(zip(numbers, torch.split(part, length, dim), strict=True))
    return torch.cat([chunks[n] for n in sorted(chunks)], dim)
