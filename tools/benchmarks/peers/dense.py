"""The peers on [batch, heads, seq, dim] tensors. Each function prepares a call."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.clock import Call
from benchmarks.contest import Contender
from benchmarks.inputs import offsets
from benchmarks.peers import load

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    """One of PyTorch's back ends. The call raises RuntimeError for a shape that it doesn't take."""

    def call() -> Tensor:
        with sdpa_kernel(BACKENDS[name]):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
            )

    return call


def fa4(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Call:
    attend = load("fa4").flash_attn_func
    return lambda: attend(*(x.transpose(1, 2) for x in (q, k, v)), **options)[0].transpose(1, 2)


def fa3(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Call:
    """vLLM's build takes only packed sequences."""
    batch, _, seq, _ = q.shape
    rows = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    attend = fa3_packed(rows, offsets(batch, seq, q.device), seq, **options)
    return lambda: attend().unflatten(0, (batch, seq)).transpose(1, 2)


def _sequences(starts: Tensor, longest: int) -> dict[str, Any]:
    lengths = {"max_seqlen_q": longest, "max_seqlen_k": longest}
    return {"cu_seqlens_q": starts, "cu_seqlens_k": starts, **lengths}


def fa3_packed(qkv: list[Tensor], starts: Tensor, longest: int, **options: Any) -> Call:
    """Within each sequence of [total, heads, dim] tensors."""
    attend = load("fa3").flash_attn_varlen_func
    return partial(attend, *qkv, **_sequences(starts, longest), **options, fa_version=3)


def fa4_packed(qkv: list[Tensor], starts: Tensor, longest: int, **options: Any) -> Call:
    attend = partial(load("fa4").flash_attn_varlen_func, *qkv, **_sequences(starts, longest))
    return lambda: attend(**options)[0]


_PLAIN: dict[str, Callable[..., Call]] = {
    **{name: partial(sdpa, name) for name in BACKENDS},
    "fa3": fa3,
    "fa4": fa4,
}


def plain(
    names: Iterable[str], qkv: Iterable[Tensor], causal: bool, is_right: Callable[[Any], bool]
) -> list[Contender]:
    return [Contender(x, partial(_PLAIN[x], *qkv, causal=causal), is_right) for x in names]
