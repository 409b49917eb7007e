"""Quantized caches, and appending to a cache."""

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, assert_requests, offsets

import attnc.torch as at
from attnc import _library as c
from attnc._handles import Attention, compile_attention
from attnc.torch._eager.arguments import as_given
from attnc.torch._eager.launcher import DTYPES, Launcher, place_of

FORMATS = [
    ("e4m3", "tensor", torch.float32),
    ("e4m3", "token", torch.float32),
    ("e5m2", "head", torch.float32),
    ("int8", "head", torch.bfloat16),
    ("int8", "token", torch.float16),
    ("int6", 16, torch.bfloat16),
    ("int4", 32, torch.float16),
    ("int4", "tensor", torch.float32),
]
# The largest code, over the widest gap between two.
STEPS = {"e4m3": 14, "e5m2": 7, "int8": 127, "int6": 31, "int4": 7}


class Quantized:
    """A cache's keys or values as codes, in its layout. Unused slots get NaN where they can."""

    def __init__(self, cache, numbers, codes, by, scale_dtype):
        self._cache, self._codes = cache, codes
        stored, self.scales = at.quantize_cache(numbers, codes, by, scale_dtype)
        self.pool, self._by_row = cache.pooled(stored), self.scales.ndim > 2
        if self._by_row:
            self.scales = cache.pooled(self.scales.masked_fill(numbers[..., :1].isnan(), torch.nan))

    def numbers(self):
        scales = self._cache.unpooled(self.scales) if self._by_row else self.scales
        return at.dequantize_cache(self._cache.unpooled(self.pool), self._codes, scales)


def quantized(cache, *format):
    k, v = (Quantized(cache, x, *format) for x in (cache.k, cache.v))
    cache.k, cache.v = k.numbers(), v.numbers()
    return k, v, {"k_descale": k.scales, "v_descale": v.scales}


