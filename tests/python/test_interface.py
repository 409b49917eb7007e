"""PyTorch's conventions, and what is refused. The same code serves CPU and CUDA tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, check, randn, random_inputs, sdpa

import attnc
from attnc import _handles
from attnc.torch._eager import calls


@pytest.fixture
def qkv():
    return random_inputs("cpu", 2, 4, 5, 7, 16)


@pytest.mark.parametrize(
    ("leading", "enable_gqa"),
    [
        ([(), (), ()], False),
        ([(3,), (3,), (3,)], False),
        ([(2, 3, 2), (2, 3, 2), (2, 3, 2)], False),
        ([(2, 4), (2, 1), (1, 4)], False),
        ([(2, 1), (4,), ()], False),
        ([(1,), (1,), (2, 3)], False),
        ([(2, 3, 2), (2, 1, 2), (1, 3, 1)], False),
        ([(4,), (2,), (1,)], True),
        ([(2, 3, 4), (3, 2), (2, 1, 2)], True),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast_as_in_pytorch(leading, enable_gqa):
    q, k, v = (randn("cpu", *dims, n, 16) for dims, n in zip(leading, (5, 7, 7), strict=True))
    options = {"is_causal": True, "enable_gqa": enable_gqa}
    out = check(q, k, v, return_lse=True, **options)
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    assert_rows_near(out, want)


def test_batch_dimensions_in_another_order():
    check(*(randn("cpu", 3, 2, 2, 6, 16).transpose(0, 1) for _ in "qkv"))


def test_arguments_are_in_pytorchs_order(qkv):
    assert torch.equal(sdpa(*qkv, None, 0.0, True, 0.3), check(*qkv, is_causal=True, scale=0.3))


def test_output_is_laid_out_like_a_dense_query():
    q, k, v = (randn("cpu", 2, 6, 4, size).transpose(1, 2) for size in (16, 16, 24))
    assert check(q, k, v).transpose(1, 2).is_contiguous()
    assert check(q.contiguous(), k, v).is_contiguous()
    assert check(q[:, :, ::2], k, v).is_contiguous()


def test_autocast_casts_the_inputs(qkv):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = sdpa(qkv[0].float(), qkv[1].float(), qkv[2])
    assert torch.equal(out, sdpa(*qkv))


def test_lengths_of_a_class_batches_and_scales_share_a_kernel():
    for batch, keys, scale in (1, 2048, None), (2, 2049, 0.5), (3, 5000, 2.0):
        check(*random_inputs("cpu", batch, batch, 2, keys, 8), scale=scale)
    assert _handles.compile_attention.cache_info().misses == 1


def test_prepared_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(calls, "_MAX_PREPARED", 3)
    for keys in range(1, 9):
        check(*random_inputs("cpu", 1, 1, 2, keys, 8))
        assert 1 <= len(calls._prepared) <= 3


def test_a_call_is_recorded_even_after_one_that_was_not(qkv):
    qkv[1].requires_grad_()
    with torch.no_grad():
        check(*qkv)
    assert sdpa(*qkv).requires_grad


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dropout_p": 1.1}, ValueError, "dropout_p"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": 1e39}, ValueError, "finite"),
        ({"schedule": "blockQ=3"}, ValueError, "blockQ"),
        ({"schedule": 128}, ValueError, "use a string"),
    ],
)
def test_bad_options(qkv, options, error, words):
    with pytest.raises(error, match=words) as raised:
        sdpa(*qkv, **options)
    assert isinstance(raised.value, attnc.Error)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q, k, v: (q.double(), k.double(), v.double()), "torch.float64 inputs"),
        (lambda q, k, v: (q, k.half(), v), "same dtype"),
        (lambda q, k, v: (q, k, v.to("meta")), "one device"),
        (lambda q, k, v: (q.to_sparse(), k, v), "query is nested or sparse"),
        (lambda q, k, v: (q[0, 0, 0], k, v), r"\[\.\.\., length, size\]"),
        (lambda q, k, v: (q[..., :8], k, v), "same last dimension"),
        (lambda q, k, v: (q, k[:, :, :3], v), "same length"),
        (lambda q, k, v: (q, k[:, :2], v[:, :2]), "pass enable_gqa=True"),
        (lambda q, k, v: (q, k, v.repeat(1, 1, 1, 33)), "value size is 528"),
        (lambda q, k, v: (q, k, v[..., :0]), "must not be empty"),
    ],
)
def test_bad_tensors(qkv, change, words):
    with pytest.raises(attnc.Error, match=words):
        sdpa(*change(*qkv))


def test_heads_that_do_not_divide(qkv):
    q, k, v = qkv
    with pytest.raises(attnc.InvalidArgumentError, match="must divide"):
        sdpa(q, k[:, :3], v[:, :3], enable_gqa=True)


def test_something_that_is_no_tensor(qkv):
    with pytest.raises(TypeError, match=r"value must be a torch\.Tensor, not list"):
        sdpa(*qkv[:2], [1.0])


def test_unknown_gpu(qkv, monkeypatch):
    monkeypatch.setenv("ATTNC_GPU", "h9000")
    with pytest.raises(attnc.InvalidArgumentError, match="ATTNC_GPU: unknown GPU 'h9000'"):
        sdpa(*qkv)


@pytest.mark.parametrize("which", range(3))
def test_a_negated_view_keeps_its_sign(qkv, which):
    sdpa(*qkv)
    views = [torch._neg_view(x) if n == which else x for n, x in enumerate(qkv)]
    assert torch.equal(sdpa(*views), sdpa(*(x.resolve_neg() for x in views)))
