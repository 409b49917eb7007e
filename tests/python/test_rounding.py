"""The host rounds a traced number as PyTorch would."""

import math

import pytest
import torch

from attnc._ir import rounding


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_rounding_is_pytorchs(name):
    dtype = getattr(torch, name)
    limits = torch.finfo(dtype)
    ties = [1 + limits.eps / 2, 1 + 3 * limits.eps / 2, limits.tiny * limits.eps / 2]
    ties.append(limits.max + math.ldexp(limits.eps, math.frexp(limits.max)[1] - 2))
    numbers = [x * (1 + step) for x in ties for step in (0, 1e-12, -1e-12, 1e-6, -1e-6)]
    numbers += [0.0, 7, limits.max, 1e300, 1e-300, math.inf, math.nan]
    numbers += (torch.randn(2000).double() * 30).exp().tolist()
    for number in (sign * x for x in numbers for sign in (1, -1)):
        expected = torch.tensor(number, dtype=dtype).item()
        assert repr(getattr(rounding, f"to_{name}")(number)) == repr(expected), number
