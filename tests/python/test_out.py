"""Results written to the caller's own tensor, and merges of many parts."""

import math

import pytest
import torch
from attention_checks import assert_rows_near, randn
from serving_checks import Cache, attend, ints, offsets

import attnc
import attnc.torch as at


def guarded(like, pad=8):
    """A view of NaN with gaps around each of its rows, and its base."""
    base = like.new_full((*like.shape[:-2], like.shape[-2] + 1, like.shape[-1] + 2 * pad), math.nan)
    return base[..., 1:, pad:-pad], base


def calls_on(device):
    q, cache = randn(device, 2, 70, 4, 64), Cache(device, [90, 33], room=1)
    k, v = randn(device, 2, 2, 70, 2, 64)
    lengths = ints(device, [2, 60, 130]), offsets(device, [70, 70]), 70, 70
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    pools, new = (cache.pooled(cache.k), cache.pooled(cache.v)), (k[:, :1], v[:, :1])
    lses = torch.randn(2, 2, 4, 70, device=device)
    return {
        "dense": lambda **x: at.flash_attn_func(q, k, v, causal=True, return_attn_probs=True, **x),
        "varlen": lambda **x: (at.flash_attn_varlen_func(*packed, *lengths, **x),),
        "stacked": lambda **x: (at.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **x),),
        "decode": lambda **x: cache.run(q[:, :1], *pools, *new, num_splits=2, **x),
        "merge": lambda **x: at.merge_attention([q, q.flip(1)], list(lses), **x),
    }


NAMES = "dense", "varlen", "stacked", "decode", "merge"


@pytest.mark.parametrize("pad", [8, 3])
@pytest.mark.parametrize("name", NAMES)
def test_out_gets_the_same_bits_and_nothing_around_it_changes(device, name, pad):
    call = calls_on(device)[name]
    want = call()
    for _ in "cold", "warm":
        out, base = guarded(want[0], pad)
        version, got = out._version, call(out=out)
        assert got[0] is out and out._version > version
        assert all(x.equal(y) for x, y in zip(got, want, strict=True))
        assert base.isnan().sum() == base.numel() - out.numel()


@pytest.mark.parametrize("name", NAMES)
def test_out_under_compile(name):
    call = calls_on("cpu")[name]
    if name == "decode":
        q, (k, v) = randn("cpu", 2, 1, 4, 64), (randn("cpu", 2, 9, 2, 64) for _ in "kv")
        new = randn("cpu", 2, 1, 2, 64)

        def call(**x):
            options = {"cache_seqlens": 5, "return_softmax_lse": True}
            return at.flash_attn_with_kvcache(q, k, v, new, new, **options, **x)

    want = call()
    out = torch.full_like(want[0], math.nan)

    def step(out):
        first, *others = call(out=out)
        return first * 2, *others

    torch.compiler.reset()
    doubled, *others = torch.compile(step, fullgraph=True, backend="aot_eager")(out)
    assert out.equal(want[0]) and doubled.equal(want[0] * 2)
    assert all(x.equal(y) for x, y in zip(others, want[1:], strict=True))


def test_out_beside_a_mod_and_a_growing_cache():
    q, (k, v), out = (
        randn("cpu", 1, 1, 2, 32),
        randn("cpu", 2, 1, 9, 2, 32),
        randn("cpu", 1, 1, 2, 32),
    )
    slopes = torch.rand(2)
    options = {"score_mod": lambda s, b, h, i, j: s + slopes[h] * j}
    for n in range(5, 9):
        at.flash_attn_with_kvcache(q, k[:, :n], v[:, :n], out=out, check=True, **options)
        assert_rows_near(out[0], attend(q[0], k[0, :n], v[0, :n], **options)[0])


@pytest.mark.parametrize("parts", [0, 2, 40])
def test_a_wrong_out_is_refused(device, parts):
    q, lse = randn(device, 2, 5, 2, 32), torch.zeros(2, 2, 5, device=device)
    before = q.clone()

    def call(out, q=q):
        if parts:
            return at.merge_attention([q] * parts, [lse] * parts, out=out)
        return at.flash_attn_func(q, q, q, out=out)

    for words, out in {
        r"out is \[2, 4, 2, 32\]; it must be \[2, 5, 2, 32\]": q[:, 1:].clone(),
        "out is torch.float16; it must be torch.bfloat16": q.half(),
        "overlaps the address range": q,
        "out is on meta": q.to("meta"),
        "negated view": torch._neg_view(q.clone()),
        "no backward pass for a call with out": q.clone().requires_grad_(),
    }.items():
        with pytest.raises(attnc.Error, match=words):
            call(out)
    for strides in (0, 64, 32, 1), (32, 32, 32, 1):
        with pytest.raises(attnc.InvalidArgumentError, match="overlaps itself"):
            call(q.clone().as_strided(q.shape, strides))
    with pytest.raises(attnc.UnsupportedError, match="a call with out"):
        call(q.clone(), q.clone().requires_grad_())
    with pytest.raises(TypeError, match=r"out must be a torch\.Tensor"):
        call([1])
    assert q.equal(before)


def test_an_out_may_not_overlap_an_input_that_is_copied():
    q, out = randn("cpu", 2, 1, 1, 2, 32)
    codes = out.view(torch.float8_e4m3fn)[..., :32]
    caches = torch.zeros(2, 1, 4, 2, 32).to(codes.dtype)
    with pytest.raises(attnc.InvalidArgumentError, match="address range of k or v"):
        at.flash_attn_with_kvcache(q, *caches, codes, codes.clone(), cache_seqlens=1, out=out)
    wide = q.float()
    with torch.autocast("cpu", torch.bfloat16):
        assert at.flash_attn_func(wide, q, q, out=out).equal(q)
        with pytest.raises(attnc.InvalidArgumentError, match="address range of q, k or v"):
            at.flash_attn_func(wide, q, q, out=wide.view(q.dtype)[..., :32])
    parts, lses = [q.to("meta")] * 40, [torch.zeros(1, 2, 1, device="meta")] * 40
    assert at.merge_attention(parts, lses, out=out.to("meta"))[0].is_meta


@pytest.mark.parametrize("parts", [16, 31, 32, 70])
def test_a_merge_of_many_parts_is_rounded_once(device, parts):
    outs = randn(device, parts, 2, 5, 3, 32).requires_grad_()
    lses = torch.randn(parts, 2, 3, 5, device=device)
    lses[:31, 0, 0], lses[:, 1, 2, 4], lses[-1, 1, 1] = -math.inf, -math.inf, -math.inf
    weights = lses.double().softmax(0).nan_to_num().mT[..., None]
    want = (weights * outs.double()).sum(0)
    out, lse = at.merge_attention(outs.unbind(), lses.unbind())
    torch.testing.assert_close(out.double(), want, rtol=2**-8, atol=1e-5)
    torch.testing.assert_close(lse, lses.logsumexp(0))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), outs) for x in (out, want)))
    own, _ = guarded(out.detach())
    assert at.merge_attention(outs.detach().unbind(), lses.unbind(), out=own)[0] is own
    assert own.equal(out)
