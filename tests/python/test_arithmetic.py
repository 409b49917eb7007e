"""Fusing changes no arithmetic: gradients stay finite, NaN stays NaN, and integers stay exact."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, randn, random_inputs
from variant_checks import check_flex, check_fused, exact

import attnc
from attnc.torch import flex_attention, fuse

NOW = 1_700_000_000
LATER = NOW + 1.5


def places(x):
    return torch.arange(x.shape[2], device=x.device)


def attend(s, v):
    return s.softmax(-1).to(v.dtype) @ v


def relative(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, leaves, upstream.to(out))


# The last of each pair is the same function as float64 can take it.
ACTIVATIONS = {
    "sigmoid": (torch.sigmoid,),
    "by hand": (lambda x: 1 / (1 + torch.exp(-x)), torch.sigmoid),
    "exp2 by hand": (lambda x: 1 / (torch.exp2(-x / math.log(2)) + 1), torch.sigmoid),
    "by a power": (lambda x: (1 + torch.exp(-x)) ** -1, torch.sigmoid),
    "silu": (F.silu,),
    "softplus": (F.softplus,),
    "logsigmoid": (lambda x: F.logsigmoid(x).exp(),),
    "mish": (F.mish,),
    "elu": (lambda x: F.elu(-x).neg().exp().clamp(max=2),),
    "logaddexp": (lambda x: torch.logaddexp(x, 2 * x - 1),),
    "gelu": (F.gelu,),
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"),),
    "untaken": (lambda x: torch.where(x > 0, x.sqrt() * x, 0), lambda x: x.relu() ** 1.5),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_in_the_far_tail(device, name):
    def layer(activation, q, k, v, slopes):
        i = places(q)
        s = q @ k.mT / 4 - slopes[:, None, None] * (i[:, None] - i).abs()
        return (activation(s) * (i <= i[:, None])).to(v.dtype) @ v

    inputs = [*random_inputs(device, 1, 2, 200, 200, 16), torch.tensor([0.5, 1.0], device=device)]
    ours, theirs = ACTIVATIONS[name][0], ACTIVATIONS[name][-1]
    want = with_gradients(lambda *x: layer(theirs, *x), map(exact, inputs))
    got = with_gradients(fuse(lambda *x: layer(ours, *x)), inputs)
    assert max(map(relative, got, want)) < 2e-2


def test_sigmoid_keeps_its_digits_in_the_tail(device):
    def layer(q, k, v):
        return (q @ k.mT / 4 - 60).sigmoid().to(v.dtype) @ v

    inputs = random_inputs(device, 1, 2, 40, 40, 16)
    want = with_gradients(layer, map(exact, inputs))
    assert max(map(relative, with_gradients(fuse(layer), inputs), want)) < 1e-2


def test_gates_and_norms_at_their_extremes(device):
    def layer(q, k, v, gate):
        out = attend(q @ k.mT / 4, v).float()
        return out * F.silu(gate * 100) + (gate * 100).sigmoid() + gate.norm(dim=-1, keepdim=True)

    inputs = [*random_inputs(device, 1, 2, 40, 40, 16), torch.randn(1, 2, 40, 16, device=device)]
    inputs[3][0, 0, 0] = 0
    want = with_gradients(layer, map(exact, inputs))
    assert max(map(relative, with_gradients(fuse(layer), inputs), want)) < 2e-2


EXTREMES = {
    "minimum": lambda s: torch.minimum(s, s.new_full((), 5)).sum(-1),
    "maximum": lambda s: torch.max(s.new_full((), 5), s).sum(-1),
    "clamp": lambda s: s.clamp(-1, 1).sum(-1),
    "clamp's bound": lambda s: torch.zeros_like(s).clamp(min=s).sum(-1),
    "relu": lambda s: s.relu().sum(-1),
    "hardtanh": lambda s: F.hardtanh(s).sum(-1),
    "fmin": lambda s: torch.fmin(s, s.new_full((), 5)).sum(-1),
    "amax": lambda s: s.amax(-1),
    "min": lambda s: s.min(-1).values,
    "norm": lambda s: s.norm(math.inf, -1),
    "first": lambda s: s.topk(1).values[..., -1],
    "second": lambda s: s.topk(2).values[..., -1],
    "least": lambda s: s.topk(1, largest=False).values[..., -1],
}


@pytest.mark.parametrize("name", EXTREMES)
def test_nan_among_the_scores(device, name):
    def layer(q, k, bias):
        return EXTREMES[name]((q @ k.mT).float() + bias)

    q, k, _ = random_inputs(device, 1, 1, 20, 150, 16)
    bias = torch.zeros(20, 150, device=device)
    bias[3, 77] = math.nan
    want = EXTREMES[name](q.float() @ k.float().mT + bias)
    torch.testing.assert_close(fuse(layer)(q, k, bias), want, rtol=1e-3, atol=1e-2, equal_nan=True)


def test_nan_in_a_rows_maximum(device):
    def layer(q, k, v, x):
        return attend(q @ k.mT, v) * x.amax(-1, keepdim=True)

    x = randn(device, 20, 50)
    x[3, 41] = math.nan
    out = fuse(layer)(*random_inputs(device, 1, 1, 20, 20, 16), x)
    assert out.isnan().any(-1).flatten().nonzero().tolist() == [[3]]


def test_the_maximum_of_a_stored_graph_ignores_nan(device):
    text = """attn.graph @g(%q: [B, H, M, 16] bf16, %k: [B, H, N, 16] bf16) -> (out) {
      %s = attn.matmul %q, %k transpose_b : [B, H, M, 16] bf16, [B, H, N, 16] bf16
      %top = attn.max %s : [B, H, M, N] f32
      attn.return %top : [B, H, M, 1] f32
    }"""
    q, k, _ = random_inputs(device, 1, 1, 20, 30, 16)
    k[0, 0, 5, 0] = math.nan
    want = (q.float() @ k.float().mT).nan_to_num(-math.inf).amax(-1, keepdim=True)
    torch.testing.assert_close(
        attnc.compile_graph(text, device=device)(q, k), want, rtol=1e-3, atol=1e-3
    )


WIDENED = {
    "scaled": lambda q, k, v, x: attend(q.float() @ k.float().mT * 0.25, v),
    "scaled first": lambda q, k, v, x: (
        (q.float() / 4 * x[0, 0] @ k.float().mT).softmax(-1) @ v.float()
    ),
    "cosine": lambda q, k, v, x: attend(
        F.normalize(q.float(), dim=-1) @ F.normalize(k.float(), dim=-1).mT * 9, v
    ),
    "cast back": lambda q, k, v, x: attend((q.float() * x).to(q.dtype) @ k.mT / 4, v),
    "cast back and widened": lambda q, k, v, x: attend(
        (q * x).to(q.dtype).float() @ k.float().mT / 4, v
    ),
    "softmax in float32": lambda q, k, v, x: (
        (q @ k.mT / 4).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
    ),
    "double": lambda q, k, v, x: (
        (q.double() @ k.double().mT / 4 + x[:, :1].double()).softmax(-1) @ v.double()
    ).float(),
}


@pytest.mark.parametrize("name", WIDENED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_of_widened_halves(name, dtype):
    inputs = *random_inputs("cpu", 1, 2, 30, 30, 16, dtype), torch.rand(30, 16)

    def layer(q, k, v):
        return WIDENED[name](q, k, v, inputs[3])

    got, want = (with_gradients(function, inputs[:3]) for function in (fuse(layer), layer))
    assert max(relative(x, y.double()) for x, y in zip(got, want, strict=True)) < 2e-2


@pytest.mark.parametrize(
    "layer",
    [
        lambda q, k, v, x: attend((q.float() * x.exp()) @ (k.float() / x.exp()).mT, v),
        lambda q, k, v, x: (q @ k.mT).float().softmax(-1) @ (v + x),
        lambda q, k, v, x: (q.float() @ k.float().mT - 20).exp() @ v.float(),
    ],
)
def test_a_product_that_needs_float32_gets_it(layer):
    inputs = *random_inputs("cpu", 1, 2, 30, 30, 16, torch.float16), torch.rand(30, 16)
    assert "products f32" in fuse(layer).graph(*inputs)
    assert relative(fuse(layer)(*inputs), layer(*inputs).double()) < 2e-3


@pytest.mark.parametrize(
    "score",
    [
        lambda s, t, i, j: torch.where(t[j] <= t[i], s, -math.inf),
        lambda s, t, i, j: torch.where(t[i] - t[j] < 60, s, -math.inf),
        lambda s, t, i, j: s + t[j] / 60 - t[i] / 60,
        lambda s, t, i, j: s + t[j] + t[0] - 2 * t[i],
        lambda s, t, i, j: s + t[j].sin(),
        lambda s, t, i, j: s + torch.stack([t[i], t[j]]) @ t.new_tensor([1, -1]),
        lambda s, t, i, j: s + t[j] % 60,
        lambda s, t, i, j: s + t[j].long() % 60,
        lambda s, t, i, j: s + (t[j] > NOW + 0.5),
    ],
)
def test_float64_times_are_refused(score):
    times = NOW + 5 * torch.arange(30).double()
    with pytest.raises(
        attnc.UnsupportedError, match=r"arithmetic\.py:\d+: \w+: .* float64 numbers"
    ):
        flex_attention(
            *random_inputs("cpu", 1, 1, 30, 30, 16), lambda s, b, h, i, j: score(s, times, i, j)
        )


@pytest.mark.parametrize(
    "score",
    [
        lambda s, t, i, j: s - (t[i] - t[j]).abs() / 3,
        lambda s, t, i, j: s + t[j] - t[i],
        lambda s, t, i, j: s - (t[j] - LATER) ** 2,
        lambda s, t, i, j: s * (1_700_000_000.5 - t[j]),
    ],
)
def test_differences_of_float64_times(score):
    times = NOW + 0.1 * torch.arange(30).double()
    inputs = random_inputs("cpu", 1, 1, 30, 30, 16)
    check_flex(*inputs, score_mod=lambda s, b, h, i, j: score(s, times, i, j))


def test_a_float64_bias_too_large_for_float32_is_nan():
    times, inputs = NOW + torch.arange(30).double(), random_inputs("cpu", 1, 1, 30, 30, 16)
    assert flex_attention(*inputs, lambda s, b, h, i, j: s + times[j] / 60).isnan().all()
    check_flex(*inputs, score_mod=lambda s, b, h, i, j: s - times[j] * (j > i))


@pytest.mark.parametrize(
    "layer",
    [
        lambda q, k, v, t: attend(q @ k.mT - t / 60, v),
        lambda q, k, v, t: attend(q @ k.mT + -t * (1 + places(q))[:, None], v),
        lambda q, k, v, t: F.scaled_dot_product_attention(q, k, v, t[None]),
        lambda q, k, v, t: attend(torch.baddbmm(t, q[0].double(), k[0].double().mT), v),
    ],
)
def test_other_ways_for_a_float64_time_to_join_the_scores(layer):
    times, inputs = NOW + torch.arange(30).double(), random_inputs("cpu", 1, 1, 30, 30, 16)
    assert fuse(layer)(*inputs, times).isnan().all()
    check_fused(layer, *inputs, (times - NOW) / 30)


def test_unsigned_times():
    def layer(q, k, v, t):
        return attend(q @ k.mT / 4 + t.long() % 7, v)

    times = (2 * NOW + torch.arange(30)).to(torch.uint32)
    check_fused(layer, *random_inputs("cpu", 1, 1, 30, 30, 16), times)


def test_the_remainder_of_a_large_float():
    def layer(q, k, v, t):
        return attend(q @ k.mT / 4 + t % 7.3 + (t / 2**20 // 0.1) % 2, v)

    inputs, times = random_inputs("cpu", 1, 1, 30, 30, 16), NOW + 128.0 * torch.arange(30)
    assert_rows_near(fuse(layer)(*inputs, times), layer(*map(exact, inputs), times))


def test_float64_slopes_and_biases():
    def layer(q, k, v, slopes, bias):
        distance = (places(q)[:, None] - places(k)).abs()
        return attend(q @ k.mT / 4 - slopes[:, None, None] * distance, v) + attend(
            q @ k.mT + bias, v
        )

    check_fused(
        layer,
        *random_inputs("cpu", 1, 2, 30, 30, 16),
        torch.rand(2).double(),
        torch.randn(30).double(),
    )


AGES = {
    "max": lambda t: t.max() - t,
    "min": lambda t: t - t.amin(),
    "negative": lambda t: (-t).max() + t,
    "sum": lambda t: t.sum() // len(t) - t,
    "rows": lambda t: t.view(4, 8).amax(-1).repeat_interleave(8) * 2 - 2 * t,
    "dot": lambda t: (t.dot(t % 3) - t) % 64,
    "doubles": lambda t: (t[-1].double() - t.double()).abs(),
    "compared as doubles": lambda t: 40 * (t.double() > t[9].double()),
}


@pytest.mark.parametrize("name", AGES)
@pytest.mark.parametrize("start", [NOW, 10**6 * NOW])
def test_large_integers_stay_exact(device, name, start):
    def layer(q, k, v, t):
        return attend((q @ k.mT / 4).masked_fill(AGES[name](t) > 30, -math.inf), v)

    times = start + 5 * torch.arange(32)
    inputs = random_inputs("cpu", 1, 1, 32, 32, 16)
    got = fuse(layer)(*(x.to(device) for x in (*inputs, times)))
    assert_rows_near(got.cpu(), layer(*map(exact, inputs), times))


def test_integers_reduced_along_the_keys(device):
    def layer(q, k, t):
        liked = torch.where(q @ k.mT > 0, t, 0)
        return (liked.amax(-1) % 1000).float(), (liked.sum(-1) % 1000).float()

    q, k = (x.sign() + 0.25 for x in random_inputs(device, 1, 1, 20, 200, 16)[:2])
    times = NOW + 7 * torch.arange(200, device=device)
    for got, want in zip(fuse(layer)(q, k, times), layer(q.float(), k.float(), times), strict=True):
        assert got.equal(want)


def test_numbers_are_rounded_as_pytorch_rounds_them():
    def layer(q, k, v, mask, ids, low):
        hidden = (
            (mask == low)
            | (mask <= -1e4) & (mask > -1e5)
            | (ids == torch.full((), NOW + 1.0, dtype=torch.int64))
        )
        return attend((q @ k.mT).masked_fill(hidden, -math.inf), v)

    inputs = random_inputs("cpu", 1, 1, 8, 8, 16)
    mask, ids = torch.tensor([0, -1e9, -1e4, 0] * 2).bfloat16(), NOW - 2 + torch.arange(8)
    want = layer(*map(exact, inputs), mask, ids, -1e9)
    assert_rows_near(fuse(layer)(*inputs, mask, ids, -1e9), want)
    assert "attn.round_bf16" in fuse(layer).graph(*inputs, mask, ids, -1e9)


def test_the_padding_row_of_an_embedding(device):
    table = torch.nn.Embedding(8, 2, padding_idx=-3).to(device)
    hops = torch.randint(8, (1, 30, 30), device=device)
    torch.nn.init.normal_(table.weight)

    def layer(q, k, v):
        return attend(q @ k.mT / 4 + table(hops).permute(0, 3, 1, 2), v)

    inputs = random_inputs(device, 1, 2, 30, 30, 16)
    got, want = (
        torch.autograd.grad(f(*x).float().square().sum(), table.weight)[0]
        for f, x in ((fuse(layer), inputs), (layer, map(exact, inputs)))
    )
    assert not got[5].any() and relative(got, want) < 3e-2


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda t, n: F.embedding(n, t, max_norm=1.0), "max_norm"),
        (lambda t, n: F.embedding(n, t, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda t, n: F.embedding(n, t, sparse=True), "sparse"),
        (lambda t, n: torch.linalg.norm(t, 2), "a norm of order 2 over 2 dimensions"),
        (lambda t, n: torch.zeros(16, layout=torch.sparse_coo), "layout=torch.sparse_coo"),
        (lambda t, n: torch.add(t[n], 1, out=torch.empty(8, 16)), "add"),
        (lambda t, n: t[n].type("torch.IntTensor"), "pass a torch.dtype"),
    ],
)
def test_an_argument_that_is_not_honoured_is_refused(call, message):
    table, ids = torch.randn(8, 16, requires_grad=True), torch.arange(8)
    with pytest.raises(attnc.UnsupportedError, match=message):
        fuse(lambda q, k, v: attend(q @ k.mT, v) + call(table, ids))(
            *random_inputs("cpu", 1, 1, 8, 8, 16)
        )
