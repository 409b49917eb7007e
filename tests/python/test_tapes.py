"""From its third call with one signature, an op plays a tape, and gives what its Python would."""

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn
from test_compile import CASES, assert_same, operands, swapped, with_gradients

import attnc
import attnc.torch as at
from attnc.torch._compile.repeats import repeated
from attnc.torch._eager import replay


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def forbid_python(monkeypatch):
    for name in "forward", "backward":
        monkeypatch.setattr(replay, name, lambda *_: pytest.fail("the op made its call again"))


@at.fuse
def sliced(qkv, table):
    q, k, v = qkv.chunk(3, -1)
    s = q @ k.mT * torch.tensor([0.1, 0.2, 0.3, 0.4], device=q.device)[:, None, None]
    s = s + table[:, None, None].double().float() * torch.arange(q.shape[2], device=q.device)
    return s.softmax(-1).to(v.dtype) @ v, s.detach().amax((0, 2, 3))


def autocast(q, k, v, _):
    with torch.autocast(q.device.type, torch.bfloat16):
        return at.scaled_dot_product_attention(*swapped(q.float(), k.float(), v.float()))


MORE = {
    "sliced": lambda q, k, v, table: sliced(*swapped(torch.cat((q, k, v), -1)), table),
    "autocast": autocast,
}


@pytest.mark.parametrize("case", CASES | MORE)
def test_each_call_has_its_own_results(device, case, monkeypatch):
    function = (CASES | MORE)[case]
    fast = compiled(function)
    for n in range(4):
        if n == 2:
            forbid_python(monkeypatch)
        inputs = operands(device, 12)
        assert_same(with_gradients(fast, inputs), with_gradients(function, inputs))


@pytest.mark.parametrize("function", [at.scaled_dot_product_attention, at.flash_attn_func])
def test_tensors_that_shared_their_memory_and_no_longer_do(function):
    fast, (q, k, v) = compiled(function), randn("cpu", 3, 1, 8, 8, 16)
    own = [x.clone() for x in (q, k, v)]
    for given in (q, k, v), (v, q, k), own, (q, k, k[:]), (own[0], own[1][:], own[1][:]), own:
        for _ in range(3):
            assert fast(*given).equal(function(*given))


def test_a_length_that_is_read_from_a_tensor_is_read_each_time():
    count, calls = torch.tensor(2), []

    def first_rows():
        calls.append(None)
        return [torch.arange(9)[: int(count)] * 2]

    for n in 2, 2, 2, 5:
        count.fill_(n)
        assert repeated(first_rows, "rows", [count])[0].tolist() == [*range(0, 2 * n, 2)]
    assert len(calls) == 4


def test_check_still_checks():
    q, (k, v) = randn("cpu", 1, 1, 2, 16), randn("cpu", 2, 1, 16, 2, 16)
    fast = compiled(lambda n: at.flash_attn_with_kvcache(q, k, v, cache_seqlens=n, check=True))
    for _ in range(3):
        assert fast(torch.tensor([9], dtype=torch.int32)).isfinite().all()
    with pytest.raises(attnc.InvalidArgumentError):
        fast(torch.tensor([99], dtype=torch.int32))


def layer(qkv):
    q, k, v = qkv.unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def test_a_packed_layer_only_launches(device):
    fast = torch.compile(layer, backend="attnc", options={"backend": "aot_eager", "strict": True})
    qkv = randn(device, 2, 24, 192).requires_grad_()
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad(fast(qkv).sin().sum(), qkv)
    ops = [x for x in profile.events() if x.name.startswith("attnc::")]
    assert [x.name for x in ops] == ["attnc::attention", "attnc::attention_backward"]
    within = {x.name.removeprefix("aten::") for op in ops for x in op.cpu_children}
    assert within.isdisjoint({"copy_", "zeros", "permute", "detach"})


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_under_inductor(mode):
    fast = torch.compile(layer, backend="attnc", mode=mode)
    for _ in range(5):
        inputs = [randn("cuda", 2, 200, 192).requires_grad_()]
        want = with_gradients(layer, inputs)
        torch.testing.assert_close(with_gradients(fast, inputs), want, atol=0.1, rtol=0.05)
