"""Under torch.vmap and torch.func, and on meta and jagged tensors."""

import pytest
import torch
from attention_checks import randn
from torch.func import grad, vmap

import attnc
import attnc.torch as at

sdpa = at.scaled_dot_product_attention


def biased(q, k, v, table):
    return (q @ k.mT / 4 + table).softmax(-1) @ v


ENTRIES = {
    "sdpa": lambda q, k, v, table: sdpa(q, k, v, is_causal=True) + table.sum(),
    "mask": lambda q, k, v, table: sdpa(q, k, v, table),
    "flex": lambda q, k, v, table: at.flex_attention(
        q, k, v, lambda s, b, h, i, j: s + table[i, j]
    ),
    "fuse": at.fuse(biased),
    "flash": lambda q, k, v, table: at.flash_attn_func(
        *(x.transpose(1, 2) for x in (q, k, v)),
        causal=True,
        score_mod=lambda s, b, h, i, j: s + table[i, j],
    ).transpose(1, 2),
}
each_entry = pytest.mark.parametrize("name", ENTRIES)


def inputs(device):
    """Three entries of queries and tables, with the queries' axis in the middle."""
    q, (k, v) = randn(device, 2, 2, 3, 9, 16), randn(device, 2, 2, 2, 11, 16)
    return q, k, v, randn(device, 3, 9, 11)


def near(got, want):
    torch.testing.assert_close(got, want, atol=0.02, rtol=0.02)


@each_entry
def test_vmap_is_a_loop_and_autograd_sees_through_it(device, name):
    function, given = ENTRIES[name], [x.clone().requires_grad_() for x in inputs(device)]
    q, k, v, table = given
    mapped = vmap(function, (2, None, None, 0))(*given)
    looped = torch.stack([function(q[:, :, n], k, v, table[n]) for n in range(3)])
    assert mapped.equal(looped)
    upstream = torch.randn_like(looped)
    near(torch.autograd.grad(mapped, given, upstream), torch.autograd.grad(looped, given, upstream))


@each_entry
def test_gradients_for_each_sample(device, name):
    def loss(*given):
        return ENTRIES[name](*given).float().sin().sum()

    q, k, v, table = inputs(device)
    mapped = vmap(grad(loss, (0, 1, 3)), (2, None, None, 0))(q, k, v, table)
    for n in range(3):
        own = [x.clone().requires_grad_() for x in (q[:, :, n], k, table[n])]
        want = torch.autograd.grad(loss(own[0], own[1], v, own[2]), own)
        near([x[n] for x in mapped], list(want))
        near(grad(loss)(q[:, :, n], k, v, table[n]), want[0])


def test_packed_sequences_for_each_sample(device):
    """Each entry has its own offsets, and one tensor for its keys and values."""

    def loss(q, k, sinks, offsets):
        out = at.flash_attn_varlen_func(q, k, k, offsets, offsets, 9, 9, causal=True, sinks=sinks)
        return out.float().sin().sum()

    (q, k), sinks = randn(device, 2, 2, 12, 2, 16), torch.randn(2, device=device)
    offsets = torch.tensor([[0, 3, 12], [0, 8, 11]], dtype=torch.int32, device=device)
    each = vmap(grad(loss, (0, 1, 2)), (0, 0, None, 0))(q, k, sinks, offsets)
    total = grad(lambda x: vmap(loss, (0, 0, None, 0))(q, x, sinks, offsets).sum())(k)
    for n in range(2):
        own = [x.clone().requires_grad_() for x in (q[n], k[n], sinks)]
        want = torch.autograd.grad(loss(*own, offsets[n]), own)
        near([x[n] for x in (*each, total)], [*want, want[1]])


def test_what_the_transforms_lack_is_refused():
    q = randn("cpu", 3, 1, 4, 2, 16)
    with pytest.raises(attnc.UnsupportedError, match="vmap"):
        vmap(at.flash_attn_with_kvcache)(q, q, q)
    with pytest.raises(attnc.UnsupportedError, match="with out doesn't run under"):
        vmap(lambda x: at.flash_attn_func(x, x, x, out=torch.empty_like(x)))(q)
    first = grad(lambda x: sdpa(x, x, x).float().square().sum())
    with pytest.raises(attnc.UnsupportedError, match="second derivative"):
        grad(lambda x: first(x).float().sum())(q[0])


@each_entry
def test_meta_tensors_give_shapes_and_gradients(name):
    q, k, v, table = (x.to("meta").requires_grad_() for x in inputs("cpu"))
    out = ENTRIES[name](q[:, :, 0], k, v[..., :8], table[0])
    assert (out.shape, out.dtype, out.is_meta) == ((2, 2, 9, 8), q.dtype, True)
    out.sum().backward()
    assert all(x.grad.shape == x.shape and x.grad.is_meta for x in (q, k, v, table))


def test_meta_tensors_in_flashattentions_functions():
    q, k, v, new, more = (torch.empty(2, n, 2, 16, device="meta").half() for n in (3, 64, 64, 3, 3))
    lengths = torch.empty(2, dtype=torch.int32, device="meta")
    out = at.flash_attn_with_kvcache(q, k, v, new, more, cache_seqlens=lengths, check=True)
    assert out.is_meta and out.shape == q.shape
    out, lse, _ = at.flash_attn_func(q.requires_grad_(), k, v[..., :8], return_attn_probs=True)
    assert (out.shape, lse.shape) == ((2, 3, 2, 8), (2, 2, 3))
    with pytest.raises(attnc.InvalidArgumentError, match="meta"):
        at.flash_attn_func(torch.ones(q.shape).half(), k, v)


@pytest.mark.parametrize("causal", [False, True])
def test_jagged_tensors_are_packed_sequences(device, causal):
    offsets = torch.tensor([0, 5, 75, 76], device=device)
    rows = [randn(device, 76, heads, 16).requires_grad_() for heads in (4, 2, 2)]
    nested = [torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in rows]
    options = {"is_causal": causal, "enable_gqa": True, "scale": 0.3}
    out = sdpa(*nested, **options)
    assert out.shape == nested[0].shape
    each = zip(*(x.transpose(0, 1).split([5, 70, 1], 1) for x in rows), strict=True)
    got, want = out.transpose(1, 2).values(), torch.cat([sdpa(*x, **options) for x in each], 1)
    near(got, want.transpose(0, 1))
    near(*(torch.autograd.grad(x.float().sin().sum(), rows) for x in (got, want)))
    with pytest.raises(attnc.UnsupportedError, match="must all be"):
        sdpa(nested[0], *randn(device, 2, 3, 4, 9, 16))
