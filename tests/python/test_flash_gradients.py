"""Gradients of FlashAttention's functions, packed or not, and of merge_attention."""

import itertools
import math

import pytest
import torch
from attention_checks import randn
from gradient_checks import check_gradients, flash_reference
from serving_checks import ints, offsets

import attnc
import attnc.torch as at
from attnc.torch._eager import calls

QUERIES, KEYS = (0, 70, 1, 33, 4), (9, 81, 30, 20, 0)
SPARE = 3


def mods(table):
    return {
        "score_mod": lambda s, b, h, i, j: s + table[h, (j - i + b).clamp(-4, 4) + 4],
        "mask_mod": lambda b, h, i, j: (i + j + h) % 5 != 0,
    }


# The shape of a learned table, and the options that use it.
VARIANTS = {
    "causal": (None, lambda: {"causal": True}),
    "window and cap": (None, lambda: {"window_size": (20, 5), "softcap": 2.0}),
    "slopes": ((4,), lambda x: {"alibi_slopes": x / 8, "causal": True}),
    "slopes by request": ((5, 4), lambda x: {"alibi_slopes": x / 8}),
    "sinks": ((4,), lambda x: {"sinks": x + 2, "causal": True}),
    "mods": ((4, 9), mods),
}


def check_packed(device, name, size=16, value_size=24, **settings):
    """Spare rows hold NaN, and must get gradients of zero."""
    shape, options = VARIANTS[name]
    starts = offsets(device, QUERIES), offsets(device, KEYS)
    used = sum(QUERIES)

    def ours(q, k, v, *table):
        out, lse, _ = at.flash_attn_varlen_func(
            q, k, v, *starts, 70, 81, return_attn_probs=True, **options(*table), **settings
        )
        return out[:used], lse[:, :used]

    def eager(q, k, v, *table):
        parts = q[:used].split(QUERIES), k[:-SPARE].split(KEYS), v[:-SPARE].split(KEYS)
        requests = enumerate(zip(*parts, strict=True))
        outs, lses = zip(
            *(flash_reference(*x, b, **options(*table)) for b, x in requests), strict=True
        )
        return torch.cat(outs), torch.cat(lses, 1)

    shapes = (used, 4, size), (sum(KEYS), 2, size), (sum(KEYS), 2, value_size)
    qkv = [randn(device, n + SPARE, *rest, dtype=torch.float16) for n, *rest in shapes]
    for x in qkv:
        x[-SPARE:] = math.nan
    tables = [torch.rand(shape, device=device)] if shape else []
    gradients = check_gradients(ours, eager, *qkv, *tables)
    assert not any(x[-SPARE:].any() for x in gradients[:3])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_packed_sequences(name, deterministic):
    check_packed("cpu", name, deterministic=deterministic)


@pytest.mark.parametrize("name", ["causal", "sinks"])
def test_packed_sequences_on_a_gpu(cuda, name):
    check_packed(cuda, name, 64, 64)


@pytest.mark.parametrize("name", VARIANTS)
def test_few_queries_and_many_keys(name):
    shape, options = VARIANTS[name]

    def eager(q, k, v, *table):
        requests = enumerate(zip(q, k, v, strict=True))
        return torch.stack([flash_reference(*x, b, **options(*table))[0] for b, x in requests])

    check_gradients(
        lambda q, k, v, *table: at.flash_attn_func(q, k, v, **options(*table)),
        eager,
        *(randn("cpu", 5, n, h, 16, dtype=torch.float16) for n, h in ((5, 4), (71, 2), (71, 2))),
        *([torch.rand(shape)] if shape else []),
    )


@pytest.mark.parametrize("sink", [-math.inf, -1e9, -20.0, 0.0, 6.0, 200.0])
def test_a_sink_of_any_size_beside_rows_that_see_no_key(device, sink):
    q, k, v = (randn(device, 1, n, 2, 16).requires_grad_() for n in (40, 25, 25))
    sinks = torch.tensor([sink, 1.0], device=device, requires_grad=True)
    out, lse, _ = at.flash_attn_func(q, k, v, causal=True, sinks=sinks, return_attn_probs=True)
    upstream = torch.randn_like(out), torch.randn_like(lse).where(lse.isfinite(), math.nan)
    got = torch.autograd.grad((out, lse), (q, k, v, sinks), upstream)

    exact = [x.detach().double().requires_grad_() for x in (q, k, v, sinks.clamp(min=-1e30))]
    scores = torch.einsum("bihd,bjhd->bhij", exact[0], exact[1]) / 4
    hidden = torch.ones(40, 25, device=device).triu(-14).bool()
    column = exact[3].view(1, 2, 1, 1).expand(1, 2, 40, 1)
    scores = torch.cat((scores.masked_fill(hidden, -math.inf), column), -1)
    wanted = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1)[..., :-1], exact[2])
    d_out, d_lse = (x.double().nan_to_num() for x in upstream)
    want = torch.autograd.grad((wanted, scores.logsumexp(-1)), exact, (d_out, d_lse))
    for x, y in zip(got[:3], want[:3], strict=True):
        assert (x - y).norm() < 0.01 * y.norm()
    torch.testing.assert_close(got[3].double(), want[3], rtol=0.01, atol=0.02)  # its terms cancel


