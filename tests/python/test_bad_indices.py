"""An index beyond its table is refused, or makes the rows that use it NaN. Any other is free."""

import math
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, randn, random_inputs
from torch.nn.attention.flex_attention import create_block_mask
from variant_checks import Work, exact, flex_scores, weighted

import attnc
from attnc.torch import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    flex_attention,
    fuse,
)
from attnc.torch._trace import cache

N = 150


def places(x):
    return torch.arange(x.shape[2], device=x.device)


def causal(s):
    return s.masked_fill(places(s) > places(s)[:, None], -math.inf)


def nan_rows(x):
    """Along the queries, or the keys."""
    return x.isnan().any(-1).flatten(0, -2).any(0).nonzero().flatten().tolist()


def ids_with_a_bad_one(device, at=70, bad=8, dtype=torch.int64):
    good = torch.randint(-8, 8, (N,), device=device).to(dtype)
    return good, good.index_fill(0, torch.tensor(at, device=device), bad)


def graph_of(function, *args):
    return fuse(function).graph(*args)


@pytest.fixture
def qkv(device):
    return random_inputs(device, 1, 2, N, N, 32)


@pytest.fixture
def cpu_qkv():
    return random_inputs("cpu", 2, 2, 40, 40, 16)


TOO_SHORT = {
    "distance": lambda t: {"score_mod": lambda s, b, h, i, j: s + t[0, (i - j).abs()]},
    "negative": lambda t: {"score_mod": lambda s, b, h, i, j: s + t[0, -j]},
    "head": lambda t: {"score_mod": lambda s, b, h, i, j: s * t[h, 0]},
    "slice": lambda t: {"score_mod": lambda s, b, h, i, j: s + t[0, :5][i % 8]},
    "mask": lambda t: {"mask_mod": lambda b, h, i, j: (j <= i) & (t[0, i] > t[0, j])},
}


@pytest.mark.parametrize("name", TOO_SHORT)
@pytest.mark.parametrize("flash", [False, True])
def test_what_the_host_can_prove_is_refused(cpu_qkv, name, flash):
    mods = TOO_SHORT[name](torch.randn(1, 30))
    with pytest.raises(
        attnc.InvalidArgumentError, match=r"indices\.py:\d+: .*index -?\d+ is beyond"
    ):
        if flash:
            flash_attn_func(*(x.transpose(1, 2) for x in cpu_qkv), causal=True, **mods)
        else:
            flex_attention(*cpu_qkv, **mods)


def test_each_calls_sizes_are_judged(monkeypatch):
    work, table = Work(monkeypatch), torch.randn(30)

    def run(length):
        inputs = random_inputs("cpu", 1, 1, length, length, 16)
        flash = [x.transpose(1, 2) for x in inputs]
        for function, args in (flex_attention, inputs), (flash_attn_func, flash):
            yield lambda f=function, a=args: f(*a, score_mod=lambda s, b, h, i, j: s + table[j])

    for length in 20, 30, 25:
        assert all(call().isfinite().all() for call in run(length))
    assert work.traces == 2
    for call in run(31):
        with pytest.raises(
            attnc.InvalidArgumentError, match="index 30 is beyond dimension 0 of table"
        ):
            call()


def t5_bucket(offset, count, reach):
    half, distance = count // 2, offset.abs()
    near = half // 2
    far = near + ((distance.float() / near).log() / math.log(reach / near) * (half - near)).long()
    return (offset > 0) * half + torch.where(distance < near, distance, far.clamp(max=half - 1))


IN_RANGE = {
    "position": lambda s, i, j, t: s + t[i] * t[j],
    "difference": lambda s, i, j, t: s + t[i - j],
    "clamped": lambda s, i, j, t: s + t[:9][(3 * i - j).clamp(-4, 4) + 4],
    "remainder": lambda s, i, j, t: s + t[:7][(i * j) % 7],
    "clamped contents": lambda s, i, j, t: s + t[t[j].long().clamp(0, t.shape[0] - 1)],
    "bytes": lambda s, i, j, t: s + t.repeat(8)[(t[j] > 0).to(torch.uint8) * 255],
    "buckets": lambda s, i, j, t: s + t[:32][t5_bucket(j - i, 32, 128)],
    "window": lambda s, i, j, t: (s + t[:4][i - j]).masked_fill((j > i) | (i - j > 3), -math.inf),
    "band": lambda s, i, j, t: s + t[:7][i - j + 3] + torch.where((i - j).abs() < 4, 0, -math.inf),
    "untaken": lambda s, i, j, t: s + torch.where(j < 5, t[:5][j], 0),
    "other side": lambda s, i, j, t: s.masked_fill((j >= 5) | (t[:5][j] > 9), -math.inf),
    "mask of a mask": lambda s, i, j, t: s.where(j < 5, -math.inf).where(t[:5][j] < 9, -math.inf),
}


