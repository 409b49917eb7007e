"""attnc as PyTorch's own flash implementation. Each function has the schema of an aten op."""

import functools
import inspect
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import attention

from attnc._errors import UnsupportedError
from attnc.torch._eager import replay
from attnc.torch._eager.replay import Function, strided_like
from attnc.torch._flash import _NO_CACHE
from attnc.torch._sdpa import scaled_dot_product_attention
from attnc.torch._serve import attend

_ALL = True, True, True
# The backward op isn't given the forward op's tables. It is given the `unused` result, whose
# storage is noted here with a table's name: compiled, that op can't tell that it will train.
_had_table: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()


def _no_gradient(table: str) -> UnsupportedError:
    return UnsupportedError(
        f"PyTorch doesn't pass {table} to its backward op; call attnc.torch's flash_attn functions"
    )


def _flash(
    offsets: Sequence[Tensor | None],
    longest: Sequence[int | None],
    dropout_p: float,
    causal: bool,
    scale: float | None,
    window: Sequence[int | None] = (None, None),
    slopes: Tensor | None = None,
    splits: int = 0,
    pages: Tensor | None = None,
    used: Tensor | None = None,
    out: Tensor | None = None,
) -> Function:
    """On [batch, length, heads, size], or on packed sequences."""
    packed = offsets[0] is not None or offsets[1] is not None
    sides = tuple(-1 if side is None else max(side, -1) for side in window)
    for name, table in ("seqused_k", used), ("block_table", pages):
        if table is not None and not packed:
            raise UnsupportedError(f"{name} is for packed queries; pass cum_seq_q too")
    kind, longest = ("varlen", longest) if packed else ("dense", (None, None))
    settings = kind, scale, causal, sides, 0.0, False, splits, *longest, True
    tables = *_NO_CACHE, pages, *offsets, slopes
    return lambda qkv: attend((*qkv, *tables), settings, dropout_p, seqused_k=used, out=out)


def _top_left(dropout_p: float, causal: bool, scale: float | None, mask: Any = None) -> Function:
    options = mask, dropout_p, causal, scale, True
    return lambda x: scaled_dot_product_attention(x[0], x[1], x[2], *options, return_lse=True)


def _bottom_right(
    query: Tensor, key: Tensor, dropout_p: float, causal: bool, scale: float | None
) -> tuple[Function, bool]:
    """The CUDA ops align the last query with the last key. Also whether heads must go inside."""
    if causal and query.shape[2] != key.shape[2]:
        return _flash((None, None), (None, None), dropout_p, causal, scale), True
    return _top_left(dropout_p, causal, scale), False


def _swapped(swap: bool, *tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) if swap else x for x in tensors]


def _laid_out_as(out: Tensor, query: Tensor) -> Tensor:
    """With the strides that compiled code expects. The values may be wider or narrower."""
    if out.shape == query.shape:
        return strided_like(out, query)
    order = sorted(range(query.ndim), key=lambda axis: query.stride(axis) or math.inf)[::-1]
    return torch.empty_permuted(out.shape, order, dtype=out.dtype, device=out.device).copy_(out)


def _seeds(rng_state: Tensor, dropout_p: float) -> list[Tensor]:
    return [rng_state.view(torch.int32)[:2]] if dropout_p else []


def _extra_results(query: Tensor, dropout_p: float, return_debug_mask: bool) -> list[Tensor]:
    """The generator's state, which holds the seed, and two placeholders."""
    if return_debug_mask:
        raise UnsupportedError("return_debug_mask asks for weights, which attnc never stores")
    if dropout_p:
        state = torch.randint(2**31, (4,), dtype=torch.int32, device=query.device)
        state = state.view(torch.uint64)
    else:
        state = query.new_empty(2, dtype=torch.uint64)
    return [state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)]


def _flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    extras = _extra_results(query, dropout_p, return_debug_mask)
    tables = {"seqused_k": seqused_k, "block_table": block_table, "alibi_slopes": alibi_slopes}
    for name in (name for name, table in tables.items() if table is not None):
        if any(x.requires_grad for x in (query, key, value)):
            raise _no_gradient(name)
        _had_table[extras[1].untyped_storage()] = name
    options = dropout_p, is_causal, scale, (window_size_left, window_size_right), alibi_slopes
    function = _flash(
        (cum_seq_q, cum_seq_k), (max_q, max_k), *options, num_splits or 0, block_table, seqused_k
    )
    out, lse = replay.forward(function, (query, key, value), _seeds(extras[0], dropout_p))
    return _laid_out_as(out, query), lse, *extras


