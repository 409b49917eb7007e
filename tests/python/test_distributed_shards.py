"""DTensors on two and four ranks, held to float64 on the whole tensors."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from attention_checks import assert_rows_near
from distributed_checks import (
    assert_gradient_near,
    assert_results_near,
    causal,
    exactly,
    expected,
    leaves,
    operands,
    refused,
    spread,
    summed,
)
from ranks import on_ranks
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

import attnc.torch as at
from attnc.torch.distributed import on_shards, ring_attention


def gathered(tensor):
    """The whole tensor, by sums on the host, which need nothing of gloo on a GPU."""
    mesh, local = tensor.device_mesh, tensor.to_local().detach()
    placements = [Replicate() if x.is_partial() else x for x in tensor.placements]
    places = torch.arange(tensor.numel(), device=local.device).view(tensor.shape)
    places = distribute_tensor(places, mesh, placements, src_data_rank=None).to_local()
    whole = torch.zeros(tensor.numel(), device=local.device)
    whole[places] = local.float()
    copies = math.prod(mesh.size(n) for n, x in enumerate(tensor.placements) if x.is_replicate())
    return (summed(whole) / copies).view(tensor.shape).to(tensor.dtype)


def check_shards(function, qkv, placements, results, reference, kv_placements=None, **options):
    """`results` are the placements that the results must have."""
    device = qkv[0].device.type
    want, upstream, wanted = expected(qkv, **reference)
    given = spread(device, qkv[:1], placements) + spread(
        device, qkv[1:], kv_placements or placements
    )
    given = leaves(given)
    got = on_shards(function, *given, enable_gqa=True, return_lse=True, **options)
    assert all(isinstance(x, DTensor) and list(x.placements) == results for x in got)
    assert_results_near(list(map(gathered, got)), want)
    gradients = torch.autograd.grad(got, given, spread(device, upstream, results))
    for ours, theirs in zip(gradients, wanted, strict=True):
        assert_gradient_near(gathered(ours), theirs)


def by_head_and_batch(device, heads):
    slopes, ends = (
        torch.rand(heads, device=device) / 8,
        torch.tensor([40, 9, 25, 33], device=device),
    )
    return {
        "score_mod": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
        "mask_mod": lambda b, h, i, j: j < ends[b] + h,
    }


HEADS, BATCH, TOKENS, WHOLE = Shard(1), Shard(0), Shard(2), Replicate()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "placements", "kv_placements"),
    [
        (8, 4, [HEADS], None),
        (8, 4, [BATCH], None),
        (8, 4, [WHOLE], None),
        (8, 4, [BATCH, HEADS], None),
        (8, 4, [HEADS, HEADS], None),
        (8, 4, [HEADS, WHOLE], None),
        (8, 2, [HEADS], [WHOLE]),  # fewer heads of keys than four ranks
        (8, 1, [HEADS], [WHOLE]),
        (12, 3, [HEADS], [WHOLE]),  # a group spans two ranks
        (5, 5, [HEADS], None),  # the last of four ranks has none
    ],
)
@on_ranks
def test_shards_with_global_heads_and_batches(device, heads, kv_heads, placements, kv_placements):
    qkv, mods = operands(device, heads, kv_heads, 40, 48, batch=4), by_head_and_batch(device, heads)
    check_shards(at.flex_attention, qkv, placements, placements, mods, kv_placements, **mods)


@pytest.mark.parametrize(
    ("heads", "batch", "placements", "kv_placements", "results"),
    [
        (4, 2, [TOKENS], None, [HEADS]),
        (3, 4, [Shard(3)], None, [BATCH]),
        (3, 1, [TOKENS], None, [WHOLE]),
        (4, 2, [Partial()], None, [HEADS]),
        (4, 4, [HEADS], [BATCH], [HEADS]),
        (4, 2, [WHOLE], [HEADS], [HEADS]),
    ],
)
@on_ranks
def test_other_placements_are_redistributed(
    device, heads, batch, placements, kv_placements, results
):
    qkv, function = operands(device, heads, heads, 40, 48, batch), at.scaled_dot_product_attention
    reference = {"mask_mod": causal}
    check_shards(function, qkv, placements, results, reference, kv_placements, is_causal=True)


@on_ranks
def test_masks_are_cut_to_the_shards(device):
    qkv, function = operands(device, 4, 4, 40, 48), at.scaled_dot_product_attention
    for shape in (2, 4, 40, 48), (2, 1, 1, 48), (4, 40, 48), (40, 48):
        mask = torch.rand(shape, device=device) < 0.5
        reference = {"mask_mod": lambda b, h, i, j, mask=mask: mask}
        for given in mask, *spread(device, [mask], [WHOLE, WHOLE]):
            check_shards(function, qkv, [BATCH, HEADS], [BATCH, HEADS], reference, attn_mask=given)
    mask_mod = by_head_and_batch(device, 4)["mask_mod"]
    blocks = create_block_mask(mask_mod, 2, 4, 40, 48, device, BLOCK_SIZE=8)
    reference = {"mask_mod": mask_mod}
    check_shards(
        at.flex_attention, qkv, [BATCH, HEADS], [BATCH, HEADS], reference, block_mask=blocks
    )


@on_ranks
def test_the_gradients_of_tables_on_shards(device):
    """A DTensor's is whole, and a plain tensor's is this rank's share."""
    qkv = operands(device, 4, 4, 40, 48)
    slopes, bias = leaves([torch.rand(4, device=device) / 8, torch.randn(40, 48, device=device)])
    given = spread(device, qkv, [HEADS])

    def alibi(slopes):
        return lambda s, b, h, i, j: s - slopes[h] * (i - j).abs()

    def gradient(out, table):
        out = out.to_local() if isinstance(out, DTensor) else out
        return torch.autograd.grad(out.square().sum(), table)[0]

    want = gradient(exactly(*qkv, alibi(slopes))[0], slopes).double()
    share = gradient(on_shards(at.flex_attention, *given, alibi(slopes)), slopes)
    assert share.count_nonzero() == 4 // dist.get_world_size()
    assert_gradient_near(summed(share), want)
    [shared] = leaves(spread(device, [slopes], [WHOLE]))
    out = on_shards(
        at.flex_attention, *given, alibi(shared.full_tensor(grad_placements=[Partial()]))
    )
    assert_gradient_near(gathered(gradient(out, shared)), want)

    want = gradient(exactly(*qkv, lambda s, b, h, i, j: s + bias)[0], bias).double()
    [shared] = leaves(spread(device, [bias], [WHOLE]))
    out = on_shards(at.scaled_dot_product_attention, *given, shared)
    assert_gradient_near(gathered(gradient(out, shared)), want)