@pytest.mark.parametrize("name", IN_RANGE)
def test_an_index_that_is_sure_to_fit_costs_nothing(cpu_qkv, name):
    def layer(q, k, v, table):
        return IN_RANGE[name](q @ k.mT, places(q)[:, None], places(k), table).softmax(-1) @ v

    assert "nan_if" not in graph_of(layer, *cpu_qkv, torch.randn(40))


def test_a_block_mask_for_all_heads_and_batches(cpu_qkv):
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 40, 40, "cpu", BLOCK_SIZE=16)
    want = weighted(causal(flex_scores(*cpu_qkv[:2])), cpu_qkv[2])
    assert_rows_near(flex_attention(*cpu_qkv, block_mask=blocks), want)


def softmax(s, v):
    return causal(s).softmax(-1).to(v.dtype) @ v


def spelled_out(s, v):
    e = (causal(s) - causal(s).amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v


def hide(s, hidden):
    return s.masked_fill(hidden & (places(s) != places(s)[:, None]), -math.inf)


# Each takes an [8, 32] table at the index of each key. Key 70 has a bad one.
BY_KEY = {
    "bias": lambda q, k, v, t, n: softmax(q @ k.mT / 6 + t[n, 0], v),
    "spelled out": lambda q, k, v, t, n: spelled_out(q @ k.mT / 6 + t[n, 0], v),
    "integers": lambda q, k, v, t, n: softmax(q @ k.mT / 6 + (t * 3).long()[n, 0], v),
    "compared": lambda q, k, v, t, n: softmax(q @ k.mT / 6 + (t[n, 0] > 0), v),
    "fmax": lambda q, k, v, t, n: softmax(torch.fmax(q @ k.mT / 6, t[n, 0]), v),
    "mask": lambda q, k, v, t, n: softmax(
        (q @ k.mT / 6).where((t > 0)[n, 0] | (places(k) == 0), -math.inf), v
    ),
    "added mask": lambda q, k, v, t, n: softmax(
        q @ k.mT / 6 + torch.where((t[n, 0] < 0) & (places(k) > 0), -math.inf, 0), v
    ),
    "sigmoid": lambda q, k, v, t, n: causal(q @ k.mT / 6 + t[n, 0]).sigmoid().to(v.dtype) @ v,
    "factor": lambda q, k, v, t, n: ((q @ k.mT).relu().tril() * (t[n, 0] > 0)).to(v.dtype) @ v,
    "keys": lambda q, k, v, t, n: softmax(q @ (k * t[n]).to(q.dtype).mT / 6, v),
    "values": lambda q, k, v, t, n: softmax(q @ k.mT / 6, (v + t[n]).to(v.dtype)),
    "reduced": lambda q, k, v, t, n: softmax(q @ k.mT / 6 + (t[n] > 0).sum(-1) / 8, v),
}
BY_QUERY = {
    "queries": lambda q, k, v, t, n: softmax((q * t[n]).to(k.dtype) @ k.mT / 6, v),
    "epilogue": lambda q, k, v, t, n: softmax(q @ k.mT / 6, v) * t[n],
    "embedding": lambda q, k, v, t, n: (
        softmax(q @ k.mT / 6, v) + F.embedding(n.abs() % 8 + (n == 8) * 8, t)
    ),
    "index_select": lambda q, k, v, t, n: (
        softmax(q @ k.mT / 6, v) + t.index_select(0, n + 8 * (n < 0))
    ),
    "gather": lambda q, k, v, t, n: (
        softmax(q @ k.mT / 6, v) + t.gather(0, (n + 8 * (n < 0))[:, None])
    ),
    "one_hot": lambda q, k, v, t, n: (
        softmax(q @ k.mT / 6, v) + F.one_hot(n + 8 * (n < 0), 8)[:, :1]
    ),
    "scatter": lambda q, k, v, t, n: softmax(
        hide(
            q @ k.mT / 6,
            torch.ones(N, 8, device=q.device).scatter(1, (n + 8 * (n < 0))[:, None], 0)[
                :, places(k) % 8
            ]
            > 0,
        )
        + 0 * t[0, 0],
        v,
    ),
}


@pytest.mark.parametrize("name", BY_KEY | BY_QUERY)
def test_what_only_the_device_sees_is_nan(qkv, device, name):
    layer, table = (BY_KEY | BY_QUERY)[name], torch.randn(8, 32, device=device)
    good, bad = ids_with_a_bad_one(device)
    fused = fuse(layer)
    right = fused(*qkv, table, good)
    assert_rows_near(right, layer(*map(exact, (*qkv, table, good))))
    out = fused(*qkv, table, bad)
    rows = list(range(70, N)) if name in BY_KEY else [70]
    assert nan_rows(out) == rows
    assert_rows_near(out[:, :, :70], right[:, :, :70].double())


@pytest.mark.parametrize("bad, dtype", [(-9, torch.int64), (2**32, torch.int64), (8, torch.int32)])
def test_indices_of_every_size(qkv, device, bad, dtype):
    table, (_, ids) = torch.randn(8, device=device), ids_with_a_bad_one(device, 70, bad, dtype)
    out = flex_attention(*qkv, lambda s, b, h, i, j: s + table[ids[i]])
    assert nan_rows(out) == [70]


@pytest.mark.parametrize("name", ["bias", "mask", "sigmoid", "factor", "values", "epilogue"])
def test_gradients_show_it_too(qkv, device, name):
    q, k, v = (x.requires_grad_() for x in qkv)
    table = torch.randn(8, 32, device=device)
    out = fuse((BY_KEY | BY_QUERY)[name])(q, k, v, table, ids_with_a_bad_one(device)[1])
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    assert nan_rows(dq) == nan_rows(out)
    assert dk[:, :, 70].isnan().all() and not dv[:, :, 70].isfinite().any()


HIDDEN = {
    "filled": lambda q, k, v, t, n, ok: (
        (q @ k.mT / 6 + t[n, 0]).where(ok, -math.inf).softmax(-1).to(v.dtype) @ v
    ),
    "added": lambda q, k, v, t, n, ok: (
        (q @ k.mT / 6 + t[n, 0] + ok.float().log()).softmax(-1).to(v.dtype) @ v
    ),
    "and": lambda q, k, v, t, n, ok: (
        (q @ k.mT / 6).where(ok & (t[n, 0] < 1), -math.inf).softmax(-1).to(v.dtype) @ v
    ),
    "untaken": lambda q, k, v, t, n, ok: softmax(q @ k.mT / 6 + t[n, 0].where(ok, 1), v),
    "rows": lambda q, k, v, t, n, ok: (
        (q @ (k * t[n]).to(q.dtype).mT / 6).where(ok, -math.inf).softmax(-1).to(v.dtype)
        @ (v + t[n]).to(v.dtype)
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_index_that_only_hidden_scores_use(qkv, device, name):
    layer, table = HIDDEN[name], torch.randn(8, 32, device=device)
    good, bad = ids_with_a_bad_one(device)
    ok = places(qkv[0]) != 70
    if name == "added":  # a mask of floats, whose contents the compiler can't see
        ok, layer = (
            ok.float().log(),
            lambda q, k, v, t, n, m: (q @ k.mT / 6 + t[n, 0] + m).softmax(-1).to(v.dtype) @ v,
        )
    leaves = [x.requires_grad_() for x in (*qkv, table)]
    results = []
    for ids in good, bad:
        out = fuse(layer)(*leaves, ids, ok)
        results.append([out, *torch.autograd.grad(out.float().square().sum(), leaves)])
    assert_rows_near(results[0][0], layer(*map(exact, (*leaves, good, ok))))
    for want, got in zip(*results, strict=True):
        torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)


def test_a_checked_mask_keeps_its_bounds_and_spares_sound_tiles(cpu_qkv, build_dir, tmp_path):
    path, ids = tmp_path / "layer.mlir", torch.zeros(40, dtype=torch.int32)

    def layer(q, k, v, flags, ids):
        visible = (places(k) <= places(q)[:, None]) & flags[ids[:, None], ids]
        s = (q @ k.mT * 0.25).masked_fill(~visible, -math.inf)
        e = (s - s.amax(-1, keepdim=True)).exp()
        return (e / e.sum(-1, keepdim=True)) @ v

    fuse(layer).save(path, *cpu_qkv, torch.ones(4, 4, dtype=torch.bool), ids)
    command = [build_dir / "bin" / "attnc", "emit", path, "--gpu", "h100"]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"__launch_bounds__", code)) == 1
    assert "isVisited" in code and "keepBefore(scores" in code
    assert re.search(r"else \{\s+const auto \w+ = map<[^(]+\(\[&\]\(float x\) \{\s+return x;", code)


