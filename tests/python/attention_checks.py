"""A float64 reference, and bounds on each row's error."""

import math

import torch

from attnc.torch import scaled_dot_product_attention as sdpa

# Rounding the weights and the output each costs about a third of the type's epsilon. A
# float32 output still has weights of 16 bits.
ROW_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3, torch.float32: 1e-2}


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=device).to(dtype)


def random_inputs(device, batch, heads, queries, keys, size, dtype=torch.bfloat16):
    return [randn(device, batch, heads, n, size, dtype=dtype) for n in (queries, keys, keys)]


def reference(query, key, value, is_causal=False, scale=None, enable_gqa=False):
    """The output, and each row's log-sum-exp."""
    q, k, v = query.double(), key.double(), value.double()
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(hidden, -math.inf)
    out = scores.softmax(-1) @ v
    return out, scores.logsumexp(-1).expand(out.shape[:-1])


def assert_rows_near(got, want):
    """Each row is held to its own size plus the mean's, since a row may cancel to almost zero."""
    assert got.shape == want.shape
    miss, size = (got.double() - want).norm(dim=-1), want.norm(dim=-1)
    wrong = ~(miss <= ROW_TOLERANCE[got.dtype] * (size + size.mean()))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are wrong, the first at "
        f"{wrong.nonzero()[0].tolist()}; the worst is off by {(miss / size).max():.1e}"
    )


def check(query, key, value, *, return_lse=False, schedule=None, **options):
    """Runs attnc, holds it to the reference, and returns its output."""
    out = sdpa(query, key, value, return_lse=return_lse, schedule=schedule, **options)
    want, want_lse = reference(query, key, value, **options)
    if return_lse:
        out, lse = out
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), want_lse, rtol=1e-4, atol=3e-3)
    assert (out.dtype, out.device) == (query.dtype, query.device)
    assert_rows_near(out, want)
    return out
