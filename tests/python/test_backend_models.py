"""Transformers' own eager attention goes through the back end, and keeps its accuracy."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import attnc.torch as at
from families.building import model_class
from families.models import _runnable


def output_and_gradients(model, call, given):
    out = call(**given)[0].float()
    loss = (out * torch.arange(out.numel()).view(out.shape).cos()).sum()
    weights = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return out.detach(), torch.cat([x.flatten().float() for x in gradients])


@pytest.mark.parametrize(
    ("model_type", "taken"),
    [
        *((name, [True] * 2) for name in ("llama", "gpt2", "gemma2", "beit")),
        ("t5", [True] * 6),
        ("gptj", [True] * 2),  # multiplies in float32
    ],
)
def test_eager_attention_is_taken(model_type, taken):
    with torch.no_grad():
        _, model, given, _ = _runnable(model_class(model_type), model_type)
    exact = output_and_gradients(model, model, given)
    given = tree_map_only(
        torch.Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, given
    )
    eager = output_and_gradients(model.bfloat16(), model, given)
    torch.compiler.reset()
    at.compile_report(clear=True)
    fast = torch.compile(model, backend="attnc", options={"backend": "aot_eager"})
    for got, plain, want in zip(
        output_and_gradients(model, fast, given), eager, exact, strict=True
    ):
        assert (got - want).norm() < 1.5 * (plain - want).norm()
    assert [x.taken for x in at.compile_report()] == taken
