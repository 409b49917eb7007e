"""The sweep over other packages' layers, and the benchmark, notice a back end that is wrong."""

import pytest
import torch

from attentions.guessing import constructions, runnable
from attentions.layers import check
from attentions.sources import attention_classes
from attnc.torch._eager import replay
from benchmarks.cli import main as bench


def halve_gradients(monkeypatch):
    backward = replay.backward
    monkeypatch.setattr(replay, "backward", lambda *args: [x / 2 for x in backward(*args)])


class Attention(torch.nn.Module):
    def __init__(self, dim, num_heads=8):
        super().__init__()
        self.heads, self.qkv = num_heads, torch.nn.Linear(dim, 3 * dim)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, weights


def test_the_sweep(monkeypatch, request):
    def verdict():
        return check("layer", lambda: runnable(constructions(Attention))).verdict

    assert [name for name, _ in attention_classes(request.path)] == ["Attention"]
    assert verdict() == "taken"
    halve_gradients(monkeypatch)
    assert verdict() == "WRONG"


@pytest.mark.parametrize(("case", "is_wrong"), [("written", False), ("sdpa", True)])
def test_the_benchmark(case, is_wrong, monkeypatch, capsys):
    torch.compiler.reset()
    if is_wrong:
        halve_gradients(monkeypatch)
    flags = "--device cpu --tiny --tokens 24 --rounds 1 --rest aot_eager --cases"
    assert bench(["compiled", *flags.split(), case]) == is_wrong
    assert ("WRONG" if is_wrong else "x plain torch.compile") in capsys.readouterr().out
