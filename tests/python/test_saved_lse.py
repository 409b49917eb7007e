"""A fused function that trains saves its LSEs, where nobody sees them."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn
from test_backend import assert_like_eager, results_of

import attnc.torch as at
from attnc import _library
from attnc.torch._eager.launcher import Launcher
from attnc.torch._eager.tape import recorder


def scores(q, k, fill=-math.inf, reach=0):
    i = torch.arange(q.shape[2], device=q.device)
    return (q @ k.transpose(-2, -1) / 4).masked_fill(i > i[:, None] + reach, fill)


def watched(q, k, v, _):
    s = scores(q, k)
    return s.softmax(-1) @ v, s.detach().amax((0, 2, 3))


def spelled_out(q, k, v, _):
    s = scores(q, k)
    powers = (s - s.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def with_sinks(q, k, v, sinks, reach=0):
    s = scores(q, k, reach=reach)
    joined = torch.cat((s, sinks.view(1, -1, 1, 1).expand(*s.shape[:-1], 1)), -1)
    return (joined - joined.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


def twice(q, k, v, _):
    out = scores(q, k).softmax(-1) @ v
    return out, out


def grouped(q, k, v, _):
    out = F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


SAVING = {
    "watched": watched,
    "spelled_out": spelled_out,
    "grouped": grouped,
    "twice": twice,
    "sinks": with_sinks,
    "sinks_of_hidden_rows": lambda *given: with_sinks(*given, reach=-3),
    "two": lambda q, k, v, _: (scores(q, k).softmax(-1) @ v, scores(k, q).softmax(-1) @ q),
    "finite": lambda q, k, v, _: scores(q, k, -1e9, reach=-3).softmax(-1) @ v,
    "clipped": lambda q, k, v, _: (scores(q, k).softmax(-1) * 1.1).clamp(max=2) @ v,
}
OTHERS = {
    "difference": lambda q, k, v, _: (scores(q, k).softmax(-1) - scores(k, q).softmax(-1) / 2) @ v,
    "gated": lambda q, k, v, _: scores(q, k).softmax(-1) @ v * q.sigmoid(),
}


def operands(device, length=20, size=16):
    return [*randn(device, 3, 2, 4, length, size), randn(device, 4)]


@pytest.fixture
def launches(monkeypatch):
    """The graph of each."""
    torch.compiler.reset()
    graphs, launch = [], Launcher.launch

    def noted(self, *args):
        if not recorder():  # which comes here again
            graphs.append(_library.library.attnc_graph_text(self.kernel.graph.pointer).decode())
        return launch(self, *args)

    monkeypatch.setattr(Launcher, "launch", noted)
    return graphs


def exported(function, given, **options):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, table):
            return function(q, k, v, table)

    return torch.export.export(Layer(), tuple(given), **options).module()


WAYS = {
    "eager": lambda fused, _: fused,
    "compiled": lambda fused, _: torch.compile(
        lambda *given: fused(*(x * 1 for x in given)), backend="aot_eager", fullgraph=True
    ),
    "exported": lambda fused, given: exported(fused, [x.clone().requires_grad_() for x in given]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", SAVING | OTHERS)
def test_gradients_and_passes(device, case, way, launches):
    function, given = (SAVING | OTHERS)[case], operands(device)
    if (case, way) == ("twice", "compiled"):
        pytest.skip("Dynamo takes no subgraph whose results are one tensor")
    assert_like_eager(WAYS[way](at.fuse(function), given), function, *given)
    _, backward = launches
    assert ("attn.attention softmax" not in backward) == (case in SAVING)


def test_wholly_hidden_rows_pass_no_gradient(device):
    fused = at.fuse(lambda q, k, v: scores(q, k, reach=-3).softmax(-1) @ v)
    q, k, v, _ = operands(device)
    out, *gradients = results_of(fused, (q, k, v))
    assert not out[:, :, :3].any() and not gradients[0][:, :, :3].any()
    seen = torch.ones(20, 20, dtype=torch.bool, device=device).tril(-3)
    want = results_of(lambda *x: F.scaled_dot_product_attention(*x, seen), (q, k, v))
    torch.testing.assert_close([out, *gradients], want, atol=0.03, rtol=0.03)


def test_only_a_call_that_trains_has_it(launches):
    fused, given = at.fuse(spelled_out), operands("cpu")
    fused(*given)
    learned = [x.requires_grad_() for x in given]
    with torch.no_grad():
        fused(*learned)
    assert isinstance(fused(*learned), torch.Tensor)
    assert ["logsumexp" in x for x in launches] == [False, False, True]
    assert "logsumexp" not in fused.graph(*learned)


def test_the_back_end_saves_it_at_every_length(launches):
    options = {"backend": "aot_eager", "strict": True}
    fast = torch.compile(watched, backend="attnc", options=options, dynamic=True, fullgraph=True)
    for length in 20, 27:
        assert_like_eager(fast, watched, *operands("cpu", length))
        launches.clear()
        results_of(fast, operands("cpu", length))
        assert len(launches) == 2 and "attn.attention softmax" not in launches[1]


@pytest.mark.parametrize(("trains", "size"), [(False, 16), (True, 32), (True, 8)])
def test_an_op_that_has_no_place_for_it_still_trains(trains, size):
    example = [x.clone().requires_grad_(trains) for x in operands("cpu")]
    sizes = [{2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}] * 3 + [None]
    program = exported(at.fuse(watched), example, dynamic_shapes=sizes)
    assert_like_eager(program, watched, *operands("cpu", 24, size))
