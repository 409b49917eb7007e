"""Rows written to the flat slots of a paged pool."""

import pytest
import torch
from attention_checks import randn
from serving_checks import ints

import attnc
import attnc.torch as at

PAGES, PAGE, HEADS = 7, 12, 2
SLOTS = PAGES * PAGE


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def written(pool, rows, slots):
    """The bytes of `pool` with the rows in the slots that it has."""
    flat, kept = as_bytes(pool).flatten(0, 1).clone(), (slots >= 0) & (slots < SLOTS)
    flat[slots[kept].long()] = as_bytes(rows)[kept]
    return flat.unflatten(0, pool.shape[:2])


def drawn_slots(device, tokens=70, dtype=torch.int64):
    slots = torch.randperm(SLOTS, device=device)[:tokens].to(dtype)
    slots[::9] = -1
    return slots


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["apart", "interleaved", "heads first", "unaligned"])
def test_rows_land_in_their_slots(device, layout, slot_dtype):
    pools = {
        "apart": [randn(device, PAGES, PAGE, HEADS, size) for size in (64, 40)],
        "interleaved": randn(device, PAGES, 2, PAGE, HEADS, 64).unbind(1),
        "heads first": randn(device, 2, PAGES, HEADS, PAGE, 64).transpose(2, 3).unbind(),
        "unaligned": randn(device, 2, PAGES, PAGE, HEADS, 60)[..., 1:].unbind(),
    }[layout]
    for _ in "cold", "warm":
        fused, slots = randn(device, 70, 3, HEADS, 64), drawn_slots(device, dtype=slot_dtype)
        rows = [fused[:, n, :, : pool.shape[-1]] for n, pool in enumerate(pools, 1)]
        want = [written(*x, slots) for x in zip(pools, rows, strict=True)]
        version = pools[1]._version
        assert at.write_cache(*rows, *pools, slots) is None
        assert all(as_bytes(x).equal(y) for x, y in zip(pools, want, strict=True))
        assert pools[1]._version > version


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_slot_outside_the_pool_writes_nothing(device, dtype):
    limits = torch.iinfo(dtype)
    wild = [-1, -2, -PAGE, SLOTS, SLOTS + PAGE, limits.min, limits.max, SLOTS - 1, 0]
    if dtype == torch.int64:
        wild += 2**32 + 5, 2**32 * PAGE + 5, -(2**32) * PAGE + 5
    slots, base = (
        torch.tensor(wild, dtype=dtype, device=device),
        randn(device, 2, 3, PAGES, PAGE, HEADS, 32),
    )
    rows, want = randn(device, 2, len(wild), HEADS, 32), base.clone()
    want[:, 1, -1, -1], want[:, 1, 0, 0] = rows[:, 7], rows[:, 8]
    at.write_cache(*rows, *base[:, 1], slots)
    assert base.equal(want)


@pytest.mark.parametrize(
    "codes, by",
    [("e4m3", "tensor"), ("e5m2", "head"), ("int8", "token"), ("int6", "token"), ("int4", 32)],
)
def test_each_format_gets_the_codes_of_quantize_cache(device, codes, by):
    rows, slots = randn(device, 2, 70, HEADS, 64), drawn_slots(device)
    made = [at.quantize_cache(x, codes, by, torch.float16) for x in rows]
    old = [
        at.quantize_cache(x, codes, by, torch.float16)
        for x in randn(device, 2, PAGES, PAGE, HEADS, 64)
    ]
    is_computed = by not in ("tensor", "head")
    scales = [x[1] for x in (old if is_computed else made)]
    want_codes = [written(x[0], y[0], slots) for x, y in zip(old, made, strict=True)]
    want_scales = [
        written(x[1], y[1], slots) for x, y in zip(old, made, strict=True) if is_computed
    ]
    of_values = float(scales[1]) if by == "tensor" else scales[1]
    at.write_cache(*rows, old[0][0], old[1][0], slots, k_descale=scales[0], v_descale=of_values)
    assert all(as_bytes(x).equal(y) for x, y in zip(scales, want_scales, strict=False))
    for (got, _), want, scale in zip(old, want_codes, scales, strict=True):
        # A GPU multiplies by a reciprocal, so a tie may round the other way.
        assert (as_bytes(got) != want).float().mean() < 0.01
        numbers = [at.dequantize_cache(x, codes, scale) for x in (got, want.view(got.dtype))]
        assert (numbers[0] - numbers[1]).norm() < 0.02 * numbers[1].norm()


def test_a_latent_cache_has_only_keys(device):
    pool, rows, slots = (
        randn(device, PAGES, PAGE, 1, 576),
        randn(device, 9, 1, 576),
        drawn_slots(device, 9),
    )
    want = written(pool, rows, slots)
    at.write_cache(rows, None, pool, None, slots)
    assert as_bytes(pool).equal(want)


