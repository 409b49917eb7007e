"""PyTorch's own flash ops, with attnc behind them."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, randn
from serving_checks import Cache, attend, ints, offsets
from torch.nn import attention

import attnc
import attnc.torch as at
from attnc.torch import _aten
from attnc.torch._eager import launcher

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs PyTorch 2.11")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hooked(request):
    at.use_as_flash_attention(cpu=request.param == "cpu")
    yield request.param
    attention.restore_flash_attention_impl(_raise_warn=False)


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], launcher._launch
    monkeypatch.setattr(launcher, "_launch", lambda *args: seen.append(1) or launch(*args))
    return seen


def leaves(device, *shapes):
    return [randn(device, *shape).requires_grad_() for shape in shapes]


def assert_trains_alike(got, want, inputs):
    upstream = torch.randn_like(got)
    ours = got, *torch.autograd.grad(got, inputs, upstream)
    theirs = want, *torch.autograd.grad(want, inputs, upstream.to(want.dtype))
    torch.testing.assert_close(ours, theirs, atol=0.04, rtol=0.02, check_dtype=False)


def exactly(q, k, v, visible, scale):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q.double() @ k.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("function", _aten._CUDA_OPS + _aten._CPU_OPS, ids=lambda x: x.__name__)
def test_each_function_has_its_ops_schema(function):
    ours = inspect.signature(function).parameters.values()
    theirs = getattr(aten, function.__name__).default._schema.arguments
    # A later PyTorch adds keywords, which an earlier one never passes.
    assert [(x.name, x.kind == x.KEYWORD_ONLY, x.default) for x in ours][: len(theirs)] == [
        (x.name, x.kwarg_only, x.default_value if x.has_default_value() else inspect._empty)
        for x in theirs
    ]


def test_pytorchs_function_runs_attnc_until_restored(hooked, launches):
    qkv = leaves(hooked, (2, 4, 80, 64), (2, 2, 80, 64), (2, 2, 80, 64))
    visible = torch.ones(80, 80, dtype=torch.bool, device=hooked).tril()
    options = {"is_causal": True, "scale": 0.1, "enable_gqa": True}
    got = F.scaled_dot_product_attention(*qkv, **options)
    assert_trains_alike(got, exactly(*qkv, visible, 0.1), qkv)
    assert len(launches) == 2 and attention.current_flash_attention_impl() == "attnc"
    attention.restore_flash_attention_impl()
    again = F.scaled_dot_product_attention(*qkv, **options)
    torch.testing.assert_close(again, got, atol=0.02, rtol=0.02)
    assert len(launches) == 2 and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_cuda_op_aligns_the_last_query_with_the_last_key(hooked, launches):
    qkv = leaves(hooked, (1, 2, 70, 64), (1, 2, 90, 64), (1, 2, 90, 64))
    visible = torch.ones(70, 90, dtype=torch.bool, device=hooked).tril(20)
    out, lse, *_ = aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)
    assert out.stride() == qkv[0].stride() and lse.shape == (1, 2, 70)
    assert_trains_alike(out, exactly(*qkv, visible, 0.125), qkv)
    assert len(launches) == 2


def test_the_backward_op_drops_the_same_weights(hooked):
    """The output is linear in the values, so their gradient reproduces it."""
    q, k, v = leaves(hooked, *[(1, 2, 80, 64)] * 3)
    out, again = (aten._scaled_dot_product_flash_attention(q, k, v, 0.5)[0] for _ in range(2))
    [gradient] = torch.autograd.grad(out, v, out.detach())
    assert not out.equal(again)
    want = out.double().square().sum()
    torch.testing.assert_close((gradient.double() * v).sum(), want, rtol=0.01, atol=0)


def test_packed_sequences_with_a_window(hooked, launches):
    qkv = leaves(hooked, *[(100, 2, 64)] * 3)
    offsets = torch.tensor([0, 30, 100], dtype=torch.int32, device=hooked)
    options = {"scale": 0.1, "window_size_left": 9, "window_size_right": 2}
    out, lse, *_ = aten._flash_attention_forward(
        *qkv, offsets, offsets, 70, 70, 0.0, False, False, **options
    )
    i = torch.arange(100, device=hooked)
    visible = ((i[:, None] < 30) == (i < 30)).tril(2).triu(-9)
    want = exactly(*(x.transpose(0, 1)[None] for x in qkv), visible, 0.1)[0].transpose(0, 1)
    assert_trains_alike(out, want, qkv)
    assert lse.shape == (2, 100) and len(launches) == 2


def requests_in_pages(device):
    """Two requests' arguments, their tables, and their outputs."""
    cache, q = Cache(device, [40, 19]), randn(device, 5, 4, 64)
    args = q, cache.pooled(cache.k), cache.pooled(cache.v), offsets(device, [3, 2]), None, 3, 40
    own = zip(q.split([3, 2]), cache.used(cache.k), cache.used(cache.v), strict=True)
    want = torch.cat([attend(*x, causal=True)[0] for x in own])
    tables = {"seqused_k": cache.lengths, "block_table": cache.table, "num_splits": 2}
    return (*args, 0.0, True, False), tables, want


def test_used_keys(hooked):
    q, k, v = randn(hooked, 3, 50, 2, 64)
    starts, used = offsets(hooked, [30, 20]), ints(hooked, [7, 20])
    args = q, k, v, starts, starts, 30, 30, 0.0, False, False
    out, *_ = aten._flash_attention_forward(*args, seqused_k=used)
    want = attend(q[:30], k[:7], v[:7])[0], attend(q[30:], k[30:], v[30:])[0]
    assert_rows_near(out, torch.cat(want))


def test_pages_and_splits(hooked):
    args, tables, want = requests_in_pages(hooked)
    op = aten._flash_attention_forward
    knows_pages = any(x.name == "block_table" for x in op.default._schema.arguments)
    assert_rows_near(
        (op if knows_pages else _aten._flash_attention_forward)(*args, **tables)[0], want
    )


def test_the_op_that_fills_its_output(hooked):
    args, tables, want = requests_in_pages(hooked)
    name, out = "_flash_attention_forward_no_dropout_inplace", torch.empty_like(args[0])
    lse = getattr(aten, name, getattr(_aten, name))(out, *args, **tables)
    assert_rows_near(out, want)
    assert lse.shape == (4, 5)


def test_a_keyword_of_a_later_pytorch_is_refused_by_name():
    args, tables, _ = requests_in_pages("cpu")
    with pytest.raises(
        attnc.UnsupportedError, match="sink_logits of aten::_flash_attention_forward"
    ):
        _aten._as_kernel(_aten._flash_attention_forward)(*args, **tables, sink_logits=args[0])


def test_what_cannot_be_applied_is_refused(hooked):
    args = *leaves(hooked, *[(1, 8, 2, 64)] * 3), None, None, 8, 8, 0.0, False
    table = torch.ones(2, device=hooked)
    for name in "seqused_k", "alibi_slopes":
        with pytest.raises(attnc.UnsupportedError, match=name):
            aten._flash_attention_forward(*args, False, **{name: table})
    with pytest.raises(attnc.UnsupportedError, match="return_debug_mask"):
        aten._flash_attention_forward(*args, True)