@on_ranks
def test_flash_attention_on_shards(device):
    qkv = [x.transpose(1, 2) for x in operands(device, 8, 4, 40, 48)]
    options = {
        "causal": True,
        "alibi_slopes": torch.rand(2, 8, device=device),
        "sinks": torch.randn(8, device=device),
        "mask_mod": lambda b, h, i, j: j >= h + b,
        "return_attn_probs": True,
    }
    whole, given = leaves(qkv), leaves(spread(device, qkv, [BATCH, Shard(2)]))
    want = at.flash_attn_func(*whole, **options)
    out, lse, pattern = on_shards(at.flash_attn_func, *given, **options)
    assert (out.placements, lse.placements) == ((BATCH, Shard(2)), (BATCH, HEADS))
    assert pattern.numel() == 0
    assert_results_near([gathered(out), gathered(lse)], [x.double() for x in want[:2]])
    out.to_local().square().sum().backward()
    want[0].square().sum().backward()
    for ours, theirs in zip(given, whole, strict=True):
        assert_gradient_near(gathered(ours.grad), theirs.grad.double())

    scales = {
        "k_descale": torch.rand(2, 4, device=device),
        "v_descale": torch.rand(4, device=device),
    }
    qkv[1:] = (x.to(torch.float8_e4m3fn) for x in qkv[1:])
    out = on_shards(at.flash_attn_func, *spread(device, qkv, [BATCH, Shard(2)]), **scales)
    assert_rows_near(gathered(out), at.flash_attn_func(*qkv, **scales).double())


@on_ranks
def test_the_forms_of_sharded_results(device):
    qkv = operands(device, 4, 4, 40, 48)
    want = exactly(*qkv)
    tokens_first = spread(device, [x.transpose(1, 2) for x in qkv], [Shard(2)])
    given = [x.transpose(1, 2) for x in tokens_first]
    out, aux = on_shards(at.flex_attention, *given, return_aux=AuxRequest(lse=True))
    assert aux.max_scores is None
    assert_results_near([gathered(out), gathered(aux.lse)], want)
    assert_rows_near(
        gathered(out.transpose(1, 2).view(2, 40, -1)), want[0].transpose(1, 2).flatten(2)
    )
    unbatched = spread(device, [x[0] for x in qkv], [Shard(0)])
    out = on_shards(
        at.scaled_dot_product_attention,
        **dict(zip(("query", "key", "value"), unbatched, strict=True)),
    )
    assert out.placements == (Shard(0),)
    assert_rows_near(gathered(out), want[0][0])


