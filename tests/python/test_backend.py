"""torch.compile(backend="attnc") takes attention however it is spelled, and changes no result."""

import copy
import inspect
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import attnc.torch as at


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    at.compile_report(clear=True)


def compiled(function, rest="aot_eager", strict=False, **options):
    settings = {"backend": rest, "strict": strict}
    return torch.compile(function, backend="attnc", options=settings, fullgraph=True, **options)


def results_of(function, inputs, parameters=()):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(
        (x * torch.arange(x.numel(), device=x.device).view(x.shape).cos()).sum() for x in results
    )
    leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_like_eager(fast, function, *inputs):
    """No further from float32 than twice what eager PyTorch is."""
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    wide = copy.deepcopy(function).float() if parameters else function
    widened = [x.float() if x.is_floating_point() else x for x in inputs]
    exact = results_of(wide, widened, wide.parameters() if parameters else ())
    plain, ours = (results_of(f, inputs, parameters) for f in (function, fast))
    for want, eager, got in zip(exact, plain, ours, strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        assert (got - want).norm() <= 2 * (eager - want).norm() + 2e-3 * want.norm() + 1e-6


def taken():
    return [x.taken for x in at.compile_report()]


def causal(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).tril()


def textbook(q, k, v):
    s = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    out = s.masked_fill(~causal(q), -math.inf).softmax(-1) @ v
    return out.transpose(1, 2).reshape(q.shape[0], q.shape[2], -1)


def in_place(q, k, v):
    s = torch.einsum("bhid,bhjd->bhij", q, k)
    s *= 0.25
    s.masked_fill_(~causal(q), -1e4)
    return torch.einsum("bhij,bhjd->bihd", F.softmax(s, -1, dtype=torch.float32).to(v.dtype), v)


def by_batches(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    bias = torch.arange(q.shape[1], device=q.device).to(q.dtype) / 16
    return torch.baddbmm(bias, q, k.mT, alpha=0.25).softmax(2).bmm(v)


def spelled_out(q, k, v):
    s = q @ k.mT / 4
    p = (s - s.amax(-1, keepdim=True)).exp()
    return (p / p.sum(-1, keepdim=True)) @ v


def grouped(q, k, v):
    k, v = (x[:, :1, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for x in (k, v))
    return ((q * 0.25) @ k.mT).softmax(-1) @ v


def differential(q, k, v):
    first, second = ((a @ b.mT / 4).softmax(-1) for a, b in ((q, k), (k, q)))
    return (first - 0.3 * second) @ v


def unused_weights(q, k, v):
    p = (q @ k.mT / 4).softmax(-1)
    _ = p.mean(1)
    return (p @ v).view(*p.shape[:3], -1)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, causal(q)).transpose(1, 2).flatten(2)


def checkpointed(q, k, v):
    return checkpoint(textbook, q, k, v, use_reentrant=False)


def changed_afterwards(q, k, v):
    bias = q[..., :1] * k[..., :1].mT
    out = (q @ k.mT / 4 + bias).softmax(-1) @ v
    bias.mul_(2)
    return out.add_(bias[..., :1])


def sigmoid(q, k, v):
    return torch.sigmoid(q @ k.mT / 4 - 3) @ v


def sink_by_lse(q, k, v):
    s = q @ k.mT / 4
    share = (s.float().logsumexp(-1, keepdim=True) - 3).sigmoid().to(v.dtype)
    return (s.softmax(-1) @ v) * share


def halves_of_the_heads(q, k, v):
    p = (q @ k.mT / 4).softmax(-1)
    return (p[:, :1] - 0.3 * p[:, 1:]) @ v[:, :1]


def projected_by_einsum(q, k, v):
    weights = v[0].transpose(0, 1)[:16] / 4
    q, k = (torch.einsum("bic,chd->bhid", x[:, 0], weights) for x in (q, k))
    return (q @ k.mT / 4).softmax(-1) @ v


SPELLINGS = [textbook, in_place, by_batches, spelled_out, grouped, differential]
SPELLINGS += [unused_weights, sdpa, checkpointed, changed_afterwards, sigmoid]


@pytest.mark.parametrize("function", SPELLINGS)
def test_any_spelling_is_taken_at_any_length(device, function):
    fast = compiled(function, strict=True, dynamic=True)
    for length in 21, 37:
        assert_like_eager(fast, function, *randn(device, 3, 4, 2, length, 16))
    assert taken() == [True]


@pytest.mark.parametrize("function", [sink_by_lse, halves_of_the_heads, projected_by_einsum])
def test_where_a_region_starts_and_ends(device, function):
    assert_like_eager(compiled(function, strict=True), function, *randn(device, 3, 2, 2, 21, 16))
    assert taken() == [True]


def test_einops():
    einops = pytest.importorskip("einops")

    def layer(q, k, v):
        s = q @ einops.repeat(k[:, 0], "b j d -> b 2 d j") / 4
        p = einops.rearrange(s, "b h i j -> (b h) i j").softmax(-1)
        return einops.rearrange(p @ v.flatten(0, 1), "(b h) i d -> b i (h d)", h=2)

    assert_like_eager(compiled(layer, strict=True), layer, *randn("cpu", 3, 2, 2, 21, 16))
    assert taken() == [True]


def test_no_score_matrix_is_left_in_the_graph():
    shapes = []

    def record(module, _):
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        shapes.extend(x.shape for x in values if isinstance(x, torch.Tensor))
        return torch._dynamo.lookup_backend("aot_eager")(module, _)

    compiled(textbook, record)(*randn("cpu", 3, 1, 2, 21, 16))
    assert shapes and not any(shape[-2:] == (21, 21) for shape in shapes)


def weights_returned(q, k, v):
    p = (q @ k.mT / 4).softmax(-1)
    return p @ v, p


def weights_averaged(q, k, v):
    p = (q @ k.mT / 4).softmax(-1)
    return p @ v, p.mean(1)


def sorted_scores(q, k, v):
    return (q @ k.mT / 4).sort(-1).values.softmax(-1) @ v


def talking_heads(q, k, v):
    mixing = torch.ones(2, 2, dtype=q.dtype).tril()
    s = F.linear((q @ k.mT / 4).permute(0, 2, 3, 1), mixing).permute(0, 3, 1, 2)
    return s.softmax(-1) @ v


def key_changed_meanwhile(q, k, v):
    k = k.clone()
    s = q.detach() @ k.detach().mT / 4
    k.zero_()
    return s.softmax(-1) @ (v + k)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (weights_returned, "returned"),
        (weights_averaged, ""),
        (sorted_scores, ""),
        (talking_heads, "linear"),
        (key_changed_meanwhile, "zero_"),
    ],
)
def test_what_is_left_stays_right_and_is_reported(function, reason):
    inputs = randn("cpu", 3, 2, 2, 21, 16)
    assert_like_eager(compiled(function), function, *inputs)
    [found] = at.compile_report()
    lines, first = inspect.getsourcelines(function)
    assert found.file == __file__ and "@" in lines[found.line - first]
    assert not found.taken and reason in found.reason and found.reason.startswith(__file__)
    with pytest.raises(Exception, match=f"strict.*\n.*:{found.line}: left"):
        compiled(function, strict=True)(*inputs)


