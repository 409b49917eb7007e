"""Any mix of chunks, drafts and decodes in one call, with few requests and with many."""

import itertools

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, assert_requests, offsets

import attnc
import attnc.torch as at
from attnc._library import library

STEPS = {
    "a chunk of a long prompt": ([70], [2500]),
    "long decodes beside a chunk": ([1, 1, 0, 4, 130], [3000, 900, 5, 1500, 140]),
    "a full warp of requests": ([1] * 31 + [40], [60] * 30 + [2000, 700]),
    "one more": ([1] * 32 + [40], [0, *[60] * 30, 2000, 700]),
    "many splits in the list": ([1] * 34, [1100] * 34),
    "many drafts": ([3] * 300, [9] * 299 + [1200]),
}


def run(cache, pools, q, queries, **options):
    layout = {"cu_seqlens_q": offsets(q.device, queries), "max_seqlen_q": max(queries)}
    return cache.run(q, *pools, causal=True, **layout | options)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("options", [{}, {"window_size": (700, 0)}], ids=["causal", "window"])
def test_a_step_is_right_and_its_padding_is_zero(device, step, options):
    queries, keys = STEPS[step]
    cache, q = Cache(device, keys, heads=1, size=32), randn(device, sum(queries) + 5, 4, 32)
    room = torch.full_like(q, torch.nan)
    out, lse = run(
        cache, (cache.pooled(cache.k), cache.pooled(cache.v)), q, queries, out=room, **options
    )
    parts = [*queries, 5]
    operands = q.split(parts)[:-1], cache.used(cache.k), cache.used(cache.v)
    assert_requests(out.split(parts), lse.split(parts, 1), *operands, causal=True, **options)
    assert not out[-5:].any() and not lse[:, -5:].any()


@pytest.mark.parametrize("group", [1, 6])
def test_a_layer_needs_four_kernels_for_all_its_batches(cuda, group):
    def loaded():
        return sum(attnc.counters()[kind].events for kind in ("compile", "disk_hit"))

    before = loaded()
    for count, longest, keys in itertools.product((1, 40), (1, 2, 5, 9, 17, 33, 65, 2048), (1, 99)):
        cache, q = Cache(cuda, [keys] * count, heads=1, size=24), randn(cuda, count, group, 24)
        pools = cache.pooled(cache.k), cache.pooled(cache.v)
        run(cache, pools, q, [1] * count, max_seqlen_q=longest)
    assert 1 <= loaded() - before <= 4


def test_a_steps_layers_plan_once(device, monkeypatch):
    planned, launch = [], library.attnc_call_launch_planned
    monkeypatch.setattr(
        library, "attnc_call_launch_planned", lambda *x: planned.append(x) or launch(*x)
    )
    queries, keys = STEPS["one more"]
    layers = [Cache(device, keys, heads=1, size=32) for _ in range(3)]
    q, lengths = randn(device, sum(queries), 4, 32), layers[0].lengths
    starts, others = offsets(device, queries), offsets(device, queries[::-1])

    def attend(starts):
        options = {"cu_seqlens_q": starts, "max_seqlen_q": 40, "cache_seqlens": lengths}
        return torch.stack([cache.run(q, causal=True, **options)[0] for cache in layers])

    wanted = attend(starts), attend(others)
    with at.Step(starts, lengths):
        assert attend(starts).equal(wanted[0]) and attend(others).equal(wanted[1])
    assert attend(starts).equal(wanted[0])
    assert len(planned) == (0 if device == "cpu" else 2)


def test_a_step_takes_only_tensors():
    with pytest.raises(TypeError, match="takes tensors, not list"):
        at.Step([1, 2])