@on_ranks
def test_shards_wait_for_collectives_under_way(device):
    qkv = operands(device, 4, 4, 40, 48)
    _, upstream, wanted = expected(qkv)
    given = leaves(spread(device, qkv, [Partial()]))
    arriving = [x.redistribute(placements=[WHOLE], async_op=True) for x in given]
    results = on_shards(at.scaled_dot_product_attention, *arriving, return_lse=True)
    upstream = [
        x.redistribute(placements=[WHOLE], async_op=True)
        for x in spread(device, upstream, [Partial()])
    ]
    for ours, theirs in zip(torch.autograd.grad(results, given, upstream), wanted, strict=True):
        assert_gradient_near(gathered(ours), theirs)


@on_ranks
def test_the_functions_take_dtensors_themselves(device):
    qkv = operands(device, 4, 4, 16, 16)
    for function, dim in (
        (at.scaled_dot_product_attention, 1),
        (at.flex_attention, 1),
        (at.flash_attn_func, 2),
    ):
        whole = leaves(x.transpose(1, dim) for x in qkv)
        given = leaves(spread(device, whole, [Shard(dim)]))
        out, want = function(*given), function(*whole)
        assert out.placements == (Shard(dim),)
        assert_rows_near(gathered(out), want.double())
        out.to_local().square().sum().backward()
        want.square().sum().backward()
        assert_gradient_near(gathered(given[1].grad), whole[1].grad.double())
    refused("is a DTensor.*to_local", at.flash_attn_with_kvcache, *given)
    refused("is a DTensor.*to_local", at.fuse(lambda q, k, v: (q @ k.mT).softmax(-1) @ v), *given)


def test_a_pending_collective_is_waited_for():
    q, k, v = operands("cpu", 4, 4, 16, 16)
    fused = at.fuse(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)
    for function in at.scaled_dot_product_attention, at.flex_attention, at.flash_attn_func, fused:
        given = AsyncCollectiveTensor(q).requires_grad_(), q.detach().requires_grad_()
        got, want = (function(x, k, v) for x in given)
        assert got.equal(want)
        assert torch.equal(*torch.autograd.grad(got.sum() + want.sum(), given))
    table = AsyncCollectiveTensor(torch.rand(4))
    refused(
        "table is a Async.*wait", at.flex_attention, q, k, v, lambda s, b, h, i, j: s * table[h]
    )


@on_ranks
def test_what_shards_refuse(device):
    plain = operands(device, 4, 4, 8, 8)
    q, k, v = spread(device, plain, [HEADS])
    sdpa, flex = at.scaled_dot_product_attention, at.flex_attention
    [slopes] = spread(device, [torch.rand(4, device=device)], [Shard(0)])
    refused("key is not a DTensor", on_shards, sdpa, q, plain[1], v)
    refused("dropout on DTensors", sdpa, q, k, v, dropout_p=0.5)
    refused("dropout on DTensors", on_shards, at.flash_attn_func, q, k, v, 0.5)
    refused("one mesh", on_shards, sdpa, q, k, *spread(device, plain[2:], [HEADS, WHOLE]))
    refused("scale is a DTensor", on_shards, sdpa, q, k, v, scale=slopes)
    refused(
        "enable_gqa", on_shards, sdpa, q, *spread(device, [x[:, :2] for x in plain[1:]], [WHOLE])
    )
    refused("pass it whole", on_shards, sdpa, q, k, v, torch.ones(2, 8, 8, device=device))
    refused("not this flash_attn_with_kvcache", on_shards, at.flash_attn_with_kvcache, q, k, v)
    refused("captures slopes", on_shards, flex, q, k, v, lambda s, b, h, i, j: s * slopes[h])
    refused("captures slopes", ring_attention, *plain, lambda s, b, h, i, j: s * slopes[h])


@on_ranks
def test_the_manuals_examples_run(device):
    page = Path(__file__).resolve().parents[2] / "docs" / "distributed.md"
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    names = {}
    exec(compile(re.sub(r"(?m)^device = .*", f"device = {device!r}", code), page, "exec"), names)
    assert names["out"].device.type == device and names["out"].to_local().isfinite().all()
