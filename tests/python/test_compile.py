"""Under torch.compile, each function is one op, which gives the eager call's results."""

import pytest
import torch
from attention_checks import randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import attnc
import attnc.torch as at

sdpa = at.scaled_dot_product_attention
WINDOW = 9
WITH_LSE = {"return_lse": True}
if torch.__version__ >= "2.9":
    WITH_LSE = {"return_aux": torch.nn.attention.flex_attention.AuxRequest(lse=True)}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def operands(device, length):
    """[batch, length, heads, size], and a table by head."""
    qkv = [randn(device, 2, length, heads, 32) for heads in (4, 4, 4)]
    return [x.requires_grad_() for x in (*qkv, torch.rand(4, device=device) / 8)]


def swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def with_gradients(function, inputs):
    torch.manual_seed(1)
    results = [x for x in tree_leaves(function(*inputs)) if x is not None]
    loss = sum(x.float().sin().sum() for x in results)
    return results, torch.autograd.grad(loss, inputs, materialize_grads=True)


def packed(q, k, v, sinks):
    length = q.shape[1]
    offsets = torch.arange(3, dtype=torch.int32, device=q.device) * length
    qkv = (x.flatten(0, 1) for x in (q, k, v))
    return at.flash_attn_varlen_func(*qkv, offsets, offsets, length, length, sinks=sinks)


def merged(q, k, v, _):
    halves = slice(5), slice(5, None)
    parts = [at.flash_attn_func(q, k[:, x], v[:, x], return_attn_probs=True) for x in halves]
    return at.merge_attention([x[0] for x in parts], [x[1] for x in parts])


def flex(q, k, v, slopes):
    return at.flex_attention(
        *swapped(q, k, v),
        lambda s, b, h, i, j: s + slopes[h] * (j - i),
        mask_mod=lambda b, h, i, j: (j <= i) & (i - j < WINDOW),
        **WITH_LSE,
    )


def flash_with_mods(q, k, v, slopes):
    length = q.shape[1]
    return at.flash_attn_func(
        *(x.detach() for x in (q, k, v)),
        score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i),
        mask_mod=lambda b, h, i, j: j < length - 2,
    )


@at.fuse
def tempered(q, k, v, warmth, cap=20.0):
    s = q @ k.mT * q.shape[-1] ** -0.5 * warmth[:, None, None]
    return {"out": (cap * torch.tanh(s / cap)).softmax(-1).to(v.dtype) @ v}


def from_one_projection(q, k, v, warmth):
    return tempered(*torch.cat(swapped(q, k, v), -1).chunk(3, -1), warmth)


def mod_on_views(q, k, v, table):
    scales, slopes = torch.stack([table + 1, table]).unbind()
    return at.flash_attn_func(
        q, k, v, score_mod=lambda s, b, h, i, j: s * scales[h] + slopes[h] * (j - i)
    )


CASES = {
    "causal": lambda q, k, v, _: sdpa(
        *swapped(q, k[:, :, :2], v[:, :, :2]), None, 0, True, 0.2, True
    ),
    "dropout": lambda q, k, v, _: sdpa(*swapped(q, k, v), dropout_p=0.3, return_lse=True),
    "mask": lambda q, k, v, bias: sdpa(*swapped(q, k, v), bias[:, None, None] * k[0, :, 0, 0], 0.2),
    "flash": lambda q, k, v, _: at.flash_attn_kvpacked_func(
        q, torch.stack([k, v], 2), 0.1, causal=True, window_size=(WINDOW, 0), softcap=5.0
    ),
    "packed": packed,
    "merged": merged,
    "flex": flex,
    "flash_with_mods": flash_with_mods,
    "fuse": lambda q, k, v, warmth: tempered(*swapped(q, k, v), warmth),
    "fuse_on_views": from_one_projection,
    "mod_on_views": mod_on_views,
}


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("case", CASES)
def test_one_graph_serves_all_lengths(case):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(CASES[case], backend=backend, fullgraph=True, dynamic=True)
    counts = []
    for length in 12, 19:
        inputs = operands("cpu", length)
        assert_same(with_gradients(compiled, inputs), with_gradients(CASES[case], inputs))
        counts.append(backend.frame_count)
    assert counts[0] == counts[1]


def test_a_tensor_that_is_returned_twice_stays_one():
    @at.fuse
    def twice(q, k, v):
        out = (q @ k.mT).softmax(-1) @ v
        return out, out

    def model(x):
        first, second = twice(x, x, x)
        second.zero_()
        return first

    compiled = torch.compile(model, backend="aot_eager")
    assert not compiled(randn("cpu", 1, 2, 12, 32)).any()


