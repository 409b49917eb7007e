"""FlashAttention-3's `qv`, as MLA: q k^T + qv v^T is [qv, q] [v, k]^T."""

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc.torch._eager.arguments import check_plain, expect


def are_adjacent(v: Tensor, k: Tensor) -> bool:
    """Whether each row of `k` lies right after that of `v`, as in an engine's latent cache."""
    axes = zip(v.shape, v.stride(), k.stride(), strict=True)
    return (
        v.untyped_storage().data_ptr() == k.untyped_storage().data_ptr()
        and k.storage_offset() == v.storage_offset() + v.shape[-1]
        and v.stride(-1) == 1
        and all(size == 1 or ours == theirs for size, ours, theirs in axes)
    )


def joined(v: Tensor, k: Tensor, names: tuple[str, str]) -> Tensor:
    """Each row of `v` and then that of `k`: a view if they are adjacent, and else a copy."""
    check_plain(names[0], v, names[1], k)
    expect(names[0], v, [*k.shape[:-1], "size"], [k.dtype])
    if are_adjacent(v, k):
        return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([v, k], -1)


def as_latent(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor, descales: tuple[Tensor | None, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of the same attention without `qv`."""
    if any(x is not None for x in descales):
        raise UnsupportedError("qv takes no descales; pass 16-bit tensors")
    queries, keys = joined(qv, q, ("qv", "q")), joined(v, k, ("v", "k"))
    if qv.shape[-1] != v.shape[-1]:
        raise InvalidArgumentError(
            f"qv has size {qv.shape[-1]} and the values {v.shape[-1]}; they must be equal"
        )
    return queries, keys, keys[..., : v.shape[-1]]
