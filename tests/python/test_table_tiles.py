"""Biases and masks with an element for each score, which kernels read a tile at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients

from attnc.torch import scaled_dot_product_attention as sdpa

QUERIES, KEYS = 200, 264


def operands(device, size=64):
    lengths = QUERIES, KEYS, KEYS
    return [torch.randn(2, 2, n, size, dtype=torch.bfloat16, device=device) for n in lengths]


def laid_out(table, layout):
    """The same values, where whole tiles can be read in runs, or can't."""
    if layout == "transposed":
        return table.mT.contiguous().mT
    return F.pad(table, (1, 0))[..., 1:] if layout == "unaligned" else table


LAYOUTS = pytest.mark.parametrize("layout", ["aligned", "unaligned", "transposed"])


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_learned_bias(device, layout, dtype):
    bias = laid_out(torch.randn(2, QUERIES, KEYS, dtype=dtype, device=device), layout)
    check_gradients(sdpa, F.scaled_dot_product_attention, *operands(device), bias)


@LAYOUTS
def test_a_boolean_mask(device, layout):
    mask = torch.rand(2, 1, QUERIES, KEYS, device=device) < 0.5
    mask[0, :, :128, 128:] = False
    mask[1, :, :, :128] = True
    check_gradients(sdpa, F.scaled_dot_product_attention, *operands(device), laid_out(mask, layout))


@pytest.mark.parametrize("keys", [49, 52])
def test_a_bias_gradient_stays_in_its_rows(device, keys):
    q, k, v = (x[:, :, :keys] for x in operands(device, 32))
    bias = torch.randn(2, keys, keys, dtype=torch.bfloat16, device=device)
    bias[:, 3, 7:] = -math.inf
    *_, gradient = check_gradients(sdpa, F.scaled_dot_product_attention, q, k, v, bias)
    assert not gradient[:, 3, 7:].any()