def _flash_attention_forward_no_dropout_inplace(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Tensor:
    if dropout_p or return_debug_mask:
        raise UnsupportedError(
            "this op returns only the LSE; leave dropout_p and return_debug_mask out"
        )
    options = 0.0, is_causal, scale, (window_size_left, window_size_right), alibi_slopes
    function = _flash(
        (cum_seq_q, cum_seq_k),
        (max_q, max_k),
        *options,
        num_splits or 0,
        block_table,
        seqused_k,
        out,
    )
    return replay.forward(function, (query, key, value), [])[1]


def _flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if _had_table and (table := _had_table.get(unused.untyped_storage())):
        raise _no_gradient(table)
    options = dropout_p, is_causal, scale, (window_size_left, window_size_right)
    function = _flash((cum_seq_q, cum_seq_k), (max_q, max_k), *options)
    saved = _seeds(rng_state, dropout_p), _ALL, (out, logsumexp)
    upstream = [grad_out] if grad_logsumexp is None else [grad_out, grad_logsumexp]
    return tuple(replay.backward(function, (query, key, value), *saved, upstream))


def _scaled_dot_product_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    extras = _extra_results(query, dropout_p, return_debug_mask)
    function, swap = _bottom_right(query, key, dropout_p, is_causal, scale)
    seeds = _seeds(extras[0], dropout_p)
    out, lse = replay.forward(function, _swapped(swap, query, key, value), seeds)
    out = _laid_out_as(_swapped(swap, out)[0], query)
    return out, lse, None, None, query.shape[2], key.shape[2], *extras


def _scaled_dot_product_flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    philox_seed: Tensor,
    philox_offset: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    function, swap = _bottom_right(query, key, dropout_p, is_causal, scale)
    *operands, out, grad_out = _swapped(swap, query, key, value, out, grad_out)
    saved = _seeds(philox_seed, dropout_p), _ALL, (out, logsumexp)
    return tuple(_swapped(swap, *replay.backward(function, operands, *saved, [grad_out])))


def _heads_inside(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _scaled_dot_product_flash_attention_for_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    if dropout_p:
        raise UnsupportedError("PyTorch's flash op for the CPU keeps no seed, so it has no dropout")
    function = _top_left(0.0, is_causal, scale, attn_mask)
    out, lse = replay.forward(function, (query, key, value), [])
    return strided_like(out, query), _heads_inside(lse)


def _scaled_dot_product_flash_attention_for_cpu_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    if dropout_p:
        raise UnsupportedError("PyTorch's flash op for the CPU keeps no seed, so it has no dropout")
    function = _top_left(0.0, is_causal, scale, attn_mask)
    found = replay.backward(function, (query, key, value), [], _ALL, (out, logsumexp), [grad_out])
    return tuple(map(_heads_inside, found))


_CUDA_OPS = tuple(
    function
    for function in (
        _flash_attention_forward,
        _flash_attention_forward_no_dropout_inplace,
        _flash_attention_backward,
        _scaled_dot_product_flash_attention,
        _scaled_dot_product_flash_attention_backward,
    )
    if hasattr(torch.ops.aten, function.__name__)
)
_CPU_OPS = (
    _scaled_dot_product_flash_attention_for_cpu,
    _scaled_dot_product_flash_attention_for_cpu_backward,
)


class _Override:
    """PyTorch holds it while it is active. On some GPUs, it would try cuDNN before flash."""

    def __init__(self, cpu: bool) -> None:
        library: Any = torch.library.Library
        self._library = library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key, functions in ("CUDA", _CUDA_OPS), ("CPU", _CUDA_OPS + _CPU_OPS if cpu else ()):
                for function in functions:
                    self._library.impl(function.__name__, _as_kernel(function), key)
        self._used_cudnn = torch._C._get_cudnn_sdp_enabled()
        torch._C._set_sdp_use_cudnn(False)

    def remove(self) -> None:
        self._library._destroy()
        torch._C._set_sdp_use_cudnn(self._used_cudnn)


def _as_kernel(function: Any) -> Any:
    """The dispatcher passes a later PyTorch's new keywords only where a caller sets them."""
    known = inspect.signature(function).parameters.keys()

    def kernel(*args: Any, **keywords: Any) -> Any:
        if newer := keywords.keys() - known:
            raise UnsupportedError(
                f"attnc doesn't apply {', '.join(sorted(newer))} of aten::{function.__name__}; "
                "leave that out, or call torch.nn.attention.restore_flash_attention_impl()"
            )
        return function(*args, **keywords)

    # Dynamo would trace an op's Python where it runs between two of its graphs.
    return _disable_dynamo(kernel)


def use_as_flash_attention(*, cpu: bool = False) -> None:
    """Makes PyTorch's flash attention ops run attnc's kernels, in all threads.

    It also switches off PyTorch's cuDNN attention, which would be chosen first on some GPUs.
    `torch.nn.attention.restore_flash_attention_impl()` undoes both.

    Args:
        cpu: also serve CPU tensors, on the interpreter. That is for tests.

    Raises:
        attnc.UnsupportedError: if PyTorch is older than 2.11.
    """
    if not hasattr(attention, "restore_flash_attention_impl"):
        raise UnsupportedError(
            f"PyTorch {torch.__version__} can't swap its flash attention; upgrade to 2.11 or later"
        )
    attention.register_flash_attention_impl("attnc", register_fn=functools.partial(_Override, cpu))
    attention.activate_flash_attention_impl("attnc")
