"""Dropout. With equal scores and values that are the identity, the output is its pattern."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, randn, random_inputs, sdpa
from gradient_checks import check_gradients, flash_reference
from serving_checks import offsets
from torch.utils.checkpoint import checkpoint

import attnc
import attnc.torch as at
from attnc import _handles


def masked(q, k, v, p):
    return sdpa(q, k, v, torch.ones(k.shape[2], dtype=torch.bool, device=q.device), p)


def flash(q, k, v, p, **options):
    return at.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), p, **options).transpose(1, 2)


def varlen(q, k, v, p):
    starts = (offsets(q.device, [x.shape[2]] * len(x)) for x in (q, k))
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out = at.flash_attn_varlen_func(*packed, *starts, q.shape[2], k.shape[2], p)
    return out.unflatten(0, (len(q), -1)).transpose(1, 2)


ENTRIES = {
    "sdpa": lambda q, k, v, p: sdpa(q, k, v, dropout_p=p),
    "attn_mask": masked,
    "flash": flash,
    "varlen": varlen,
    "F.dropout": at.fuse(
        lambda q, k, v, p: F.dropout((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1), p) @ v
    ),
    "fused sdpa": at.fuse(lambda q, k, v, p: F.scaled_dot_product_attention(q, k, v, None, p)),
    "nested": at.fuse(lambda q, k, v, p: sdpa(q, k, v, None, p)),
}
each_entry = pytest.mark.parametrize("name", ENTRIES)


def blank(q, k):
    identity = torch.eye(k.shape[2]).to(q).expand(*k.shape[:2], -1, -1).contiguous()
    return torch.zeros_like(q), k, identity


def pattern(function, q, k, p, seed=0):
    torch.manual_seed(seed)
    return function(*blank(q, k), p) != 0


@each_entry
def test_the_kept_share_and_its_independence(name):
    q, k, _ = random_inputs("cpu", 2, 3, 70, 48, 16)
    kept, other = (pattern(ENTRIES[name], q, k, 0.3, seed).double() - 0.7 for seed in (0, 1))
    limit = 5 / math.sqrt(kept.numel() / 2)  # standard deviations
    assert kept.mean().abs() < limit * math.sqrt(0.21)
    for second in other, *(kept.roll(1, axis) for axis in range(4)):
        assert (kept * second).mean().abs() < limit * 0.21
    assert len(kept.flatten(0, 2).unique(dim=0)) == 2 * 3 * 70


def check_under_the_same_pattern(name, q, k, v):
    factor = pattern(ENTRIES[name], q, k, 0.25) / 0.75

    def ours(*x):
        torch.manual_seed(0)
        return ENTRIES[name](*x, 0.25)

    def eager(q, k, v):
        return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) * factor @ v

    assert_rows_near(ours(q, k, v), eager(q.double(), k.double(), v.double()))
    check_gradients(ours, eager, q, k, v)


@each_entry
def test_results_and_gradients(name):
    check_under_the_same_pattern(name, *random_inputs("cpu", 2, 2, 21, 72, 16))


@pytest.mark.parametrize("name", ["sdpa", "F.dropout"])
def test_results_and_gradients_on_a_gpu(cuda, name):
    q, k, _ = random_inputs(cuda, 2, 2, 200, 128, 128)
    check_under_the_same_pattern(name, q, k, torch.randn_like(k))


def test_with_sinks_and_grouped_heads():
    q, k, v = (randn("cpu", 1, heads, 24, 16) for heads in (4, 2, 2))
    factor = pattern(flash, q, k, 0.5)[0] * 2

    def ours(q, k, v, sinks):
        torch.manual_seed(0)
        return flash(q, k, v, 0.5, sinks=sinks, causal=True)

    def eager(q, k, v, sinks):
        qkv = (x[0].transpose(0, 1) for x in (q, k, v))
        return flash_reference(*qkv, kept=factor, sinks=sinks, causal=True)[0].transpose(0, 1)[None]

    check_gradients(ours, eager, q, k, v, torch.randn(4))


@each_entry
def test_each_call_draws_anew_and_any_share_is_one_kernel(name):
    def compiles():
        return [x.cache_info().misses for x in (_handles.compile_text, _handles.compile_attention)]

    function, qkv = ENTRIES[name], random_inputs("cpu", 1, 2, 9, 20, 16)
    torch.manual_seed(3)
    first, second = function(*qkv, 0.5), function(*qkv, 0.5)
    before = compiles()
    torch.manual_seed(3)
    assert first.equal(function(*qkv, 0.5)) and not first.equal(second)
    assert function(*qkv, 0.1).any() and not function(*qkv, 1.0).any()
    assert compiles() == before
    for wrong in -0.1, 1.5, math.nan:
        with pytest.raises(attnc.InvalidArgumentError, match="from 0 to 1"):
            function(*qkv, wrong)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["sdpa", "flash", "F.dropout"])
def test_checkpointing_replays_the_pattern(name, reentrant):
    qkv = random_inputs("cpu", 1, 2, 9, 70, 16)

    def gradients(function):
        leaves = [x.clone().requires_grad_() for x in qkv]
        torch.manual_seed(1)
        function(*leaves, 0.5).float().square().sum().backward()
        return [x.grad for x in leaves]

    got = gradients(lambda *x: checkpoint(ENTRIES[name], *x, use_reentrant=reentrant))
    assert all(map(torch.equal, got, gradients(ENTRIES[name])))


def test_each_replay_of_a_cuda_graph_draws_anew(cuda):
    given = blank(*random_inputs(cuda, 2, 2, 200, 128, 128)[:2])
    sdpa(*given, None, 0.25)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sdpa(*given, None, 0.25)
    graph.replay()
    first = out != 0
    graph.replay()
    assert abs((first & (out != 0)).float().mean() - 0.75**2) < 0.01


def test_dropout_of_other_tensors_in_a_fused_function():
    def layer(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1) @ F.dropout(v, 0.5), 0.5)

    q, k, v = random_inputs("cpu", 2, 2, 64, 1, 64)
    v = torch.ones_like(v).requires_grad_()
    out = at.fuse(layer)(q, k, v)
    assert set(out.unique().tolist()) == {0, 4} and 0.17 < (out != 0).float().mean() < 0.33
    out.sum().backward()
    assert v.grad.equal(out.sum(2, keepdim=True))


def test_the_lse_is_that_of_the_scores_before_dropout(device):
    q, k, v = (randn(device, 2, 70, 2, 64).requires_grad_() for _ in "qkv")
    torch.manual_seed(1)
    alone = at.flash_attn_func(q, k, v, 0.3)
    torch.manual_seed(1)
    out, lse, weights = at.flash_attn_func(q, k, v, 0.3, return_attn_probs=True)
    want = (torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8).logsumexp(-1)
    assert out.equal(alone) and weights.numel() == 0
    torch.testing.assert_close(lse.double(), want, rtol=1e-4, atol=3e-3)
    got, wanted = (torch.autograd.grad(x.sum(), (q, k)) for x in (lse, want))
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.02)


def test_what_dropout_excludes():
    q = randn("cpu", 1, 4, 4, 16)
    for words, call in {
        "batch_invariant": lambda: at.flash_attn_func(q, q, q, 0.1, batch_invariant=True),
        "keys' weights": lambda: at.flash_attn_func(q, q, q, 0.1, return_key_weights=True),
        "part of a mod": lambda: at.flex_attention(q, q, q, lambda s, *_: F.dropout(s)),
    }.items():
        with pytest.raises(attnc.Error, match=words):
            call()