def decoding_step(q, k, v, cache, length):
    return at.flash_attn_with_kvcache(q, cache[0], cache[1], k, v, cache_seqlens=length) * 2


def check_appending(device, backend):
    compiled = torch.compile(decoding_step, backend=backend, fullgraph=True, dynamic=True)
    both = randn(device, 2, 2, 16, 4, 32)
    ours, theirs = ([x.clone() for x in both] for _ in range(2))
    for length in 5, 6, 7:
        qkv = [x.detach() for x in operands(device, 1)[:3]]
        assert_same(compiled(*qkv, ours, length), decoding_step(*qkv, theirs, length))
        assert all(map(torch.equal, ours, theirs)) and ours[0][:, length].equal(qkv[1][:, 0])
    with pytest.raises(RuntimeError, match="a view at a dynamic offset"):
        compiled(*qkv, both, 5)


def test_appending_changes_the_cache():
    check_appending("cpu", "aot_eager")


@pytest.mark.gpu
def test_inductor():
    def model(*inputs):
        return CASES["causal"](*inputs) * 2, flex(*inputs)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length in 80, 100:
        inputs = operands("cuda", length)
        got, want = with_gradients(compiled, inputs), with_gradients(model, inputs)
        torch.testing.assert_close(got, want, atol=0.1, rtol=0.05)
    check_appending("cuda", "inductor")


def test_what_a_mod_captures_is_never_stale():
    q, k, v = swapped(*(x.detach() for x in operands("cpu", 12)[:3]))
    state = {"window": 3, "bias": torch.randn(4, 12)}
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 12, 12, "cpu")

    def attend():
        def score_mod(s, b, h, i, j):
            return s + state["bias"][h][j]

        return at.flex_attention(
            q, k, v, score_mod, blocks, mask_mod=lambda b, h, i, j: i - j < state["window"]
        )

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for change in {}, {"window": 6}, {"bias": torch.randn(4, 12)}:
        state.update(change)
        assert_same(compiled(), attend())


def test_what_dynamo_cannot_trace_breaks_the_graph():
    def noisy(s, b, h, i, j):
        print(end="")
        return s * 2

    nested = at.fuse(lambda q, k, v: sdpa(q, k, v) * 2)

    def attend(q, k, v, _):
        return at.flash_attn_func(q, k, v, score_mod=noisy) + 1, nested(*swapped(q, k, v))

    inputs = operands("cpu", 12)
    compiled = torch.compile(attend, backend="aot_eager")
    assert_same(with_gradients(compiled, inputs), with_gradients(attend, inputs))


def test_autocast_and_errors():
    q = torch.randn(1, 2, 8, 32)
    compiled = torch.compile(lambda q: sdpa(q, q, q), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(q).equal(sdpa(q, q, q))
    assert compiled(q).equal(sdpa(q, q, q))
    with pytest.raises(attnc.UnsupportedError, match="float64 inputs"):
        compiled(q.double())


@pytest.mark.parametrize("function", [sdpa, at.flex_attention, at.flash_attn_func])
def test_make_fx_records_the_call_or_refuses(function):
    def call(q):
        return function(q, q, q)

    q = randn("cpu", 1, 2, 8, 32)
    with pytest.raises(attnc.UnsupportedError, match="make_fx on real tensors"):
        make_fx(call)(q)
    if function is not at.flex_attention:
        assert make_fx(call, tracing_mode="fake")(q)(q * 2).equal(call(q * 2))


def test_opcheck():
    from attnc.torch._compile.op_calls import as_op

    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "attnc":
                calls[func] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
            return func(*args, **kwargs or {})

    q, k, v, _ = operands("cpu", 6)
    options = {"dropout_p": 0.2, "enable_gqa": False, "return_lse": False}
    given = q, *randn("cpu", 2, 2, 16, 4, 32), k, v, None, None, 3, *[None] * 6
    settings = "kvcache", None, True, (-1, -1), 0.0, True, 0, None, None, True
    with Recorder():
        as_op("sdpa", swapped(q, k, v), options, {})[0].sum().backward()
        as_op("flash", (given, settings, 0.0, False), {}, {})
    assert len(calls) == 3
    for tensor in calls[torch.ops.attnc.attention.default][1]:
        tensor.requires_grad_()
    for op, args in calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
