"""Under FlopCounterMode and selective checkpointing, which watch PyTorch's dispatcher."""

import functools

import pytest
import torch
from attention_checks import randn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import attnc.torch as at


def flash(q, k, v, **options):
    return at.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), **options)


def plain(q, k, v, share=0.0):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return torch.nn.functional.dropout((q @ k.mT / 4).softmax(-1), share) @ v


def inputs(device):
    shapes = (2, 4, 9, 32), (2, 2, 11, 32), (2, 2, 11, 16)
    return [randn(device, *shape).requires_grad_() for shape in shapes]


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return at.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    "make",
    [
        Layer,
        lambda: flash,
        lambda: at.fuse(plain),
        lambda: functools.partial(at.flex_attention, enable_gqa=True),
    ],
)
def test_flops_are_those_of_pytorchs_own_attention(device, make):
    function, given = make(), inputs(device)
    shapes = (2, 4, 9, 32), (2, 4, 11, 32), (2, 4, 11, 16)
    forward, backward = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 9, 16), *shapes)
    assert flops(lambda: function(*given)) == forward == flops(lambda: plain(*given))
    assert flops(lambda: function(*given).sum().backward()) == forward + backward


def test_flops_go_to_their_module_and_an_exported_program_has_them():
    given, model = [x.detach() for x in inputs("cpu")], Layer()
    with FlopCounterMode(display=False) as counter:
        model(*given)
    want = flops(lambda: plain(*given))
    assert counter.get_flop_counts()["Layer"] == {"attnc.attention": want}
    exported = torch.export.export(model, tuple(given)).module()
    assert flops(lambda: exported(*given)) == want


def test_flops_follow_each_requests_lengths(device):
    def ints(*numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=device)

    each = 2 * 2 * (16 + 16)  # for a query and a key
    q, k = randn(device, 7, 2, 16), randn(device, 30, 2, 16)
    packed = functools.partial(at.flash_attn_varlen_func, q, k, k, ints(0, 2, 7), ints(0, 20, 30))
    assert flops(lambda: packed(5, 20)) == each * (2 * 20 + 5 * 10)
    assert flops(lambda: packed(5, 20, seqused_k=ints(4, 3))) == each * (2 * 4 + 5 * 3)
    (q, *new), caches = randn(device, 3, 2, 3, 2, 16), randn(device, 2, 2, 64, 2, 16)
    step = functools.partial(at.flash_attn_with_kvcache, q, *caches)
    assert flops(lambda: step(cache_seqlens=40)) == each * 2 * 3 * 40
    lengths = {"cache_seqlens": ints(5, 30), "cache_leftpad": ints(0, 10)}
    assert flops(lambda: step(*new, **lengths)) == each * 3 * (8 + 23)


def dropping(q, k, v):
    """Only its first call reads the strides of a converted table, which takes a cast."""
    shifts = torch.arange(11, dtype=torch.int8, device=q.device)
    first = at.fuse(plain)(q * 2, k, v, 0.5) + flash(q, k, v, dropout_p=0.5).transpose(1, 2)
    second = at.flex_attention(q, k, v, lambda s, b, h, i, j: s - shifts[j], enable_gqa=True)
    return (first @ second.mT).float().tanh()


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_checkpointing_from_the_first_call(device, policy):
    contexts = functools.partial(selective, lambda *_, **__: policy)
    saving = functools.partial(checkpoint, dropping, use_reentrant=False, context_fn=contexts)
    given, results = inputs(device), []
    for function in saving, dropping:
        torch.manual_seed(1)
        out = function(*given)
        results.append([out, *torch.autograd.grad(out.sum(), given)])
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("saves", "launches"), [(True, 1), (False, 2)])
def test_a_compiled_policy_chooses_whether_attention_runs_again(saves, launches):
    at.register_ops()
    op = torch.ops.attnc.attention.default
    contexts = functools.partial(selective, [op] if saves else [])

    def layer(q, k, v):
        return flash(q * 2, k, v).sin()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def saving(*given):
        return checkpoint(layer, *given, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    given = inputs("cpu")
    saving(*given)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = torch.autograd.grad(saving(*given).sum(), given)
    assert [x.name for x in profile.events()].count("attnc::attention") == launches
    torch.testing.assert_close(got, torch.autograd.grad(layer(*given).sum(), given))
