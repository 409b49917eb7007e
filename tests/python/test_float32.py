"""float32 operands are multiplied as float32, or as TF32 where PyTorch's switch says so."""

import math

import pytest
import torch
import torch.nn.functional as F

import attnc
import attnc.torch as at

BOUND = 3e-5


def errors(ours, plain, *inputs):
    """Of the result and of each gradient, against float64."""

    def everything(function, dtype):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        upstream = torch.randn(out.shape, generator=torch.Generator("cpu").manual_seed(1))
        return out, *torch.autograd.grad(out, leaves, upstream.to(out))

    pairs = zip(everything(ours, None), everything(plain, torch.float64), strict=True)
    return [((got - want).norm() / want.norm()).item() for got, want in pairs]


def operands(device, size=64, queries=150, keys=200, group=1, value_size=None):
    shapes = (2 * group, queries, size), (2, keys, size), (2, keys, value_size or size)
    return [torch.randn(1, *shape, device=device) for shape in shapes]


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("size", "value_size", "group", "causal"),
    [(64, 64, 1, False), (128, 128, 4, True), (22, 7, 2, True), (256, 256, 1, False)],
)
def test_scaled_dot_product_attention(device, size, value_size, group, causal):
    def through(function):
        return lambda *qkv: function(*qkv, is_causal=causal, enable_gqa=True)

    qkv = operands(device, size, group=group, value_size=value_size)
    both = map(through, (at.scaled_dot_product_attention, F.scaled_dot_product_attention))
    assert max(errors(*both, *qkv)) < BOUND


def test_a_learned_bias(device):
    inputs = *operands(device), torch.randn(2, 150, 200, device=device)
    both = at.scaled_dot_product_attention, F.scaled_dot_product_attention
    assert max(errors(*both, *inputs)) < BOUND


def test_flex_attention_with_a_soft_cap(device):
    def ours(q, k, v):
        return at.flex_attention(
            q, k, v, lambda s, *_: 5 * torch.tanh(s / 5), mask_mod=lambda b, h, i, j: j <= i + 50
        )

    def plain(q, k, v):
        scores = 5 * torch.tanh(q @ k.mT / 8 / 5)
        return (scores + torch.full_like(scores, -math.inf).triu(51)).softmax(-1) @ v

    assert max(errors(ours, plain, *operands(device))) < BOUND


def test_a_fused_layer_with_work_on_its_operands(device):
    def layer(q, k, v):
        return (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * 9).sigmoid() @ v

    assert max(errors(at.fuse(layer), layer, *operands(device))) < BOUND


def test_operands_that_were_widened_and_then_changed(device):
    def layer(q, k, v, decay):
        q, k, v = (x.to(decay.dtype) for x in (q, k, v))
        return ((q * decay.exp()) @ (k / decay.exp()).mT).tril() @ v

    qkv = [x.half() for x in operands(device, queries=64, keys=64)]
    decay = -0.25 * torch.arange(64.0, device=device)[:, None]
    assert errors(at.fuse(layer), layer, *qkv, decay)[0] < BOUND


def test_widened_weights_are_rounded_only_where_the_result_is(device):
    def layer(q, k, v):
        return (q.float() @ k.float().mT / 8).softmax(-1) @ v.float()

    qkv = [x.bfloat16() for x in operands(device)]
    want = F.scaled_dot_product_attention(*(x.double() for x in qkv))
    assert (at.fuse(layer)(*qkv) - want).norm() < BOUND * want.norm()
    assert "products" not in at.fuse(lambda *x: layer(*x).bfloat16()).graph(*qkv)


def test_long_sums_keep_their_size(cuda):
    q, k, v = operands(cuda, queries=64, keys=65536)
    v += 3
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert (at.scaled_dot_product_attention(q, k, v) - want).norm() < BOUND * want.norm()


def test_the_switch_for_tf32_holds_on_a_gpu(device, tf32):
    both = at.scaled_dot_product_attention, F.scaled_dot_product_attention
    qkv = operands(device)
    found = errors(*both, *qkv)
    assert BOUND < min(found) <= max(found) < 2e-3 if qkv[0].is_cuda else max(found) < BOUND


def test_autocast_still_narrows():
    with torch.autocast("cpu", torch.bfloat16):
        assert at.scaled_dot_product_attention(*operands("cpu")).dtype == torch.bfloat16


def test_jagged_tensors(device):
    rows = [torch.randn(n, 2, 16, device=device) for n in (3, 70)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    for got, own in zip(at.scaled_dot_product_attention(x, x, x).unbind(), rows, strict=True):
        want = F.scaled_dot_product_attention(*[own.double().transpose(0, 1)] * 3)
        assert (got - want).norm() < BOUND * want.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_arguments_are_checked_as_in_16_bits(dtype):
    x = torch.zeros(1, 1, 2, 513, dtype=dtype)
    with pytest.raises(attnc.InvalidArgumentError, match="size is 513"):
        at.scaled_dot_product_attention(x, x, x)
    with pytest.raises(attnc.InvalidArgumentError, match="scale is inf"):
        at.scaled_dot_product_attention(*[x[..., :8]] * 3, scale=math.inf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_passes_a_gradient_that_is_zero(dtype):
    fused = at.fuse(lambda q, k, v, bias: (q @ (k + bias).mT / 8).softmax(-1) @ v)
    given = (x.to(dtype).requires_grad_() for x in (*operands("cpu"), torch.randn(64)))
    assert fused.check(*given)["gradient of argument 3"] < 0.05