def test_codes_are_written_as_they_are(device):
    pools = randn(device, 2, PAGES, PAGE, HEADS, 32, dtype=torch.float8_e4m3fn)
    rows, slots = randn(device, 2, 20, HEADS, 32, dtype=pools.dtype), drawn_slots(device, 20)
    want = [written(*x, slots) for x in zip(pools, rows, strict=True)]
    at.write_cache(*rows, *pools, slots, k_descale=0.3, v_descale=torch.ones(1, device=device) * 2)
    assert as_bytes(pools).equal(torch.stack(want))


def test_no_rows_and_no_pages(device):
    pool, rows = randn(device, PAGES, PAGE, HEADS, 32), randn(device, 1, HEADS, 32)
    before = pool.clone()
    at.write_cache(rows[:0], None, pool, None, ints(device, []))
    for empty in pool[:0], pool[:, :0]:
        at.write_cache(rows, None, empty, None, ints(device, [0]))
    assert pool.equal(before)


def step(q, k, v, both, scales, slots):
    """The attention must see what was written."""
    k_cache, v_cache = both.unbind()
    at.write_cache(k, v, k_cache, v_cache, slots, k_descale=scales, v_descale=0.05)
    return at.flash_attn_with_kvcache(q, k_cache, v_cache, k_descale=scales, v_descale=0.05)


def step_inputs(device):
    both = torch.zeros(2, PAGES, PAGE, HEADS, 32, dtype=torch.int8, device=device)
    scales = torch.ones(PAGES, PAGE, HEADS, 1, device=device)
    rows = randn(device, 70, HEADS, 32), randn(device, 70, HEADS, 32)
    return [randn(device, PAGES, 1, 4, 32), *rows, both, scales, drawn_slots(device)]


def assert_steps_alike(function, ours):
    theirs = [x.clone() for x in ours]
    assert function(*ours).equal(step(*theirs)) and ours[3].any()
    assert all(x.equal(y) for x, y in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_compile(device, backend):
    torch.compiler.reset()
    assert_steps_alike(torch.compile(step, fullgraph=True, backend=backend), step_inputs(device))


def test_exported():
    class Step(torch.nn.Module):
        forward = staticmethod(step)

    inputs = step_inputs("cpu")
    assert_steps_alike(torch.export.export(Step(), tuple(inputs)).module(), inputs)


def test_a_cuda_graph_follows_the_slots(cuda):
    graph, inputs = torch.cuda.CUDAGraph(), step_inputs(cuda)
    with torch.cuda.graph(graph):
        out = step(*inputs)
    inputs[-1].copy_(drawn_slots(cuda))
    assert_steps_alike(lambda *_: (graph.replay(), out)[1], inputs)


def test_wrong_arguments_are_refused():
    k, pool = randn("cpu", 3, HEADS, 32), randn("cpu", PAGES, PAGE, HEADS, 32)
    good = {
        "k": k,
        "v": k,
        "k_cache": pool,
        "v_cache": pool.clone(),
        "slots": ints("cpu", [0, 1, 2]),
    }
    codes, before = pool.to(torch.float8_e4m3fn), pool.clone()
    for words, change in {
        r"k is \[3, 2, 32\]; it must be \[2, 2, 32\]": {"slots": good["slots"][:2]},
        "slots is torch.float32": {"slots": torch.zeros(3)},
        r"v is \[3, 2, 16\]": {"v": k[..., :16]},
        r"v_cache is \[6, 12, 2, 32\]": {"v_cache": pool[1:]},
        "v is torch.float16": {"v": k.half()},
        "k is torch.float32": {"k": k.float()},
        "both v and v_cache": {"v": None},
        "slots is on meta": {"slots": good["slots"].to("meta")},
        "k_descale is -1": {"k_descale": -1},
        "rows of 20 bytes": {"k_cache": pool[..., :20].byte()},
        "overlaps itself": {"k_cache": pool[:1].expand_as(pool)},
        "holds codes already": {"k": codes[0, :3], "k_cache": codes, "k_descale": pool[..., :1]},
    }.items():
        with pytest.raises(attnc.Error, match=words):
            at.write_cache(**good | change)
    with pytest.raises(TypeError, match=r"slots must be a torch\.Tensor"):
        at.write_cache(**good | {"slots": [0, 1, 2]})
    assert pool.equal(before)


def test_a_check_names_a_slot_past_the_pool(monkeypatch):
    monkeypatch.setattr("attnc.torch._eager.writing.ALWAYS_CHECKS", True)
    rows, pool = torch.ones(2, HEADS, 64).bfloat16(), torch.zeros(PAGES, PAGE, HEADS, 64).bfloat16()
    with pytest.raises(attnc.InvalidArgumentError, match=rf"slots\[1\] is {SLOTS}"):
        at.write_cache(rows, rows, pool, pool.clone(), torch.tensor([0, SLOTS]))
    assert not pool.any()
    at.write_cache(rows, rows, pool, pool.clone(), torch.tensor([-1, SLOTS - 1]))
    assert pool.sum() == rows[1].sum()
