"""Packed sequences that share tiles of memory: none reads or writes a neighbour's rows."""

import math

import pytest
import torch
from attention_checks import randn
from serving_checks import offsets

import attnc.torch as at

LENGTHS = [70, 0, 131, 1, 300]


def step(q, k, v, upstream, lengths):
    starts = offsets(q.device, lengths)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = at.flash_attn_varlen_func(*leaves, starts, starts, 4096, 4096, causal=True)
    return out, *torch.autograd.grad(out, leaves, upstream)


@pytest.mark.parametrize(("size", "heads"), [(64, 2), (96, 4), (128, 24)])
def test_a_sequence_of_nans_leaves_its_neighbours_alone(device, size, heads):
    tensors = [randn(device, sum(LENGTHS), h, size) for h in (heads, 2, 2, heads)]
    clean = step(*tensors, LENGTHS)
    spoilt = torch.zeros(sum(LENGTHS), dtype=torch.bool, device=device)
    spoilt[70:201] = True
    for x in tensors:
        x[spoilt] = math.nan
    for got, want in zip(step(*tensors, LENGTHS), clean, strict=True):
        assert got[spoilt].isnan().all()
        torch.testing.assert_close(got[~spoilt], want[~spoilt], atol=0.02, rtol=0.02)
