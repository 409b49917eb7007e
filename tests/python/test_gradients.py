"""Gradients, held to eager PyTorch in float64."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, randn, random_inputs, reference, sdpa
from gradient_checks import attend, check_fused, check_gradients
from torch.utils.checkpoint import checkpoint
from variant_checks import exact, flex_scores

import attnc
import attnc.torch as at

GALLERY = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gallery.py"))


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size", "value_size", "causal", "dtype"),
    [
        ((2, 2, 2), 150, 150, 64, 64, True, torch.bfloat16),
        ((6, 2, 3), 70, 190, 24, 40, False, torch.float16),
        ((4, 1, 1), 190, 70, 128, 128, True, torch.float16),
        ((1, 1, 1), 1, 33, 256, 256, False, torch.bfloat16),
    ],
)
def test_standard_attention(device, heads, queries, keys, size, value_size, causal, dtype):
    shapes = zip(heads, (queries, keys, keys), (size, size, value_size), strict=True)
    qkv = [randn(device, 2, n, h, d, dtype=dtype).transpose(1, 2) for h, n, d in shapes]
    options = {"is_causal": causal, "enable_gqa": True}
    check_gradients(
        lambda *x: sdpa(*x, return_lse=True, **options), lambda *x: reference(*x, **options), *qkv
    )


def test_grouped_heads_in_many_waves(cuda):
    """They are split for the L2 cache's sake, and a sequence alone isn't."""
    qkv = [randn(cuda, 16, heads, 1500, 128).requires_grad_() for heads in (32, 8, 8)]
    upstream = torch.randn_like(qkv[0])
    for n in 0, 15:
        whole, alone = (
            torch.autograd.grad(sdpa(*x, is_causal=True, enable_gqa=True), x, gradient)
            for x, gradient in ((qkv, upstream), ([x[n : n + 1] for x in qkv], upstream[n : n + 1]))
        )
        for got, want in zip(whole, alone, strict=True):
            assert (got[n] - want[0]).norm() < 4e-3 * want.norm()


@pytest.mark.parametrize("mask", ["causal", "stripes"])
@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [
        (64, 64, torch.float16),
        (128, 128, torch.bfloat16),
        (192, 128, torch.float16),
        (256, 256, torch.bfloat16),
    ],
)
def test_each_block_takes_many_items(cuda, size, value_size, dtype, mask):
    def mask_mod(b, h, i, j):
        return (j <= i + 70) & (i >= 40) if mask == "causal" else (i // 96 + j // 160) % 3 == 0

    shapes = (32, 900, size), (16, 1100, size), (16, 1100, value_size)
    check_gradients(
        lambda *x: at.flex_attention(*x, mask_mod=mask_mod, enable_gqa=True),
        lambda q, k, v: attend(flex_scores(q, k, mask_mod=mask_mod), v),
        *(randn(cuda, 2, *shape, dtype=dtype) for shape in shapes),
    )


@pytest.mark.parametrize("scale", [0.125, -0.125, 1e-36])
def test_rows_of_large_scores_under_any_scale(device, scale):
    q, k, v = random_inputs(device, 1, 2, 150, 200, 64)
    q[..., 0], k[..., 0] = 4096, 2  # adds 1,024 to every score
    check_gradients(
        lambda *x: sdpa(*x, scale=scale),
        lambda q, k, v: attend(flex_scores(q, k, scale=scale), v),
        *(q, k, v),
    )


@pytest.mark.parametrize("gpu", ["a100", "l4"])
def test_other_targets_on_the_interpreter(gpu, monkeypatch):
    monkeypatch.setenv("ATTNC_GPU", gpu)
    q, k, v = random_inputs("cpu", 1, 2, 150, 170, 256)
    check_gradients(
        lambda *x: sdpa(*x, is_causal=True, enable_gqa=True),
        lambda *x: reference(*x, is_causal=True, enable_gqa=True)[0],
        *(q, k[:, :1], v[:, :1]),
    )


@pytest.mark.parametrize("of", [(0,), (1,), (2,)])
def test_one_input_alone(of):
    qkv = random_inputs("cpu", 1, 2, 20, 30, 16)
    check_gradients(sdpa, F.scaled_dot_product_attention, *qkv, of=of)


@pytest.mark.parametrize("leading", [[(), (), ()], [(2, 3, 2), (2, 1, 2), (1, 3, 1)]], ids=str)
def test_broadcast_inputs(leading):
    qkv = [randn("cpu", *dims, 9, 16) for dims in leading]
    check_gradients(sdpa, F.scaled_dot_product_attention, *qkv)


@pytest.mark.parametrize("function", [sdpa, at.flex_attention, at.flash_attn_func])
def test_one_tensor_in_several_roles(function):
    def eager(*x):
        swap = (lambda t: t.transpose(1, 2)) if function is at.flash_attn_func else (lambda t: t)
        return swap(F.scaled_dot_product_attention(*map(swap, x)))

    x = randn("cpu", 1, 8, 8, 16) / 2
    check_gradients(lambda x: function(x, x, x), lambda x: eager(x, x, x), x, of=(0,))
    check_gradients(
        lambda x: function(x, x, x.detach()), lambda x: eager(x, x, x.detach()), x, of=(0,)
    )


def test_two_attentions_over_the_same_operands(device):
    def twice(q, k, v):
        s = q @ k.mT / 4
        return s.softmax(-1) @ v + (2 * s).softmax(-1) @ v

    check_fused(twice, *(randn(device, 2, 3, 70, 16) for _ in "qkv"))


def test_results_that_are_equal(device):
    def equals(q, k, v):
        outs = [(q @ k.mT / 4).softmax(-1) @ v for _ in range(2)]
        totals = [(q @ k.mT / 4).logsumexp(-1) for _ in range(3)]
        return *outs, outs[0].transpose(1, 2), outs[0].clone(), *totals

    qkv = [randn(device, 2, 3, 70, 16) for _ in "qkv"]
    assert "Schedule" in at.fuse(equals).explain(*qkv)  # which goes as far as a launch plan
    check_fused(equals, *qkv)


def test_upstream_gradients_with_any_strides():
    qkv = [x.requires_grad_() for x in random_inputs("cpu", 2, 2, 16, 20, 16)]
    for function in sdpa, at.flex_attention:
        out = function(*qkv)
        for upstream in randn("cpu", 2, 2, 16, 16).mT, randn("cpu", 1).expand_as(out):
            got = torch.autograd.grad(out, qkv, upstream, retain_graph=True)
            want = torch.autograd.grad(out, qkv, upstream.contiguous(), retain_graph=True)
            assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_nothing_to_attend_to_gives_zeros(queries, keys):
    qkv = [x.requires_grad_() for x in random_inputs("cpu", 1, 2, queries, keys, 16)]
    assert not any(x.any() for x in torch.autograd.grad(sdpa(*qkv).sum(), qkv))


def test_a_mask_that_is_false_for_the_only_query_gives_zeros():
    qkv = [x.requires_grad_() for x in random_inputs("cpu", 1, 2, 1, 33, 64)]
    out = at.flex_attention(*qkv, mask_mod=lambda b, h, i, j: i >= 7)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), qkv)))


def test_scores_that_ignore_the_products(device):
    def score_mod(s, b, h, i, j):
        return (i - j).abs() / -16.0

    check_gradients(
        lambda *x: at.flex_attention(*x, score_mod),
        lambda q, k, v: attend(flex_scores(q, k, score_mod).double(), v),
        *random_inputs(device, 1, 2, 70, 150, 64),
        of=(2,),
    )


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(8, 2, 128), (4, 4, 64), (6, 3, 96)])
def test_short_sequences(cuda, heads, kv_heads, size):
    qkv = [randn(cuda, 3, h, 60, size, dtype=torch.float16) for h in (heads, kv_heads, kv_heads)]
    options = {"is_causal": True, "enable_gqa": True}
    check_gradients(lambda *x: sdpa(*x, **options), lambda *x: reference(*x, **options)[0], *qkv)


def test_hidden_rows_and_keys_get_zeros(device):
    def mask(b, h, i, j):
        return (i < 100) & (j <= i) & ((i - j < 20) | (j % 64 < 4))

    def score(s, b, h, i, j):
        return 10 * torch.tanh(s / 10) + table[h, (j - i).clamp(-16, 16) + 16]

    table = torch.randn(2, 33, device=device)
    gradients = check_gradients(
        lambda q, k, v: at.flex_attention(q, k, v, score, mask_mod=mask),
        lambda q, k, v: attend(flex_scores(q, k, score, mask), v),
        *random_inputs(device, 1, 2, 300, 300, 64),
    )
    assert not any(x[:, :, 100:].any() for x in gradients)


@pytest.mark.parametrize("additive", [False, True])
def test_attn_mask(additive):
    mask = torch.rand(2, 1, 40, 70) < 0.5
    mask[:, :, 7] = False
    bias = torch.randn(mask.shape).masked_fill(~mask, -math.inf) if additive else None
    check_gradients(
        lambda q, k, v: sdpa(q, k, v, bias if additive else mask),
        lambda q, k, v: attend(
            flex_scores(q, k) + bias if additive else flex_scores(q, k).where(mask, -math.inf), v
        ),
        *random_inputs("cpu", 2, 2, 40, 70, 16),
    )


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_rows_that_a_finite_bias_hides_weigh_their_keys_equally(low):
    bias = torch.zeros(1, 1, 40, 70).masked_fill(torch.rand(40, 70) < 0.5, low)
    bias[:, :, 7:20] = low
    check_gradients(
        lambda q, k, v: sdpa(q, k, v, bias),
        lambda q, k, v: (flex_scores(q, k).float() + bias).double().softmax(-1) @ v,
        *random_inputs("cpu", 2, 2, 40, 70, 16),
    )


def test_flash_attention(device):
    def eager(q, kv):
        k, v = kv.transpose(1, 3).unbind(2)
        s = flex_scores(
            q.transpose(1, 2),
            k,
            lambda s, b, h, i, j: 5 * torch.tanh(s / 5),
            lambda b, h, i, j: (j <= i + 30) & (i + 30 - j <= 40),
        )
        return attend(s, v).transpose(1, 2)

    options = {"causal": True, "window_size": (40, 0), "softcap": 5.0, "deterministic": True}
    check_gradients(
        lambda q, kv: at.flash_attn_kvpacked_func(q, kv, **options),
        eager,
        randn(device, 2, 100, 4, 32),
        randn(device, 2, 130, 2, 2, 32),
        of=(0, 1),
    )


SCORES = {
    "powers": lambda s: (s * s + 1).pow(0.7) - (s * s + 2).sqrt() + (s * s + 3).rsqrt(),
    "logarithms": lambda s: F.softplus(s) + (s.abs() + 1).log2() + torch.exp2(s / 4),
    "waves": lambda s: s.sin() + (s / 2).cos() + s.erf(),
    "pieces": lambda s: s.clamp(-1, 1) + torch.maximum(s, -2 * s) / 3 + F.gelu(s) + F.silu(s),
}


@pytest.mark.parametrize("name", SCORES)
def test_scalar_rules(name):
    check_fused(
        lambda q, k, v: SCORES[name](q @ k.mT / 4).softmax(-1) @ v,
        *random_inputs("cpu", 1, 2, 30, 50, 16, torch.float16),
    )


WEIGHTS = {
    "relu": lambda s: s.relu().square() / 50,
    "a root of zeros": lambda s: (x := F.threshold(s, 0.5, 0)).sqrt() + x.pow(0.7),
    "steep sigmoid": lambda s: torch.sigmoid(s - 200 * (s < -1)),
    "a factor after the softmax": lambda s: s.softmax(-1) * torch.sigmoid(s),
    "squared probabilities": lambda s: torch.tanh(8 * s.softmax(-1)),
    "normalized by a sum": lambda s: (F.elu(s) + 1) / (F.elu(s) + 1).sum(-1, keepdim=True),
    "spelled out": lambda s: (e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights(device, name):
    check_fused(
        lambda q, k, v: WEIGHTS[name](q @ k.mT / 4) @ v, *random_inputs(device, 1, 2, 30, 50, 16)
    )


@pytest.mark.parametrize("name", [f.__name__ for f in GALLERY["examples"]("cpu")])
def test_gallery(device, name):
    variant = GALLERY[name]
    of = [0, 1] if name == "deepseek_v32" else None  # an indexer only chooses
    check_fused(variant, *GALLERY["examples"](device, 140)[variant], of=of)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(-1, 1),
        lambda x: x.relu() + F.hardtanh(x),
        lambda x: torch.maximum(x, torch.zeros_like(x)),
        lambda x: torch.logaddexp(x, torch.zeros_like(x)),
        lambda x: x.fmod(5),
    ],
)
def test_slopes_at_ties_are_pytorchs(function):
    q, k, v = random_inputs("cpu", 1, 2, 20, 30, 16)
    check_fused(lambda q, k, v: (function(q) @ k.mT / 4).softmax(-1) @ v, q.round(), k, v)


def test_an_expanded_leaf_gets_a_gradient_for_each_repeat():
    q, k, v = (randn("cpu", 2, 9, heads, 16).expand(2, 9, 3, 16) for heads in (3, 1, 1))
    check_gradients(
        at.flash_attn_func,
        lambda *x: reference(*(t.transpose(1, 2) for t in x))[0].transpose(1, 2),
        *(q, k, v),
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_grouped_heads_joined_for_the_projection(batch):
    def layer(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)

    qkv = [randn("cpu", batch, heads, 20, 16) for heads in (4, 2, 2)]
    assert_rows_near(at.fuse(layer)(*qkv), layer(*map(exact, qkv)))
    check_fused(layer, *qkv)


def test_equal_gradients_and_one_for_each_row():
    def layer(q, k, v, a, b, heat):
        return (q @ k.mT * heat / 4).softmax(-1) @ v + (a + b)

    qkv = random_inputs("cpu", 2, 2, 20, 30, 16)
    more = torch.randn_like(qkv[0]), torch.randn_like(qkv[0]), torch.rand(2, 2, 20, 1)
    check_fused(layer, *qkv, *more, of=range(6))


def test_checkpointing_autocast_and_offloading():
    qkv = [x.float().requires_grad_() for x in random_inputs("cpu", 1, 2, 20, 30, 16)]

    def gradients(function):
        with torch.autocast("cpu", torch.bfloat16):
            out = function(*qkv)
        return torch.autograd.grad(out.float().square().sum(), qkv)

    def repacked(*x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
            return sdpa(*x)

    want = gradients(sdpa)
    for function in repacked, lambda *x: checkpoint(sdpa, *x, use_reentrant=False):
        assert all(map(torch.equal, gradients(function), want))


def test_results_repeat_bit_for_bit(cuda):
    qkv = [randn(cuda, 2, 2048, h, 128).requires_grad_() for h in (8, 2, 2)]
    upstream = torch.randn_like(qkv[0])
    first, *others = (
        torch.autograd.grad(
            at.flash_attn_func(*qkv, causal=True, deterministic=True), qkv, upstream
        )
        for _ in range(5)
    )
    assert all(all(map(torch.equal, first, run)) for run in others)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def unrecorded(q, k, v):
    k = k.clone()
    with torch.no_grad():
        k *= 2
    return (q @ k.mT).softmax(-1) @ v


def test_what_has_no_gradient_is_refused_by_name():
    q, k, v = (x.requires_grad_() for x in random_inputs("cpu", 1, 2, 20, 20, 16))
    learned, heat = torch.ones(2, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    starts = torch.tensor([0, 2], dtype=torch.int32)
    plain = at.fuse(unrecorded)
    for words, call in {
        "by the scores' values": lambda: at.flex_attention(
            q, k, v, lambda s, b, h, i, j: s + learned[s.long().clamp(0, 1)]
        ),
        "caches": lambda: at.flash_attn_varlen_func(
            q[0], k, v, starts, starts, 2, 2, block_table=starts[None, :1]
        ),
        "maximum": lambda: at.fuse(lambda q, k: (q @ k.mT).amax(-1))(q, k),
        "return_key_weights": lambda: at.flash_attn_func(q, k, v, return_key_weights=True),
        "no_grad.. to change a tensor in place": lambda: plain(q, k, v),
        "autograd.Function": lambda: at.fuse(lambda q, k, v: Doubled.apply(q @ k.mT) @ v)(q, k, v),
        "for scale": lambda: sdpa(q, k, v, scale=heat),
        "for softcap": lambda: at.flash_attn_func(q, k, v, softcap=heat),
        "requires_grad": lambda: at.fuse(lambda q, k, v: q @ k.mT @ v * (-q).requires_grad)(
            q, k, v
        ),
        "kvcache has no gradient": lambda: (
            (q + at.flash_attn_with_kvcache(q, k, v)).sum().backward()
        ),
        "forward-mode": lambda: torch.autograd.forward_ad.dual_level()(sdpa)(q, k, v),
        "second derivative": lambda: torch.autograd.grad(sdpa(q, k, v).sum(), q, create_graph=True),
    }.items():
        with pytest.raises(attnc.UnsupportedError, match=words):
            call()
    with torch.no_grad():
        assert not plain(q, k, v).requires_grad