def test_a_mask_that_changes_is_read_when_it_was():
    def two(q, k, v, mask):
        hidden = ~mask
        mask.fill_(True)
        first = (q @ k.mT).masked_fill(hidden, -1e4).softmax(-1) @ v
        return first + (q @ k.mT).masked_fill(~mask, -1e4).softmax(-1) @ v

    q, k, v = randn("cpu", 3, 1, 2, 21, 16) / 2
    torch.testing.assert_close(
        compiled(two)(q, k, v, causal(q)), two(q, k, v, causal(q)), atol=0.02, rtol=0.02
    )
    assert taken() == [True, True]


def test_a_dynamic_head_size_may_grow_past_the_limit():
    def across_channels(q, k, v):
        return ((q.mT @ k / q.shape[-2]).softmax(-1) @ v.mT).mT

    fast = compiled(across_channels, dynamic=True)
    for length in 40, 600:
        assert_like_eager(fast, across_channels, *randn("cpu", 3, 2, 3, length, 16))
    assert taken() == [True, False]


class Clipped(nn.Module):
    """It keeps each head's greatest score, as QK-clip needs."""

    def __init__(self, way):
        super().__init__()
        self.way, self.top = way, nn.Buffer(torch.zeros(2))

    def forward(self, q, k, v):
        s = q @ k.mT / 4
        s.masked_fill_(~causal(q), -math.inf)
        if self.way == "no_grad":
            with torch.no_grad():
                self.top.copy_(s.amax((0, 2, 3)))
        elif self.way == "early":
            self.top.copy_(s.flatten(2).max(-1).values.detach().amax(0))
        out = s.softmax(-1) @ v
        if self.way == "late":
            self.top.copy_(s.amax((0, 2, 3)).detach())
        return out