def test_flash_requests_of_lengths_that_only_the_device_knows(device):
    q, k, v = (randn(device, 2, n, 2, 32) for n in (1, 64, 64))
    table = torch.randn(40, device=device)
    mods = {"score_mod": lambda s, b, h, i, j: s + table[j]}

    def run(*lengths, **options):
        seqlens = torch.tensor(lengths, dtype=torch.int32, device=device)
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=seqlens, **mods, **options)

    assert run(40, 7, check=True).isfinite().all()
    assert run(7, 41).isnan().flatten(1).any(1).tolist() == [False, True]
    with pytest.raises(
        attnc.InvalidArgumentError, match=r"\d+: getitem: .* of table, .* at \[1, 0"
    ):
        run(7, 41, check=True)


def test_check_blames_the_right_table_and_only_a_table(device):
    q, k, v = (randn(device, 50, 2, 32) for _ in "qkv")
    starts = torch.tensor([0, 20, 50], dtype=torch.int32, device=device)
    bias, keep = torch.randn(30, device=device), torch.ones(30, dtype=torch.bool, device=device)

    def run(keep, **options):
        mods = {
            "score_mod": lambda s, b, h, i, j: s + bias[j],
            "mask_mod": lambda b, h, i, j: keep[i],
        }
        return flash_attn_varlen_func(q, k, v, starts, starts, 30, 30, **mods, **options)

    assert run(keep[:28]).isnan().flatten(1).any(1).nonzero().flatten().tolist() == [48, 49]
    with pytest.raises(attnc.InvalidArgumentError, match=r"beyond dimension 0 of keep, .* at \[48"):
        run(keep[:28], check=True)
    q[3] = math.nan
    assert run(keep, check=True)[3].isnan().all()


