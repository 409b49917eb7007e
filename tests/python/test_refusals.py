"""What can't be fused is refused, at the user's own line."""

import pytest
import torch
import torch.nn.functional as F
from attention_checks import random_inputs
from torch.nn.attention.flex_attention import create_block_mask

import attnc
from attnc.torch import flex_attention, fuse
from attnc.torch import scaled_dot_product_attention as sdpa

FUNCTIONS = {
    "cumsum: this op can't be traced": lambda q, k, v: (q @ k.mT).cumsum(-1) @ v,
    "randn: this op can't be traced": lambda q, k, v: (q @ k.mT + torch.randn(1)) @ v,
    "bool: Python can't branch": lambda q, k, v: q if q.sum() > 0 else k,
    "item: Python can't branch": lambda q, k, v: q * k.max().item(),
    "softmax: the result holds a value for each pair": lambda q, k, v: (q @ k.mT).softmax(-1),
    "softmax: scores can be reduced along the keys": lambda q, k, v: (q @ k.mT).softmax(2) @ v,
    "sort: only the indices": lambda q, k, v: (q @ k.mT).sort().indices.float(),
    "dropout: the share to drop is 2": lambda q, k, v: F.dropout(q @ k.mT, 2) @ v,
    "linear: a projection": lambda q, k, v: F.linear(q, k[0, 0]),
    "matmul: this product is neither": lambda q, k, v: (q @ v.mT) @ (k @ v.mT).mT,
    "matmul: can't multiply the shapes": lambda q, k, v: q @ k,
    "add: the shapes .* don't broadcast": lambda q, k, v: q + k,
    "mul: would change one of the function's inputs": lambda q, k, v: q[0].mul_(2),
    "where: can't be traced with these": lambda q, k, v: q.where(None, k),
    "view: a tensor of shape": lambda q, k, v: q.view(7, -1),
}


@pytest.fixture
def qkv():
    return random_inputs("cpu", 2, 2, 20, 30, 16)


@pytest.mark.parametrize("message", FUNCTIONS)
def test_names_the_line_the_op_and_the_reason(qkv, message):
    function = FUNCTIONS[message]
    line = function.__code__.co_firstlineno
    with pytest.raises(attnc.Error, match=rf"test_refusals\.py:{line}: {message}"):
        fuse(function)(*qkv)


def test_the_compilers_refusal_names_the_line(qkv):
    def function(q, k, v):
        q = F.dropout(q, 0.5)  # so that neither product can be computed beforehand
        return ((q @ k.mT) * (q @ v.mT)).softmax(-1) @ v

    with pytest.raises(attnc.InvalidGraphError, match=r"test_refusals\.py:\d+"):
        fuse(function)(*qkv)


def test_view_that_was_changed_through_another(qkv):
    def function(q, k, v):
        s = q @ k.mT
        s.mT.mul_(2)
        return s @ v

    with pytest.raises(attnc.UnsupportedError, match="changed in place"):
        fuse(function)(*qkv)


def test_function_with_no_attention(qkv):
    with pytest.raises(attnc.UnsupportedError, match="isn't attention"):
        fuse(lambda q, k, v: k + v)(*qkv)


def test_float64_products(qkv):
    with pytest.raises(attnc.UnsupportedError, match="float32"):
        fuse(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)(*(t.double() for t in qkv))


def test_gradients(qkv):
    bias = torch.zeros(30)

    def score(s, b, h, i, j):
        return s + bias[j]

    flex_attention(*qkv, score)
    bias.requires_grad_()
    assert flex_attention(*qkv, score).requires_grad
    with torch.no_grad():
        assert not flex_attention(*qkv, score).requires_grad


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mask_mod": lambda b, h, i, j: j <= i and i < 5}, "use torch.where, and &"),
        ({"mask_mod": lambda b, h, i, j: j - i}, "must return booleans"),
        ({"mask_mod": lambda b, h, i, j: j % 0 == 0}, "by zero"),
        ({"score_mod": lambda s, b, h, i, j: None}, "must return a tensor"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(3)}, "must return one element"),
        ({"block_mask": create_block_mask(lambda b, h, i, j: j < i, 1, 1, 9, 9, "cpu")}, "lengths"),
    ],
)
def test_bad_mods(qkv, options, message):
    with pytest.raises(attnc.Error, match=message):
        flex_attention(*qkv, **options)


def test_heads_that_differ(qkv):
    q, k, v = qkv
    with pytest.raises(attnc.InvalidArgumentError, match="enable_gqa"):
        flex_attention(q, k[:, :1], v[:, :1])


def test_table_on_another_device(qkv):
    table = torch.zeros(30, device="meta")
    with pytest.raises(attnc.InvalidArgumentError, match="table is on meta"):
        flex_attention(*qkv, lambda s, b, h, i, j: s + table[j])


@pytest.mark.parametrize(
    "mask", [torch.ones(20, 31) > 0, torch.ones(3, 2, 2, 20, 30), torch.ones(30).int()]
)
def test_bad_attn_mask(qkv, mask):
    with pytest.raises(attnc.InvalidArgumentError):
        sdpa(*qkv, attn_mask=mask)


def test_empty_head_under_a_mask(qkv):
    with pytest.raises(attnc.InvalidArgumentError, match="must not be empty"):
        sdpa(*(x[..., :0] for x in qkv), attn_mask=torch.ones(30))
