"""FlashAttention-2's forward and backward passes as separate functions, outside autograd.

Code that spreads a sequence over GPUs calls these. It merges the forward results of several blocks
of keys, and gives each block's backward pass the merged output and LSE.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc.torch import _flash
from attnc.torch._eager import replay
from attnc.torch._eager.arguments import check_plain, expect
from attnc.torch._provided.conventions import forward_only, window_of
from attnc.torch._provided.weights import with_weights

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _options(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
) -> dict[str, Any]:
    return {
        "dropout_p": dropout_p,
        "softmax_scale": scale,
        "causal": causal,
        "window_size": window_of(window),
        "softcap": softcap,
        "alibi_slopes": slopes,
        "return_attn_probs": True,
    }


def _lengths(*values: object) -> dict[str, Any]:
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    return dict(zip(names, values, strict=True))


def _seeds(rng_state: Tensor | None, q: Tensor) -> list[Tensor]:
    if rng_state is None:
        raise InvalidArgumentError("with dropout, pass the rng_state that the forward pass gave")
    check_plain("rng_state", rng_state, "q", q)
    expect("rng_state", rng_state, [2], [torch.int64])
    return [rng_state.contiguous().view(torch.int32)[:2]]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(
    function: Callable[..., Any], qkv: Sequence[Tensor], options: dict[str, Any], weighs: bool
) -> _Results:
    """The output, the LSE, any weights, and the generator's state, which holds the seed."""
    check_plain("q", q := qkv[0], "q", q)
    drops = bool(options["dropout_p"])
    if drops:
        state = torch.randint(2**31, (4,), dtype=torch.int32, device=q.device).view(torch.int64)
    else:
        state = q.new_empty(2, dtype=torch.int64)

    def call(tensors: Sequence[Tensor]) -> Any:
        named = dict(zip("qkv", tensors, strict=True)) | options
        return with_weights(function, named) if drops and weighs else function(**named)

    seeds = _seeds(state, q) if drops else []
    run = functools.partial(replay.forward, call, qkv, seeds)
    out, lse, weights = forward_only("a forward pass called on its own", run, qkv)
    return out, lse, weights, state


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _backward(
    function: Callable[..., Any],
    tensors: Sequence[Tensor],
    targets: Sequence[Tensor | None],
    options: dict[str, Any],
    rng_state: Tensor | None,
) -> Tensor:
    """Fills the `targets` with the gradients of q, k and v, and gives each row's dout . out."""
    for name, tensor in zip(("dout", "q", "k", "v", "out", "softmax_lse"), tensors, strict=True):
        check_plain(name, tensor, "dout", tensors[0])
    dout, q, k, v, out, lse = tensors
    for name, tensor in ("dout", dout), ("out", out):
        expect(name, tensor, [*q.shape[:-1], v.shape[-1]], [q.dtype])
    expect("softmax_lse", lse, [*q.shape[:-3], *q.shape[-3:-1][::-1]], [torch.float32])
    for name, target, tensor in zip(("dq", "dk", "dv"), targets, (q, k, v), strict=True):
        if target is not None:
            check_plain(name, target, "q", q)
            expect(name, target, tensor.shape, [tensor.dtype])
    gradients = replay.backward(
        lambda qkv: function(*qkv, **options)[:2],
        (q, k, v),
        _seeds(rng_state, q) if options["dropout_p"] else [],
        [target is not None for target in targets],
        (out.detach().contiguous(), lse.detach().contiguous()),
        [dout],
    )
    with torch.no_grad():
        products = (dout * out.float()).sum(-1).mT
        for target, gradient in zip((x for x in targets if x is not None), gradients, strict=True):
            target.copy_(gradient)
    return products


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Results:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    results: _Results = _forward(_flash.flash_attn_func, (q, k, v), options, return_softmax)
    return results


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> _Results:
    """Rows of no sequence are always zero, and attnc chooses the splits."""
    if leftpad_k is not None:
        raise UnsupportedError("packed keys take no leftpad_k; call flash_attn_with_kvcache")
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= {"block_table": block_table, "seqused_k": seqused_k}
    results: _Results = _forward(_flash.flash_attn_varlen_func, (q, k, v), options, return_softmax)
    return results


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Any:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options["deterministic"] = deterministic
    tensors = dout, q, k, v, out, softmax_lse
    return _backward(_flash.flash_attn_func, tensors, (dq, dk, dv), options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Any:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options["deterministic"] = deterministic
    tensors = dout, q, k, v, out, softmax_lse
    return _backward(_flash.flash_attn_varlen_func, tensors, (dq, dk, dv), options, rng_state)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
