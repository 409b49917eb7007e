"""Attention's variants in float64, and a run of `attnc` to hold against them."""

from pathlib import Path

import pytest
import torch

safetensors = pytest.importorskip("safetensors.torch")


def inputs(batch=2, heads=6, kv_heads=2, queries=150, keys=290, size=32, **tables):
    torch.manual_seed(0)
    return {
        "q": torch.randn(batch, heads, queries, size).half(),
        "k": torch.randn(batch, kv_heads, keys, size).half(),
        "v": torch.randn(batch, kv_heads, keys, size).half(),
    } | tables


def run(cli, tensors, *flags):
    safetensors.save_file(tensors, "in.safetensors")
    cli("run", "--inputs", "in.safetensors", "-o", "out.safetensors", *flags)
    return safetensors.load(Path("out.safetensors").read_bytes())


def attention(q, k, v, score=None, mask=None, sinks=None, scale=None):
    """`score` takes (s, b, h, i, j), and `mask` (b, h, i, j). Gives the output and the LSE."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    indices = torch.meshgrid(*map(torch.arange, s.shape), indexing="ij")
    if score:
        s = score(s, *indices)
    if mask:
        s = s.masked_fill(~mask(*indices), -torch.inf)
    lse = s.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    return (s - lse[..., None]).exp().nan_to_num() @ v, lse


def assert_matches(result, wanted, prefix=""):
    out, lse = wanted
    errors, norms = (result[prefix + "out"] - out).norm(dim=-1), out.norm(dim=-1)
    assert (errors <= 4e-3 * norms.clamp(min=norms.mean() / 4)).all()
    if prefix + "lse" in result:
        torch.testing.assert_close(result[prefix + "lse"].double(), lse, atol=5e-3, rtol=1e-4)
