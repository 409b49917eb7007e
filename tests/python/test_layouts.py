"""Random chains of layout ops give exactly what PyTorch does, at the traced sizes and at others."""

import random

import pytest
import torch

from attnc.torch import fuse


def merge(x, a, n):
    return x.flatten(a, min(a + 1, x.ndim - 1))


def divide(x, a, n):
    fits = x.ndim < 6 and x.shape[a] % n == 0
    return x.unflatten(a, (n, -1) if a % 2 else (-1, n)) if fits else x


def regroup(x, a, n):
    return x.reshape(-1, x.shape[a])


def spread(x, a, n):
    return x.unsqueeze(a).expand(*x.shape[:a], n, *x.shape[a:]).flatten(a, a + 1)


def fill(x, a, n):
    x = x.transpose(0, a).clone()
    x[1::n] = 7
    return x


STEPS = (
    *(merge, divide, regroup, spread, fill),
    lambda x, a, n: x.transpose(a, -1),
    lambda x, a, n: x.movedim(a, 0)[::n],
    lambda x, a, n: x.movedim(a, 0)[-n:],
    lambda x, a, n: x.movedim(a, 0)[: x.shape[a] // n + 1],
    lambda x, a, n: x.select(a, -1).unsqueeze(0),
    lambda x, a, n: x.chunk(n, a)[-1],
    lambda x, a, n: torch.cat(x.split(n + 2, a)[::-1], a),
    lambda x, a, n: torch.stack((x, -x), a + 1).flatten(a, a + 1),
    lambda x, a, n: x.repeat_interleave(n, a),
    lambda x, a, n: x.repeat(n, *[1] * (x.ndim - 1)),
    lambda x, a, n: x.flip(a).roll(n, 0),
    lambda x, a, n: x.index_select(a, torch.arange(x.shape[a]) * n % x.shape[a]),
    lambda x, a, n: x.tril(n - 2) if x.ndim > 1 else x,
)


@pytest.mark.parametrize("seed", range(32))
def test_random_chain(seed):
    rng = random.Random(seed)
    chain = [(rng.choice(STEPS), rng.randrange(6), rng.choice((2, 3))) for _ in range(4)]

    def function(x):
        for step, axis, n in chain:
            x = step(x, axis % x.ndim, n)
        return x[..., None].expand(*x.shape, 2) * 1

    fused = fuse(lambda x, q: (function(x), (q @ q.mT).softmax(-1) @ q))
    q = torch.ones(2, 16, dtype=torch.bfloat16)
    for shape in (6, 6, 6), (4, 6, 12), (6, 5, 3), (1, 2, 6), (12, 6, 6):
        x = torch.randn(shape) if shape[0] != 4 else torch.randn(shape[::-1]).permute(2, 1, 0)
        assert torch.equal(fused(x, q)[0], function(x)), shape
