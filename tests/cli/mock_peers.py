"""FlashAttention-3, FlashAttention-4 and FlashMLA in plain PyTorch, with their own conventions.

Each takes only the keywords that the benchmarks pass, under the real function's names.
"""

import functools
import math
from collections import namedtuple
from types import SimpleNamespace

import torch

Lists = namedtuple("Lists", "counts blocks full_counts full_blocks block_size")


def _attend(q, k, v, scale=None, causal=False, left=None, softcap=0.0, adjust=None):
    """One sequence, in [tokens, heads, size] tensors. The last query sits at the last key."""
    q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    s = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    if adjust:
        s = torch.stack([adjust(h, head) for h, head in enumerate(s)])
    behind = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
    hidden = ((behind < 0) & causal) | (behind > (math.inf if left is None else left))
    return (s.masked_fill(hidden, -math.inf).softmax(-1) @ v).transpose(0, 1).bfloat16()


def _sequences(x, starts, table=None, lengths=None):
    if table is None:
        assert x.ndim == 3 and starts.dtype == torch.int32
        return x.float().split(starts.diff().tolist())
    assert table.dtype == lengths.dtype == torch.int32 and table.min() >= 0
    return [x.float()[row].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)]


def fa3_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, *, fa_version,
    seqused_k=None, q_v=None, softmax_scale=None, causal=False, window_size=(None, None),
    softcap=0.0, block_table=None, scheduler_metadata=None,
    q_descale=None, k_descale=None, v_descale=None,
):  # fmt: skip
    assert fa_version == 3 and q.dtype == k.dtype == v.dtype
    assert (cu_seqlens_k is None) != (seqused_k is None)
    batch, scale = len(cu_seqlens_q) - 1, softmax_scale or q.shape[-1] ** -0.5
    if scheduler_metadata:
        sizes = batch, max_seqlen_q, max_seqlen_k, q.shape[1], k.shape[2], q.shape[2], v.shape[3]
        assert scheduler_metadata == (*sizes, q.dtype, k.shape[1], causal)
    if q_v is not None:
        q, k = torch.cat((q, q_v), -1), torch.cat((k, v), -1)
    queries, outs = _sequences(q, cu_seqlens_q), []
    keys, values = (_sequences(x, cu_seqlens_k, block_table, seqused_k) for x in (k, v))
    assert max(map(len, queries)) <= max_seqlen_q and max(map(len, keys)) <= max_seqlen_k
    for b, qkv in enumerate(zip(queries, keys, values, strict=True)):
        if q.dtype == torch.float8_e4m3fn:
            descales = q_descale, k_descale, v_descale
            assert all(x.shape == (batch, k.shape[-2]) for x in descales)
            qkv = [
                x * by[b].repeat_interleave(x.shape[1] // k.shape[-2])[:, None]
                for x, by in zip(qkv, descales, strict=True)
            ]
        outs.append(_attend(*qkv, scale, causal, window_size[0], softcap))
    return torch.cat(outs)


def fa3_plan(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens,
    qkv_dtype, headdim_v, cu_seqlens_q, page_size, causal,
):  # fmt: skip
    sizes = batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, headdim_v
    return (*sizes, qkv_dtype, page_size, causal)


def _listed(counts, blocks, size):
    """[batch or 1, heads or 1, queries, keys]"""
    used = torch.arange(blocks.shape[-1]) < counts[..., None]
    table = torch.zeros_like(used).scatter(-1, blocks.long(), used)
    return table.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)


def fa4_dense(
    q, k, v, *, causal=False, window_size=(None, None), softcap=0.0, score_mod=None,
    score_mod_bwd=None, mask_mod=None, aux_tensors=None,
    block_sparse_tensors=None, block_sparse_tensors_bwd=None,
):  # fmt: skip
    assert score_mod_bwd or not (score_mod and q.requires_grad)
    if lists := block_sparse_tensors:
        some, whole = (_listed(*x, lists.block_size) for x in (lists[:2], lists[2:4]))
        assert torch.equal(_listed(*block_sparse_tensors_bwd[:2], lists.block_size), some.mT)

    def adjust(b, h, s):
        i = torch.arange(len(s))
        at = [torch.as_tensor(x)[None] for x in (b, h, i[:, None], i[None, :])]  # vectors of one
        if score_mod:
            s = score_mod(s, *at, None, aux_tensors).view_as(s)
        if not lists:
            return s
        kept = mask_mod(*at, None, aux_tensors).view_as(s) if mask_mod else True
        own = b % some.shape[0], h % some.shape[1]
        return s.masked_fill(~(whole[own] | (some[own] & kept)), -math.inf)

    options = None, causal, window_size[0], softcap
    outs = [
        _attend(q[b], k[b], v[b], *options, functools.partial(adjust, b)) for b in range(len(q))
    ]
    return torch.stack(outs), None


def fa4_varlen(
    q, k, v, *, max_seqlen_q, max_seqlen_k, causal,
    cu_seqlens_q=None, cu_seqlens_k=None, seqused_k=None, page_table=None,
):  # fmt: skip
    assert q.dtype == k.dtype == v.dtype
    queries = q if cu_seqlens_q is None else _sequences(q, cu_seqlens_q)
    keys, values = (_sequences(x, cu_seqlens_k, page_table, seqused_k) for x in (k, v))
    outs = [_attend(*qkv, causal=causal) for qkv in zip(queries, keys, values, strict=True)]
    return torch.cat(outs).view_as(q), None


def flash_mla(q, k_cache, block_table, cache_seqlens, head_dim_v, plan, *, causal):
    assert plan == "plan"
    pairs = zip(q, _sequences(k_cache, None, block_table, cache_seqlens), strict=True)
    return torch.stack([_attend(x, k, k[..., :head_dim_v], causal=causal) for x, k in pairs]), None


_CUTE = SimpleNamespace(
    jit=lambda function: function, math=SimpleNamespace(exp2=lambda x, fastmath: x.exp2())
)
MODULES = {
    "vllm.vllm_flash_attn": SimpleNamespace(
        flash_attn_varlen_func=fa3_varlen, get_scheduler_metadata=fa3_plan
    ),
    "vllm.third_party.flashmla.flash_mla_interface": SimpleNamespace(
        get_mla_metadata=lambda: ("plan", None), flash_mla_with_kvcache=flash_mla
    ),
    "flash_attn.cute": SimpleNamespace(
        flash_attn_func=fa4_dense, flash_attn_varlen_func=fa4_varlen
    ),
    "flash_attn.cute.block_sparsity": SimpleNamespace(BlockSparseTensorsTorch=Lists),
    "flash_attn.cute.utils": SimpleNamespace(scalar_to_ssa=lambda x, dtype: x.to(dtype)[None]),
    "cutlass": SimpleNamespace(
        cute=_CUTE,
        Int32=torch.int32,
        Float32=torch.float32,
        min=torch.clamp_max,
        max=torch.clamp_min,
    ),
}
