"""Rings and DTensors on two and four ranks, held to float64 on the whole tensors."""

import functools
import math
import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from attention_checks import assert_rows_near, randn
from ranks import Ranks, on_ranks
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask
from torch.utils.checkpoint import checkpoint
from variant_checks import Work

import attnc
import attnc.torch as at
from attnc.torch.distributed import on_shards, ring_attention, shard_sequence, unshard_sequence
from attnc.torch.distributed._peers import Peers, Transfer
from attnc.torch.distributed._pieces import Piece

LENGTH, SIZE = 168, 32  # no chunk is a whole number of tiles
GROUPS = [("cpu", 2), ("cpu", 4)]
GROUPS += [pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (2, 4)]


@pytest.fixture(scope="module", params=GROUPS, ids=lambda group: f"{group[0]}{group[1]}")
def ranks(request, tmp_path_factory):
    device, count = request.param
    group = Ranks(count, device, tmp_path_factory)
    yield group
    group.stop()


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


# ---- Rings


def check_ring(qkv, call=ring_attention, reference=None, where=None, tables=(), **options):
    """`reference` has the options of `exactly`, if they differ. `where` has a group or a layout."""
    where = where or {}
    want, upstream, wanted = expected(qkv, tables, **(options if reference is None else reference))
    local = leaves(shard_sequence(x, 2, **where) for x in qkv)
    got = call(*local, enable_gqa=True, return_lse=True, **options, **where)
    assert got[0].dtype == qkv[0].dtype and got[1].dtype == torch.float32
    assert_results_near([unshard_sequence(x.detach(), 2, **where) for x in got], want)
    upstream = [shard_sequence(x, 2, **where) for x in upstream]
    gradients = torch.autograd.grad(got, [*local, *tables], upstream)
    for ours, theirs in zip(gradients[:3], wanted[:3], strict=True):
        assert_gradient_near(unshard_sequence(ours, 2, **where), theirs)
    for ours, theirs in zip(gradients[3:], wanted[3:], strict=True):
        assert_gradient_near(summed(ours), theirs.double())


def variants(device):
    documents = torch.randint(0, 5, (2, LENGTH), device=device).sort().values
    slopes = torch.rand(4, device=device) / 8
    rows = torch.randn(LENGTH, device=device)
    return {
        "plain": {"scale": 0.3},
        "window": {"mask_mod": lambda b, h, i, j: (j <= i) & (i - j < 30)},
        "documents": {"mask_mod": lambda b, h, i, j: documents[b, i] == documents[b, j]},
        "empty rows": {"mask_mod": lambda b, h, i, j: (j > i + 50) & (i % 3 != 0)},
        "alibi and a cap": {
            "score_mod": lambda s, b, h, i, j: 5 * torch.tanh(s / 5) - slopes[h] * (i - j).abs()
        },
        "a term for each row": {"score_mod": lambda s, b, h, i, j: s + rows[i]},
    }


@pytest.mark.parametrize("name", variants("cpu"))
@on_ranks
def test_a_ring_with_global_positions(device, name):
    check_ring(operands(device), **variants(device)[name])


@pytest.mark.parametrize(
    ("layout", "shapes"),
    [
        ("zigzag", {}),
        ("contiguous", {"kv_heads": 4, "dtype": torch.float16}),
        ("zigzag", {"queries": 40, "kv_heads": 1, "value_size": 24}),
        ("zigzag", {"keys": 8, "batch": 1}),
    ],
)
@on_ranks
def test_a_causal_ring(device, layout, shapes):
    options = {"reference": {"mask_mod": causal}, "where": {"layout": layout}}
    check_ring(operands(device, **shapes), is_causal=True, **options)


@on_ranks
def test_a_ring_applies_all_three_masks(device):
    def near(b, h, i, j):
        return i - j < 20 * (h + 1)

    blocks = create_block_mask(near, None, 4, LENGTH, LENGTH, device, BLOCK_SIZE=16)
    options = {"block_mask": blocks, "mask_mod": lambda b, h, i, j: j % 5 != 1, "is_causal": True}
    reference = {"mask_mod": lambda b, h, i, j: near(b, h, i, j) & (j % 5 != 1) & (j <= i)}
    check_ring(operands(device), reference=reference, **options)


@on_ranks
def test_rings_within_groups(device):
    """Of two ranks that aren't neighbours, or of one."""
    everyone = range(dist.get_world_size())
    groups = [dist.new_group(list(everyone[n::2])) for n in range(2)]
    torch.manual_seed(dist.get_rank() % 2)
    check_ring(operands(device), where={"group": groups[dist.get_rank() % 2]}, mask_mod=causal)
    with pytest.raises(attnc.InvalidArgumentError, match="that this rank is in"):
        ring_attention(*operands(device), group=groups[1 - dist.get_rank() % 2])