def turned(x, cos, sin, positions, interleaved):
    """[tokens, heads, size] at these positions."""
    cos, sin, pairs = cos[positions, None].double(), sin[positions, None].double(), cos.shape[1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result, a, b = x.double(), x[..., first], x[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, b * cos + a * sin
    return result.to(x.dtype)


def angles(device, pairs, dtype):
    turns = 7 * torch.rand(400, pairs, device=device)
    return turns.cos().to(dtype), turns.sin().to(dtype)


def test_packed_codes_have_their_lowest_bits_first():
    row = torch.tensor([1.0, -1, 7, -7] * 4)[None, None]
    assert at.quantize_cache(row, "int4")[0][0, 0, :2].tolist() == [0xF1, 0x97]
    row = torch.tensor([1.0, -1, 31, -31] * 4)[None, None]
    assert at.quantize_cache(row, "int6")[0][0, 0, :3].tolist() == [0xC1, 0xFF, 0x85]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_quantizing_loses_half_a_step_at_most(format):
    numbers = torch.randn(3, 20, 2, 64)
    codes, scales = at.quantize_cache(numbers, *format)
    miss = at.dequantize_cache(codes, format[0], scales) - numbers
    assert miss.abs().max() <= 0.51 * numbers.abs().max() / STEPS[format[0]]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_reading(device, format):
    cache = Cache(device, [33, 0, 200])
    k, v, scales = quantized(cache, *format)
    cache.check(randn(device, 3, 2, 8, 64), k.pool, v.pool, causal=True, **scales)


def test_scales_by_request_and_as_numbers(device):
    cache, q = Cache(device, [70, 20], page=None), randn(device, 2, 1, 4, 64)
    k, v = cache.k.to(torch.float8_e4m3fn), cache.v
    scales = torch.rand(2, 2, device=device) + 0.5
    cache.k, cache.v = k.float() * scales[:, None, :, None], 3 * v.float()
    cache.check(q, k, v, k_descale=scales, v_descale=3, return_key_weights=True)


def test_whole_sequences_of_codes(device):
    q, (k, v) = randn(device, 90, 4, 64), randn(device, 2, 90, 2, 64)
    (k, k_scales), (v, v_scales) = at.quantize_cache(k, "int8"), at.quantize_cache(v, "int4", 16)
    keys, values = (
        at.dequantize_cache(k, "int8", k_scales),
        at.dequantize_cache(v, "int4", v_scales),
    )
    scales = {"k_descale": k_scales[None, ..., 0], "v_descale": v_scales[None]}
    out, lse, _ = at.flash_attn_func(q[None], k[None], v[None], return_attn_probs=True, **scales)
    assert_requests(out, lse, [q], [keys], [values])

    sizes, starts = [20, 70], offsets(device, [20, 70])
    options = {"k_descale": k_scales, "v_descale": v_scales, "return_attn_probs": True}
    out, lse, _ = at.flash_attn_varlen_func(q, k, v, starts, starts, 70, 70, **options)
    operands = (x.split(sizes) for x in (q, keys, values))
    assert_requests(out.split(sizes), lse.split(sizes, 1), *operands)


@pytest.mark.parametrize("by", ["tensor", 64])
def test_a_latent_cache_of_codes_grows(device, by):
    cache, q = Cache(device, [100, 7], heads=1, size=576, room=1), randn(device, 2, 1, 16, 576)
    k, new = Quantized(cache, cache.k, "e4m3", by, torch.float32), randn(device, 2, 1, 1, 576)
    results = cache.run(q, k.pool, k.pool[..., :512], new, k_descale=k.scales)
    keys = cache.used(k.numbers(), 1)
    assert_requests(*results, q, keys, [x[..., :512] for x in keys])
    torch.testing.assert_close(keys[1][-1], new[1, 0].float(), rtol=0.07, atol=0.01)


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("interleaved, causal, pairs", [(True, False, 16), (False, True, 32)])
def test_appending_with_rotary(device, page, interleaved, causal, pairs):
    cache, q = Cache(device, [30, 0, 127], page, room=20), randn(device, 3, 3, 4, 64)
    (k, v), tables = randn(device, 2, 3, 5, 2, 64), angles(device, pairs, q.dtype)
    pools = torch.stack([cache.pooled(cache.k), cache.pooled(cache.v)], 1).unbind(1)
    results = cache.run(q, *pools, k, v, *tables, causal=causal, rotary_interleaved=interleaved)
    queries, steps = [], torch.arange(5, device=device)
    for b, held in enumerate(cache.lengths.tolist()):
        cache.k[b, held + steps] = turned(k[b], *tables, held + steps, interleaved)
        cache.v[b, held + steps] = v[b]
        queries.append(turned(q[b], *tables, held + steps[:3] * causal, interleaved))
    torch.testing.assert_close(cache.unpooled(pools[0]), cache.k, equal_nan=True)
    torch.testing.assert_close(cache.unpooled(pools[1]), cache.v, rtol=0, atol=0, equal_nan=True)
    assert_requests(
        *results, queries, cache.used(cache.k, 5), cache.used(cache.v, 5), causal=causal
    )


def test_appending_to_a_slot_of_a_misaligned_cache(device):
    (q, k, v), wide = randn(device, 3, 1, 2, 2, 64), randn(device, 2, 3, 40, 2, 65)
    want, lengths = wide.clone(), {"cache_seqlens": 30, "cache_batch_idx": offsets(device, [2])[1:]}
    want[0, 2, 30:32, :, 1:], want[1, 2, 30:32, :, 1:] = k[0], v[0]
    results = at.flash_attn_with_kvcache(
        q, *wide[..., 1:], k, v, return_softmax_lse=True, **lengths
    )
    assert torch.equal(wide, want)
    assert_requests(*results, q, *want[:, 2:, :32, :, 1:])


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_appending_quantizes(device, format):
    cache, q = Cache(device, [33, 20], room=2), randn(device, 2, 2, 4, 64)
    k, v, scales = quantized(cache, *format)
    new = [(x[:, 3:5] * 0.8).to(q.dtype) for x in (cache.k, cache.v)]
    results = cache.run(q, k.pool, v.pool, *new, causal=True, **scales)
    keys, values = cache.used(k.numbers(), 2), cache.used(v.numbers(), 2)
    assert_requests(*results, q, keys, values, causal=True)
    for got, before, added in zip((keys, values), (cache.k, cache.v), new, strict=True):
        assert all(torch.equal(x[:-2], y) for x, y in zip(got, cache.used(before), strict=True))
        stored = torch.stack([x[-2:] for x in got])
        assert (stored - added).abs().max() <= 0.51 * before.nan_to_num().abs().max() / STEPS[
            format[0]
        ]
        if format[1] not in ("tensor", "head"):  # a quotient may fall on the other side of a tie
            codes, own_scales = at.quantize_cache(added, *format)
            same = torch.isclose(stored, at.dequantize_cache(codes, format[0], own_scales))
            assert same.float().mean() > 0.99


def test_a_mixed_batch_is_turned_quantized_and_appended(device):
    counts, tables = [70, 1, 0, 4], angles(device, 32, torch.float32)
    cache, q = Cache(device, [10, 150, 20, 61], room=70), randn(device, sum(counts), 4, 64)
    k, v, scales = quantized(cache, "int8", 32, torch.float16)
    new = randn(device, 2, sum(counts), 2, 64)
    packing = {"cu_seqlens_q": offsets(device, counts), "max_seqlen_q": 70, "check": True}
    out, lse = cache.run(q, k.pool, v.pool, *new, *tables, causal=True, **scales, **packing)
    keys, values = (cache.used(x.numbers(), packing["cu_seqlens_q"].diff()) for x in (k, v))
    queries = []
    for b, held in enumerate(cache.lengths.tolist()):
        positions = held + torch.arange(counts[b], device=device)
        queries.append(turned(q.split(counts)[b], *tables, positions, True))
        want = turned(new[0].split(counts)[b], *tables, positions, True)
        torch.testing.assert_close(keys[b][held:], want.float(), rtol=0, atol=0.04)
    assert_requests(out.split(counts), lse.split(counts, 1), queries, keys, values, causal=True)


@pytest.mark.parametrize("layout", [c.KEYS_CACHE, c.KEYS_PACKED])
def test_the_c_api_turns_queries_with_nothing_appended(device, layout):
    """FlashAttention has no such option. Packed keys are turned too, and a cache's aren't."""
    counts, lengths, tables = [3, 70], [40, 90], angles(device, 32, torch.float32)
    cache, q = Cache(device, lengths, page=None), randn(device, 73, 2, 64)
    keys, values, packed = cache.used(cache.k), cache.used(cache.v), layout == c.KEYS_PACKED
    k, v = (torch.cat(keys)[None], torch.cat(values)[None]) if packed else (cache.k, cache.v)
    out, lse = torch.empty_like(q), torch.empty(1, 2, 73, device=device)
    starts, ends = offsets(device, counts), offsets(device, lengths)
    tensors = [x.transpose(1, 2) for x in (q[None], k, v)] + [starts[:-1], starts[1:]]
    tensors += [ends[:-1], ends[1:]] if packed else [cache.lengths]
    tensors += [*tables, out[None].transpose(1, 2), lse]
    common = DTYPES[q.dtype], c.CAUSAL_BOTTOM_RIGHT, 64, 64, 1, 1, True, True, 70, 90
    attention = Attention(*common, rotary=c.ROTARY_HALF, key_layout=layout, packed_queries=True)
    kernel = compile_attention(attention, place_of(q.device), None)
    launcher = Launcher(kernel, q.device, [(x.dtype, as_given(x)) for x in tensors], [], [])
    launcher.launch([x.data_ptr() for x in tensors], aligned=False)

    def at_the_end(parts):
        pairs = zip(parts, lengths, strict=True)
        return [turned(x, *tables, slice(n - len(x), n), False) for x, n in pairs]

    operands = at_the_end(q.split(counts)), at_the_end(keys) if packed else keys, values
    assert_requests(out.split(counts), lse[0].split(counts, 1), *operands, causal=True)