@pytest.mark.parametrize("way", ["no_grad", "early", "late"])
def test_the_greatest_score_may_be_kept(way):
    model, inputs = Clipped(way), randn("cpu", 3, 2, 2, 21, 16)
    assert_like_eager(compiled(model, strict=True), model, *inputs)
    got = model.top.clone()
    model(*inputs.float())
    torch.testing.assert_close(got, model.top, atol=0.02, rtol=0.01)
    assert not got.requires_grad


def test_a_mode_that_is_restored_between_the_products():
    def layer(q, k, v):
        p = (q @ k.mT / 4).softmax(-1)
        with torch.no_grad():
            scale = v.abs().amax()
        return p @ (v / scale)

    def half_recorded(q, k, v):
        with torch.no_grad():
            s = q @ k.mT / 4
        return s.softmax(-1) @ (v + q)

    for function in layer, half_recorded:
        assert_like_eager(compiled(function), function, *randn("cpu", 3, 2, 2, 21, 16))
    assert taken() == [True, False]


def test_a_layer_may_ask_which_of_its_own_kernels_would_run():
    def asking(q, k, v):
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(q)
        out, weights = weights_returned(q, k, v)
        return out * (1 + is_wrapped + torch.backends.mps.is_available()), weights

    def layer(*inputs):
        return asking(*inputs)[0]

    inputs = randn("cpu", 3, 2, 2, 21, 16)
    assert_like_eager(compiled(layer, strict=True), layer, *inputs)
    mapped = torch.compile(torch.vmap(layer), backend="eager")
    assert mapped(*inputs).equal(torch.vmap(layer)(*inputs))


def test_a_chain_of_products_is_no_attention():
    compiled(lambda q, k, v: q @ (k.mT @ v / 9), strict=True)(*randn("cpu", 3, 1, 2, 21, 16))
    assert not taken()


class Multihead(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer, self.options = nn.MultiheadAttention(32, 2, batch_first=True), options

    def forward(self, x, padding):
        return self.layer(x, x, x, key_padding_mask=padding, **self.options)[0]


@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention(device, need_weights):
    model = Multihead(need_weights=need_weights).to(device, torch.bfloat16)
    fast = compiled(model, dynamic=True)
    for length in 21, 37:
        padding = torch.arange(length, device=device) > torch.tensor(
            [[9], [99], [3]], device=device
        )
        assert_like_eager(fast, model, randn(device, 3, length, 32), padding)
    assert taken() == [True]


@pytest.mark.parametrize("blocks", [True, False])
def test_pytorchs_flex_attention(device, blocks):
    q, k, v = randn(device, 3, 1, 2, 200, 16)
    slopes = torch.rand(2, device=device) / 50
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 200, 200, device=device)

    def layer(attend):
        def score(s, b, h, i, j):
            return s + slopes[h] * (j - i)

        return attend(q, k[:, :1], v[:, :1], score, mask if blocks else None, None, True, True)

    with torch.no_grad():
        got, want = compiled(layer)(flex_attention), layer(at.flex_attention)
    torch.testing.assert_close(got, want, atol=0.01, rtol=0.01)
    assert [x.reason for x in at.compile_report()] == [None]