def test_the_switch_that_checks_every_call(cpu_qkv, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_CHECKS", True)
    table, ids = torch.randn(8), torch.arange(40) // 5

    def run():
        return flex_attention(*cpu_qkv, lambda s, b, h, i, j: s + table[ids[i]])

    assert run().isfinite().all()
    ids[9] = 8
    with pytest.raises(attnc.InvalidArgumentError, match=r"of table, .* at \[0, 0, 9, 0\]"):
        run()


FROM_THE_START = {
    "embedding": lambda t, n: F.embedding(n, t[:, None])[..., 0],
    "index_select": lambda t, n: t.index_select(0, n.flatten()).view(n.shape),
    "gather": lambda t, n: t.expand(len(n), -1).gather(1, n),
}


@pytest.mark.parametrize("name", FROM_THE_START)
def test_a_negative_index_where_pytorch_takes_none(qkv, name):
    table, read = torch.randn(N, device=qkv[0].device), FROM_THE_START[name]
    distances = places(qkv[0])[:, None] - places(qkv[0])

    def layer(q, k, v, n):
        return softmax(q @ k.mT / 6 + read(table, n), v)

    good = distances.clamp(min=0)
    assert_rows_near(fuse(layer)(*qkv, distances), layer(*map(exact, qkv), good))
    good[70, 3] = -1
    assert nan_rows(fuse(layer)(*qkv, good)) == [70]
    with pytest.raises(attnc.InvalidArgumentError, match="index -1 is beyond"):
        fuse(lambda q, k, v: layer(q, k, v, places(q)[:, None] - 1))(*qkv)


@pytest.mark.parametrize("rank", [0, 41])
def test_a_rank_that_no_score_has(cpu_qkv, rank):
    def layer(q, k, v):
        s = q @ k.mT
        return softmax(s.masked_fill(s < s.kthvalue(rank, keepdim=True).values, -math.inf), v)

    with pytest.raises(attnc.InvalidArgumentError, match=f"kthvalue: k is {rank}, outside"):
        fuse(layer)(*cpu_qkv)