def test_spare_rows_pass_nothing_back_to_the_sinks():
    q, starts = randn("cpu", 12, 2, 16), offsets("cpu", [4, 5])
    sinks = torch.randn(2, requires_grad=True)
    results = at.flash_attn_varlen_func(
        q, q, q, starts, starts, 5, 5, sinks=sinks, return_attn_probs=True
    )[:2]

    def gradient(spare):
        d_out, d_lse = map(torch.ones_like, results)
        d_out[9:] = d_lse[:, 9:] = spare
        return torch.autograd.grad(results, sinks, (d_out, d_lse), retain_graph=True)[0]

    torch.testing.assert_close(gradient(math.nan), gradient(0))


def test_stacked_short_sequences():
    lengths = 3, 1, 4
    check_gradients(
        lambda x: at.flash_attn_varlen_qkvpacked_func(x, offsets("cpu", lengths), 4),
        lambda x: torch.cat([flash_reference(*part.unbind(1))[0] for part in x.split(lengths)]),
        randn("cpu", 8, 3, 2, 16),
    )


def test_the_lse_is_saved_for_the_backward_pass():
    q, shapes = randn("cpu", 1, 9, 2, 16).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda x: x):
        assert at.flash_attn_func(q, q, q).shape == q.shape
    assert (1, 2, 9) in shapes
    with torch.no_grad():
        assert at.flash_attn_func(q, q, q).shape == q.shape
    assert len(calls._prepared) == 2


def test_requests_are_checked_when_training():
    q, wrong = randn("cpu", 9, 2, 16).requires_grad_(), ints("cpu", [0, 12])
    with pytest.raises(attnc.InvalidArgumentError, match="12"):
        at.flash_attn_varlen_func(q, q, q, wrong, wrong, 12, 12, check=True)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["packed", "batched"])
def test_merge(device, batch):
    """Row 0 has no key in any part, and row n none in part n. Such rows hold NaN."""
    outs = [randn(device, *batch, 7, 3, 16) for _ in range(3)]
    lses = [torch.randn(*batch, 3, 7, device=device) for _ in range(3)]
    for n, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        out[..., [0, n], :, :], lse[..., [0, n]] = math.nan, -math.inf

    def eager(*parts):
        out, lse = torch.stack(parts[:3]).nan_to_num(), torch.stack(parts[3:])
        empty = (lse == -math.inf).all(0)
        lse = lse.masked_fill(empty, 0)
        weights = lse.softmax(0).masked_fill(empty, 0)
        return (weights.mT[..., None] * out).sum(0), lse.logsumexp(0)

    check_gradients(lambda *x: at.merge_attention(x[:3], x[3:]), eager, *outs, *lses)


def test_merged_attentions_have_the_gradients_of_the_whole():
    def ours(q, k, v):
        parts = [
            at.flash_attn_func(q, k[:, a:b], v[:, a:b], return_attn_probs=True)[:2]
            for a, b in itertools.pairwise((0, 11, 11, 40))
        ]
        return at.merge_attention(*zip(*parts, strict=True))

    check_gradients(
        ours,
        lambda *x: tuple(y[None] for y in flash_reference(*(t[0] for t in x))),
        *(randn("cpu", 1, n, 2, 16) for n in (9, 40, 40)),
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_autocast_casts_floats_and_keeps_their_gradients(device, packed, compiled):
    starts = offsets(device, (9, 11))

    def attend(q, k, v):
        if packed:
            return at.flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 11, 11)
        return at.flash_attn_func(q, k, v)

    halves = [randn(device, 1, 20, 2, 16).requires_grad_() for _ in "qkv"]
    mixed = [x.detach().float().requires_grad_() for x in halves[:2]] + halves[2:]
    call = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    with torch.autocast(device, torch.bfloat16):
        out = call(*mixed)
    wanted = attend(*halves)
    assert out.dtype == torch.bfloat16 and out.equal(wanted)
    gradients = torch.autograd.grad(out.sum(), mixed), torch.autograd.grad(wanted.sum(), halves)
    for x, got, right in zip(mixed, *gradients, strict=True):
        torch.testing.assert_close(got, right.to(x.dtype))


def test_autocast_leaves_codes_alone():
    codes = torch.randn(1, 20, 2, 16).to(torch.float8_e4m3fn)
    with torch.autocast("cpu", torch.float16):
        out = at.flash_attn_func(codes, codes, codes)
    assert out.equal(at.flash_attn_func(codes, codes, codes))


def test_appending_over_saved_keys_is_caught_by_autograd(device):
    q, k, v, new = (randn(device, 1, n, 2, 16) for n in (3, 8, 8, 3))
    out = at.flash_attn_func(q.requires_grad_(), k, v)
    at.flash_attn_with_kvcache(q.detach(), k, v, new, new, cache_seqlens=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_appending_in_inference_mode():
    with torch.inference_mode():
        q, k, v = (torch.randn(1, n, 2, 16).bfloat16() for n in (3, 8, 8))
        at.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=0)
    assert k[:, :3].equal(q)
