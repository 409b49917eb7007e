"""Rings on two and four ranks, held to float64 on the whole tensors."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed_checks import (
    LENGTH,
    SIZE,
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
from torch.distributed.tensor import Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint
from variant_checks import Work

import attnc
from attnc.torch.distributed import ring_attention, shard_sequence, unshard_sequence
from attnc.torch.distributed._chunks import ChunkAttention
from attnc.torch.distributed._peers import Peers, Transfer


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
        "detached": {"score_mod": lambda s, b, h, i, j: s + s.detach().sin()},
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
    """Its hook sees the sum over the chunks."""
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
    with (
        logged(Peers, "pass_on", "<"),
        logged(ChunkAttention, "run", "x"),
        logged(Transfer, "wait", ">"),
    ):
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
    by_value = torch.ones(2, device=device, requires_grad=True)
    refused("scores' values", ring_attention, q, k, v, lambda s, b, h, i, j: by_value[(s > 0) * 1])
    slopes = torch.rand(2, device=device, requires_grad=True)
    hidden = weakref.ref(slopes)
    refused("can't follow", ring_attention, q, k, v, lambda s, b, h, i, j: s * hidden()[h])
    out = ring_attention(q.requires_grad_(), k, v)
    refused("second derivative", torch.autograd.grad, out.sum(), q, create_graph=True)


@on_ranks
def test_every_rank_names_an_index_that_one_of_them_gets_wrong(device):
    inputs, length = operands(device, 2, 2, 8, 8), 8 * dist.get_world_size()
    short, places = torch.rand(length - 1, device=device), torch.arange(length, device=device)
    refused("beyond|out of", ring_attention, *inputs, lambda s, b, h, i, j: s + short[i])

    def indirect(s, b, h, i, j):
        return s + short[places[i]]

    refused("beyond", ring_attention, *inputs, indirect, check=True)
    rows = unshard_sequence(ring_attention(*inputs, indirect), 2).isnan().any(-1)
    assert rows.equal((places == length - 1).expand_as(rows))


def test_a_ring_needs_a_process_group():
    refused("init_process_group", ring_attention, *operands("cpu"))