@pytest.mark.parametrize("trained", [0, 1, 2])
@on_ranks
def test_a_ring_with_one_gradient(device, trained):
    qkv = operands(device)
    _, upstream, wanted = expected(qkv, mask_mod=causal)
    local = [shard_sequence(x, 2).requires_grad_(n == trained) for n, x in enumerate(qkv)]
    results = ring_attention(*local, enable_gqa=True, return_lse=True, is_causal=True)
    torch.autograd.backward(results, [shard_sequence(x, 2) for x in upstream])
    assert_gradient_near(unshard_sequence(local[trained].grad, 2), wanted[trained])


@on_ranks
def test_the_gradients_of_a_rings_tables_add_up_over_ranks(device):
    slopes, biases = leaves([torch.rand(4, device=device) / 8, torch.randn(4, 33, device=device)])

    def score_mod(s, b, h, i, j):
        return s + biases[h, (j - i).clamp(-16, 16) + 16] - slopes[h] * (i - j).abs()

    check_ring(operands(device), tables=(slopes, biases), score_mod=score_mod)


@on_ranks
def test_a_ring_trains_a_computed_table_once(device):
    """Its hook sees the sum over the pieces."""
    source = torch.rand(2, 4, LENGTH, device=device).requires_grad_()
    warmth, calls = source + 0.5, []
    warmth.register_hook(calls.append)
    local = [shard_sequence(x, 2) for x in operands(device)]
    out = ring_attention(*local, lambda s, b, h, i, j: s * warmth[b, h, i], enable_gqa=True)
    out.square().sum().backward()
    assert len(calls) == 1
    got, source.grad = summed(source.grad), None
    whole = (unshard_sequence(x, 2) for x in local)
    exactly(*whole, lambda s, b, h, i, j: s * (source + 0.5)[b, h, i])[0].square().sum().backward()
    assert_gradient_near(got, source.grad.double())


@on_ranks
def test_the_backward_ring_uses_the_forwards_closure(device):
    slopes, window = torch.rand(4, device=device) / 8, 50

    def call(*args, **options):
        nonlocal slopes, window
        results = ring_attention(*args, **options)
        slopes, window = -slopes, 5  # as the next layer of a loop would
        return results

    check_ring(
        operands(device),
        call,
        score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
        mask_mod=lambda b, h, i, j: (i - j).abs() < window,
    )


@on_ranks
def test_a_ring_under_checkpointing_offloading_and_autocast(device):
    def recomputed(*args, **options):
        return checkpoint(ring_attention, *args, use_reentrant=False, **options)

    def offloaded(*args, **options):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
            return ring_attention(*args, **options)

    def autocast(*args, **options):
        with torch.autocast(device, torch.bfloat16):
            return ring_attention(*(x.float() for x in args), **options)

    for call in recomputed, offloaded, autocast:
        check_ring(operands(device), call, mask_mod=lambda b, h, i, j: j <= i + 1)


@on_ranks
def test_ring_steps_cost_no_trace_and_no_compile(device):
    documents = torch.arange(2 * LENGTH, device=device) // 50

    def step(length):
        local = leaves(shard_sequence(x, 2) for x in operands(device, 4, 2, length, length))
        same = lambda b, h, i, j: documents[i] == documents[j]  # noqa: E731
        ring_attention(*local, mask_mod=same, is_causal=True, enable_gqa=True).sum().backward()

    with pytest.MonkeyPatch.context() as patch:
        work = Work(patch)
        step(LENGTH)
        assert (work.traces, work.compiles) == (2, 1)  # one trace looks for captured DTensors
        step(LENGTH + 8)
        assert (work.traces, work.compiles) == (2, 1)


@on_ranks
def test_a_causal_ring_is_balanced_and_sends_ahead_of_its_work(device):
    events = []

    def logged(owner, name, letter):
        original = getattr(owner, name)
        note = lambda *args: events.append(letter) or original(*args)  # noqa: E731
        return mock.patch.object(owner, name, note)

    local = leaves(shard_sequence(x, 2) for x in operands(device))
    ring_attention(*local, is_causal=True, enable_gqa=True)
    with logged(Peers, "pass_on", "<"), logged(Piece, "run", "x"), logged(Transfer, "wait", ">"):
        out = ring_attention(*local, is_causal=True, enable_gqa=True)
        middle = dist.get_world_size() - 2
        assert "".join(events) == "<xxx>" + "<xx>" * middle + "xx"
        events.clear()
        out.sum().backward()
        assert "".join(events) == "<xxx<>" + "<xx><>" * middle + "xx><>"


