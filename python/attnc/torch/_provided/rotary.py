"""`flash_attn.layers.rotary`: the rotary embedding in plain PyTorch, computed in float32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _halves(x: Tensor, interleaved: bool) -> Sequence[Tensor]:
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _whole(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of columns, rotated by a right angle."""
    first, second = _halves(x, interleaved)
    return _whole(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """On [..., heads, size], in the tensors' own types. The angles are [..., rotary size / 2]."""
    size = 2 * cos.shape[-1]
    if size > x.shape[-1] or cos.shape != sin.shape:
        raise InvalidArgumentError(
            f"cos is {list(cos.shape)} and sin {list(sin.shape)}; they must be alike, with at most "
            f"half of the {x.shape[-1]} columns of a head"
        )
    first, second = _halves(x[..., :size], interleaved)
    cos, sin = cos[..., None, :], sin[..., None, :]
    rotated = _whole(first * cos - second * sin, second * cos + first * sin, interleaved)
    return torch.cat([rotated, x[..., size:]], -1)


def positions_of(
    x: Tensor, first: int | Tensor, cu_seqlens: Tensor | None, advances: bool = True
) -> Tensor:
    """Of each token of [batch, length, heads, size], or of packed ones. `first` is each sequence's.

    A packed row of no sequence gets 0.
    """
    sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(first, Tensor) and first.shape != (sequences,):
        raise InvalidArgumentError(
            f"the first rotary positions are {list(first.shape)}; they must be [{sequences}], with "
            "one for each sequence"
        )
    rows = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return rows * advances + (first[:, None] if isinstance(first, Tensor) else first)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), rows, right=True)
    own = first[sequence] if isinstance(first, Tensor) else first
    positions = (rows - cu_seqlens[sequence]) * advances + own
    return positions.where((cu_seqlens[0] <= rows) & (rows < cu_seqlens[-1]), 0)


def rotated_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A token whose position has no angles becomes NaN."""
    rows = positions.clamp(0, len(cos) - 1)
    cos = cos[rows].float().masked_fill((rows != positions)[..., None], math.nan)
    rotated = apply_rotary_emb_torch(x.float(), cos, sin[rows].float(), interleaved)
    if x.itemsize == 1:  # an 8-bit type saturates, as in a kernel
        rotated = rotated.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    return rotated.to(x.dtype)


def _in_place(x: Tensor, result: Tensor) -> Tensor:
    """Autograd lets no leaf change, nor a part of a split. Those change unseen."""
    if not (x.requires_grad and x.is_leaf):
        try:
            return x.copy_(result)
        except RuntimeError:
            pass
    x.detach().copy_(result)
    return result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates [batch, length, heads, size], or with `cu_seqlens` [total length, heads, size].

    A sequence's token t gets row seqlen_offsets + t of `cos` and `sin`.
    """
    longest = x.shape[-3] if cu_seqlens is None else max_seqlen or 0
    needed = longest + (0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    if needed > len(cos):
        raise InvalidArgumentError(f"cos has {len(cos)} rows, and the positions need {needed}")
    result = rotated_at(x, positions_of(x, seqlen_offsets, cu_seqlens), cos, sin, interleaved)
    return _in_place(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    """From [batch, length, 3, heads, size], or [batch, length, num_heads_q + 2 kv heads, size]."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return qkv.unbind(2)
    others = qkv.shape[2] - num_heads_q if qkv.ndim == 4 and num_heads_q else 0
    if others < 1 or others % 2:
        raise InvalidArgumentError(
            f"qkv is {list(qkv.shape)} and num_heads_q is {num_heads_q}; it must be [batch, "
            "length, 3, heads, size], or [batch, length, num_heads_q + 2 * kv heads, size]"
        )
    return torch.split(qkv, [qkv.shape[2] - others, others // 2, others // 2], 2)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and the keys in place. The keys may have angles of their own."""
    q, k, v = split_qkv(qkv, num_heads_q)
    of_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    k = apply_rotary_emb(k, *of_keys, interleaved, seqlen_offsets=seqlen_offsets)
    return _in_place(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of [batch, length, 2, heads, size] in place."""
    k, v = kv.unbind(2)
    k = apply_rotary_emb(k, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _in_place(kv, torch.stack([k, v], 2))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the angles, and rotates in place. `scale_base` adds XPos's decay.

    Models reach into its tables, so those and the methods that fill them have FlashAttention's
    names.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = (self._shares(device) + 0.4) / 1.4 if scale_base is not None else None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0, dim // 2, device=device)
        self._cos_k_cached = self._sin_k_cached = self._cos_cached

    def _shares(self, device: torch.device | str | None) -> Tensor:
        """How far along the head each pair of columns is, from 0 to 1."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._shares(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        is_usable = (held.device, held.dtype) == (device, dtype)
        if is_usable and seqlen <= len(held) and not (self.training and held.is_inference()):
            return
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        is_exact = self.inv_freq.dtype == torch.float32  # casting a model rounds its buffers
        angles = positions * (self.inv_freq if is_exact else self._compute_inv_freq(device))
        gain = torch.ones((), device=device)
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.float().pow((positions - seqlen // 2) / self.scale_base)
        waves = angles.cos(), angles.sin()
        self._cos_cached, self._sin_cached = ((x * gain).to(dtype) for x in waves)
        self._cos_k_cached, self._sin_k_cached = ((x / gain).to(dtype) for x in waves)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, `qkv` is the queries alone. Offsets in a tensor need `max_seqlen` once."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        of_queries = of_keys = self._cos_cached, self._sin_cached
        if self.scale is not None:
            of_keys = self._cos_k_cached, self._sin_k_cached
        options = self.interleaved, seqlen_offset
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_queries, *of_keys, *options, num_heads_q)
        q = apply_rotary_emb(qkv, *of_queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_keys, *options)
