"""Operands for several ranks, and a float64 reference on the whole tensors."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from attention_checks import assert_rows_near, randn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_tensor

import attnc

LENGTH, SIZE = 168, 32  # no chunk is a whole number of tiles


def operands(device, heads=4, kv_heads=2, queries=LENGTH, keys=LENGTH, batch=2, **options):
    """The same on each rank, with the heads inside the tokens as in a model."""
    sizes = SIZE, SIZE, options.pop("value_size", SIZE)
    shapes = zip((queries, keys, keys), (heads, kv_heads, kv_heads), sizes, strict=True)
    return [randn(device, batch, *shape, **options).transpose(1, 2) for shape in shapes]


def leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def exactly(q, k, v, score_mod=None, mask_mod=None, scale=SIZE**-0.5):
    """The output and the LSE. A row with no visible key gives zeros, and passes no gradient on."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q.double() @ k.mT * scale
    indices = torch.meshgrid(*(torch.arange(n, device=s.device) for n in s.shape), indexing="ij")
    s = score_mod(s, *indices) if score_mod else s
    s = s.masked_fill(~mask_mod(*indices), -math.inf) if mask_mod else s
    empty = (s == -math.inf).all(-1, keepdim=True)
    s = s.masked_fill(empty, 0)
    lse = s.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return s.softmax(-1).masked_fill(empty, 0) @ v, lse


def expected(qkv, tables=(), **options):
    """The results, random gradients for them, and the gradients of `qkv` and `tables`."""
    doubled = leaves(x.double() for x in qkv)
    out, lse = exactly(*doubled, **options)
    upstream = [randn(out.device, *out.shape, dtype=qkv[0].dtype), torch.randn_like(lse).float()]
    gradients = torch.autograd.grad((out, lse), [*doubled, *tables], [x.double() for x in upstream])
    return (out.detach(), lse.detach()), upstream, gradients


def assert_results_near(got, want):
    assert_rows_near(got[0], want[0])
    torch.testing.assert_close(got[1].double(), want[1], rtol=1e-4, atol=3e-3)


def assert_gradient_near(got, want, mean=None):
    """Each row is held to its own size plus the mean's."""
    assert got.shape == want.shape
    miss, size = (got.double() - want).norm(dim=-1), want.norm(dim=-1)
    tolerance = 3e-3 if got.dtype == torch.float16 else 2e-2
    assert (miss <= tolerance * (size + (size.mean() if mean is None else mean))).all()


def summed(tensor):
    total = tensor.float().cpu()
    dist.all_reduce(total)
    return total.to(tensor.device)


def causal(b, h, i, j):
    return j <= i


def refused(message, function, *args, **kwargs):
    with pytest.raises(attnc.Error, match=message):
        function(*args, **kwargs)


@functools.cache
def mesh_of(device, ndim):
    if ndim == 1:  # a new mesh of all ranks would take NCCL where there is a GPU
        return DeviceMesh.from_group(dist.group.WORLD, device)
    return DeviceMesh(device, torch.arange(dist.get_world_size()).view(-1, 2))


def spread(device, tensors, placements):
    """Each rank cuts its shard from its own copy."""
    mesh = mesh_of(device, len(placements))
    return [distribute_tensor(x.detach(), mesh, placements, src_data_rank=None) for x in tensors]