def test_float32_is_taken_and_float64_is_left():
    def narrowed(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return textbook(q, k, v)

    inputs = randn("cpu", 3, 2, 2, 21, 16).float()
    torch.testing.assert_close(compiled(textbook)(*inputs), textbook(*inputs))
    torch.testing.assert_close(compiled(narrowed)(*inputs), narrowed(*inputs), atol=0.03, rtol=0.03)
    assert compiled(textbook)(*inputs.double()).equal(textbook(*inputs.double()))
    assert taken() == [True, True, False]


def test_dropout_draws_anew_and_its_gradient_has_the_same_pattern():
    def dropped(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.5) @ v

    q, k, v = randn("cpu", 3, 1, 1, 16, 16)
    identity, fast = torch.eye(16, dtype=v.dtype)[None, None].requires_grad_(), compiled(dropped)
    weights = fast(q, k, identity)
    assert 0.3 < (weights == 0).float().mean() < 0.7 and not weights.equal(fast(q, k, identity))
    [gradient] = torch.autograd.grad(weights, identity, v)
    torch.testing.assert_close(gradient, weights.mT @ v, atol=0.02, rtol=0.02)
    assert taken() == [True]


def test_no_seed_is_drawn_without_dropout():
    def layers(q, k, v):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        weights = F.dropout((out @ k.mT / 4).softmax(-1), 0.5, training=False)
        return F.dropout(weights, 0.0) @ v

    inputs = randn("cpu", 3, 1, 1, 16, 16)
    fast = compiled(layers)
    fast(*inputs)
    before = torch.get_rng_state()
    fast(*inputs)
    assert torch.get_rng_state().equal(before) and taken() == [True, True]


def test_inductor_takes_the_rest(device):
    def block(q, k, v):
        return textbook(q.sin(), k, v).relu()

    fast = torch.compile(block, backend="attnc", fullgraph=True)
    assert_like_eager(fast, block, *randn(device, 3, 2, 2, 21, 16))
    assert taken() == [True]


def test_importing_registers_it_and_doesnt_import_dynamo():
    code = """import sys, torch, attnc.torch
assert "torch._dynamo" not in sys.modules
assert "attnc" in torch.compiler.list_backends()"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_transform_is_left_right():
    def loss(q):
        return ((q @ q.mT).softmax(-1) @ q).sin().sum() + q.cos().sum()

    q, gradient = torch.randn(1, 2, 9, 16), torch.func.grad(loss)
    torch.testing.assert_close(compiled(gradient)(q), gradient(q))
    assert "torch.func" in at.compile_report()[0].reason


def test_an_op_whose_result_is_unused_still_writes():
    def layer(q):
        out = ((q @ q.mT).softmax(-1) @ q)[0].clone()
        F.embedding(torch.tensor([0, 1]), out, max_norm=0.1)
        return out

    q = torch.randn(2, 9, 16)
    torch.testing.assert_close(compiled(layer)(q), layer(q))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_an_unused_norm_still_updates_its_statistics(norm):
    def layer(q, watcher):
        out = (q @ q.mT).softmax(-1) @ q
        watcher(out)
        return out

    q = torch.randn(2, 9, 16) + 1
    ours, theirs = (norm(9, track_running_stats=True) for _ in range(2))
    compiled(layer)(q, ours), layer(q, theirs)
    torch.testing.assert_close(ours.running_mean, theirs.running_mean, atol=1e-4, rtol=1e-4)
    assert theirs.running_mean.all() and taken() == [True]


def test_an_unused_norm_of_the_weights_that_writes_nothing_doesnt_count():
    def layer(q):
        weights = (q @ q.mT).softmax(-1)
        F.layer_norm(weights, [9]), weights.norm()
        return weights @ q

    q = torch.randn(2, 9, 16)
    torch.testing.assert_close(compiled(layer)(q), layer(q), atol=1e-4, rtol=1e-4)
    assert taken() == [True]


def test_attention_with_no_batch_is_taken_and_a_classifier_is_no_attention():
    head = nn.Parameter(torch.randn(5, 16))

    def layer(q, k):
        out = (q @ k.T).softmax(-1) @ k
        return (out @ head.T).softmax(-1), (out @ q.T).softmax(-1)

    q, k = torch.randn(9, 16), torch.randn(12, 16)
    torch.testing.assert_close(compiled(layer)(q, k), layer(q, k), atol=1e-4, rtol=1e-4)
    assert taken() == [True]


def test_attention_inside_cond_is_reported():
    def layer(q):
        return torch.cond(q.sum() > 0, lambda x: (x @ x).softmax(-1) @ x, torch.sin, (q,))

    compiled(layer)(torch.randn(1, 2, 16, 16))
    assert "inside `cond`" in at.compile_report()[0].reason