@on_ranks
def test_a_ring_keeps_only_its_own_shard(device):
    local, saved = leaves(shard_sequence(x, 2) for x in operands(device)), []
    arrivals, wait = [], Transfer.wait

    def watched(transfer):
        tensors = wait(transfer)
        arrivals.extend(StorageWeakRef(x.untyped_storage()) for x in tensors)
        return tensors

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, mock.patch.object(Transfer, "wait", watched):
        results = ring_attention(*local, enable_gqa=True, return_lse=True)
    assert [x.shape for x in saved] == [x.shape for x in (*local, *results)]
    assert arrivals and all(storage.expired() for storage in arrivals)


@on_ranks
def test_partial_results_are_not_rounded(device):
    """Each rank's values are large, and all but cancel the next rank's."""
    count = dist.get_world_size()
    q = torch.zeros(1, 1, 4 * count, SIZE, device=device).bfloat16()
    v = torch.tensor([256, 256, 256, 258, -256, -256, -256, -256] * (count // 2), device=device)
    v = v.bfloat16()[:, None].expand(q.shape)
    local = (shard_sequence(x, 2, layout="contiguous") for x in (q, q, v))
    assert (ring_attention(*local, layout="contiguous") == 0.25).all()


@on_ranks
def test_sharding_a_sequence(device):
    rank, count = dist.get_rank(), dist.get_world_size()
    tokens = torch.arange(4 * count, device=device)[None]
    late = 4 * count - 2 * rank
    assert shard_sequence(tokens, -1).tolist() == [[2 * rank, 2 * rank + 1, late - 2, late - 1]]
    assert shard_sequence(tokens, 1, layout="contiguous").equal(tokens[:, 4 * rank : 4 * rank + 4])
    for layout in "zigzag", "contiguous":
        shard = shard_sequence(tokens.float(), -1, layout=layout).requires_grad_()
        whole = unshard_sequence(shard, -1, layout=layout)
        assert whole.equal(tokens.float())
        whole.square().sum().backward()
        assert shard.grad.equal(2 * shard)


def refused(message, function, *args, **kwargs):
    with pytest.raises(attnc.Error, match=message):
        function(*args, **kwargs)


@on_ranks
def test_every_rank_refuses_a_bad_ring(device):
    q, k, v = operands(device, 2, 2, 8, 8)
    last = dist.get_rank() == dist.get_world_size() - 1
    refused("query is .* on rank 0 and .*6, 32] on rank", ring_attention, q[:, :, 2 * last :], k, v)
    refused("key is .* with a gradient on", ring_attention, q, k.clone().requires_grad_(last), v)
    refused("is_causal is False on rank 0", ring_attention, q, k, v, is_causal=last)
    refused("the shape is", unshard_sequence, q[:, :, 2 * last :], 2)
    refused("query has 7 tokens.*pad", ring_attention, q[:, :, 1:], k, v)
    refused("tensor has 7 tokens.*pad", shard_sequence, q[:, :, 1:], 2)
    refused("equally long", ring_attention, q, k, v[:, :, 2:])
    refused("use 'zigzag' or", ring_attention, q, k, v, layout="striped")
    refused("enable_gqa", ring_attention, q.repeat(1, 2, 1, 1), k, v)
    refused("to_local", ring_attention, *spread(device, (q, k, v), [Shard(2)]))
    refused("cumsum", ring_attention, q, k, v, lambda s, b, h, i, j: s.cumsum(0))
    refused("detach", ring_attention, *leaves((q, k, v)), lambda s, b, h, i, j: s + s.detach())
    slopes = torch.rand(2, device=device, requires_grad=True)
    hidden = weakref.ref(slopes)
    refused("can't follow", ring_attention, q, k, v, lambda s, b, h, i, j: s * hidden()[h])
    out = ring_attention(q.requires_grad_(), k, v)
    refused("second derivative", torch.autograd.grad, out.sum(), q, create_graph=True)


def test_a_ring_needs_a_process_group():
    refused("init_process_group", ring_attention, *operands("cpu"))


# ---- DTensors


@functools.cache
def mesh_of(device, ndim):
    if ndim == 1:  # a new mesh of all ranks would take NCCL where there is a GPU
        return DeviceMesh.from_group(dist.group.WORLD, device)
    return DeviceMesh(device, torch.arange(dist.get_world_size()).view(-1, 2))


def spread(device, tensors, placements):
    """Each rank cuts its shard from its own copy."""
    mesh = mesh_of(device, len(placements))
    return [distribute_tensor(x.detach(), mesh, placements, src_data_rank=None) for x in tensors]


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
