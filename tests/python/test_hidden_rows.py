"""A row that a finite fill hides wholly weighs its keys alike, in any use of the weights."""

import pytest
import torch
from attention_checks import random_inputs
from variant_checks import exact

from attnc.torch import fuse, scaled_dot_product_attention

KEYS = 40


def hidden(q, k, fill):
    """Causal, with three keys of left padding."""
    i = torch.arange(KEYS, device=q.device)
    return (q.to(WIDE[q.dtype]) @ k.to(WIDE[q.dtype]).mT / 4).masked_fill(
        (i > i[:, None]) | (i < 3), fill
    )


def joint(s, other, v):
    weights = torch.cat([s, other], -1).softmax(-1).to(v.dtype)
    return weights[..., :KEYS] @ v + weights[..., KEYS:] @ (v + 3)


WIDE = {torch.bfloat16: torch.float32, torch.float64: torch.float64}
USES = {
    "rounded": lambda s, _, v: s.softmax(-1).to(v.dtype).to(s.dtype) @ v.to(s.dtype),
    "nan_to_num": lambda s, _, v: s.softmax(-1).nan_to_num().to(v.dtype) @ v,
    "clipped": lambda s, _, v: (1.1 * s.softmax(-1) - 1e-3).clamp(0, 1).to(v.dtype) @ v,
    "squares": lambda s, _, v: s.softmax(-1).square().sum(-1, keepdim=True) * v,
    "entropy": lambda s, _, v: (
        (s.softmax(-1) * s.log_softmax(-1).clamp(min=-50)).sum(-1)[..., None] * v
    ),
    "joint": joint,
}


@pytest.mark.parametrize("fill", [-1e7, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("name", USES)
def test_any_use_of_the_weights(device, name, fill):
    def layer(q, k, v):
        return USES[name](hidden(q, k, fill), hidden(q, v, fill), v)

    def step(function, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        return out[:, :, :3], out, *torch.autograd.grad(out.square().sum(), leaves)

    inputs = random_inputs(device, 1, 2, KEYS, KEYS, 16)
    for got, want in zip(step(fuse(layer), inputs), step(layer, map(exact, inputs)), strict=True):
        assert (got - want).norm() < 3e-2 * want.norm()


def test_gradients_are_nan_where_the_lse_has_no_digits(device):
    q, k, v = (x.requires_grad_() for x in random_inputs(device, 1, 2, KEYS, KEYS, 16))
    for scale, is_finite in (1e3, True), (1e8, False):
        out = scaled_dot_product_attention(q, k, v, scale=scale)
        for gradient in torch.autograd.grad(out.sum(), (q, k, v)):
            assert gradient.isfinite().all() == is_finite
