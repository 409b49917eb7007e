"""The variants' flags, against float64."""

import math
from pathlib import Path

import pytest
import torch
from variant_math import assert_matches, attention, inputs, run

SHIFT = 290 - 150
BOTTOM_RIGHT = "--causal-align bottom-right"
SLOPES = torch.tensor([0.5, 0.01, 0.0, 0.1, 1.0, 0.03])
SINKS = torch.tensor([-2.0, 0.0, 3.0, 6.0, -50.0, 8.0])

MASKS = {
    "--window 40,7": lambda b, h, i, j: (i - 40 <= j) & (j <= i + 7),
    "--window 0,0": lambda b, h, i, j: j == i,
    "--window -1,9": lambda b, h, i, j: j <= i + 9,
    "--window 9,-1": lambda b, h, i, j: j >= i - 9,
    "--window -1,-1": lambda b, h, i, j: j >= 0,
    "--window 40,7 --causal": lambda b, h, i, j: (i - 40 <= j) & (j <= i),
    f"--window 40,-1 {BOTTOM_RIGHT}": lambda b, h, i, j: (i + SHIFT - 40 <= j) & (j <= i + SHIFT),
    f"--window 5,5 --no-causal {BOTTOM_RIGHT}": lambda b, h, i, j: (i + SHIFT - j).abs() <= 5,
    "--window 5,5 --scalar window_left=-1,window_right=70": lambda b, h, i, j: j <= i + 70,
    "--chunk 48": lambda b, h, i, j: i // 48 == j // 48,
    f"--chunk 100 {BOTTOM_RIGHT}": lambda b, h, i, j: (
        ((i + SHIFT) // 100 == j // 100) & (j <= i + SHIFT)
    ),
}


@pytest.mark.parametrize("flags", MASKS)
def test_windows_and_chunks(cli, device, flags):
    tensors = inputs()
    result = run(cli, tensors, *flags.split(), "--lse", "--device", device)
    assert_matches(result, attention(**tensors, mask=MASKS[flags]))


@pytest.mark.parametrize("flags", ["--softcap 2", "--softcap 50 --scalar softcap=2"])
def test_soft_cap(cli, device, flags):
    tensors = inputs()
    result = run(cli, tensors, *flags.split(), "--lse", "--device", device)
    assert_matches(result, attention(**tensors, score=lambda s, *_: 2 * (s / 2).tanh()))


@pytest.mark.parametrize(("flags", "shift"), [("", 0), ("--causal", 0), (BOTTOM_RIGHT, SHIFT)])
def test_alibi(cli, device, flags, shift):
    flags = flags.split()
    result = run(cli, inputs(slopes=SLOPES), "--alibi", *flags, "--lse", "--device", device)
    wanted = attention(
        **inputs(),
        score=lambda s, b, h, i, j: s - SLOPES[h] * (i + shift - j).abs(),
        mask=(lambda b, h, i, j: j <= i + shift) if flags else None,
    )
    assert_matches(result, wanted)


@pytest.mark.parametrize("lse", [[], ["--lse"]])
def test_sinks_with_rows_that_see_no_key(cli, device, lse):
    tensors = inputs(queries=290, keys=150, sinks=SINKS.bfloat16())
    result = run(cli, tensors, "--sinks", *BOTTOM_RIGHT.split(), *lse, "--device", device)
    assert_matches(result, attention(**tensors, mask=lambda b, h, i, j: j <= i - SHIFT))


def rotated(x, angles, interleaved, start=0):
    """By complex multiplication."""
    size = 2 * angles.shape[1]
    first, second = (
        (slice(0, size, 2), slice(1, size, 2))
        if interleaved
        else (slice(0, size // 2), slice(size // 2, size))
    )
    x = x.double()
    turned = (
        torch.complex(x[..., first], x[..., second]) * (1j * angles[start:][: x.shape[2]]).exp()
    )
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def angle_tables(size):
    angles = torch.rand(300, size // 2, dtype=torch.float64) * 2 * math.pi
    return angles, {"cos": angles.cos().float(), "sin": angles.sin().float()}


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("--rope", 32),
        ("--rope=interleaved", 32),
        ("--rope-dim 8", 8),
        ("--rope interleaved --rope-dim 18", 18),
    ],
)
def test_rotary_embedding(cli, device, flags, size):
    angles, tables = angle_tables(size)
    q, k, v = inputs().values()
    result = run(cli, inputs(**tables), *flags.split(), "--device", device)
    q, k = (rotated(x, angles, "interleaved" in flags) for x in (q, k))
    assert_matches(result, attention(q, k, v))


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_all_at_once(cli, device, gpu):
    angles, tables = angle_tables(16)
    q, k, v = inputs().values()
    flags = f"--rope-dim 16 --softcap 3 --alibi --sinks --window 99,-1 {BOTTOM_RIGHT} --lse".split()
    flags += ["--score", "s * (1 + b)", "--mask", "j % 3 != h % 3", "--device", device]
    flags += ["--gpu", gpu] if device == "cpu" or gpu == "a100" else []
    result = run(cli, inputs(slopes=SLOPES, sinks=SINKS, **tables), *flags)
    wanted = attention(
        rotated(q, angles, False, start=SHIFT),
        rotated(k, angles, False),
        v,
        score=lambda s, b, h, i, j: (3 * (s / 3).tanh() - SLOPES[h] * (i + SHIFT - j)) * (1 + b),
        mask=lambda b, h, i, j: (i + SHIFT - 99 <= j) & (j <= i + SHIFT) & (j % 3 != h % 3),
        sinks=SINKS,
    )
    assert_matches(result, wanted)


def test_tables_left_out_take_their_usual_values(cli):
    q, k, v = inputs().values()
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3])
    angles = torch.arange(290.0).double()[:, None] / 10000 ** (torch.arange(0, 32, 2) / 32)
    q, k = (rotated(x, angles, False) for x in (q, k))
    wanted = attention(q, k, v, score=lambda s, b, h, i, j: s - slopes[h] * (i - j).abs())
    assert_matches(run(cli, inputs(), "--alibi", "--rope"), wanted)


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_variants_compile(cli, gpu):
    flags = "--rope --softcap 30 --alibi --sinks --window 1k,0 --lse --kv-heads 4"
    assert "tanh" in cli("emit", *flags.split(), "--gpu", gpu, "--format", "ptx").stdout


def test_a_saved_graph_runs_at_a_new_length(cli):
    graph = cli("graph", "--rope", "--alibi", "--sinks", "--heads", 2, "--head-dim", 16).stdout
    report = cli("run", "-", "--seq", 70, "--kv-seq", 90, "--check", input=graph).stdout
    assert "cos: [90, 8] f32" in report
    assert "check passed" in report


TABLES = """
attn.graph @tables(%q: [B, H, M, 32] f16, %k: [B, H, N, 32] f16, %v: [B, H, N, 32] f16,
    %document: [T] i64, %kept: [B, N] i1, %prefix: [B] i32) hints {B = 2, H = 2, M = 90, N = 90} {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 32] f16, [B, H, N, 32] f16
  %masked = attn.mask %s : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %mine = attn.lookup %document[%i] : [T] i64
    %theirs = attn.lookup %document[%j] : [T] i64
    %same = arith.cmpi eq, %mine, %theirs : i64
    %keep = attn.lookup %kept[%b, %j] : [B, N] i1
    %length = attn.lookup %prefix[%b] : [B] i32
    %early = arith.cmpi slt, %j, %length : i32
    %both = arith.andi %same, %keep : i1
    %visible = arith.ori %both, %early : i1
    attn.yield %visible : i1
  }
  %p = attn.softmax %masked : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 32] f16
  %out = attn.cast %o : [B, H, M, 32] f32 to f16
  attn.return %out : [B, H, M, 32] f16
}
"""


def test_tables_of_booleans_and_integers(cli, device):
    Path("tables.mlir").write_text(TABLES)
    report = cli("run", "tables.mlir", "--check", "--device", device).stdout
    assert "document: [90] i64" in report
    assert "check passed" in report

    document, kept = torch.arange(290) // 70 << 33, torch.rand(2, 290) < 0.7
    prefix = torch.tensor([0, 9], dtype=torch.int32)
    tensors = inputs(heads=2, document=document, kept=kept, prefix=prefix)
    wanted = attention(
        **inputs(heads=2),
        scale=1,
        mask=lambda b, h, i, j: (document[i] == document[j]) & kept[b, j] | (j < prefix[b]),
    )
    assert_matches(run(cli, tensors, "tables.mlir", "--device", device), wanted)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--window 1024", "as in --window 1023,0"),
        ("--window 1,2,3", "as in --window"),
        ("--window 4,--2", "or -1 for all"),
        ("--softcap -1", "above 0"),
        ("--softcap nan", "finite"),
        ("--chunk 0", "from 1"),
        ("--rope=neox", "half, interleaved"),
        ("--rope-dim 7", "must be even"),
        ("--rope-dim 256", "head size of 128"),
        ("--layer 0", "add --model"),
        ("g.mlir --window 1,1 --sinks", "--window, --sinks can't be used with a graph file"),
    ],
)
def test_wrong_flags(cli, flags, says):
    cli.refuses("emit", "--gpu", "h100", *flags.split(), says=says)


def test_wrong_tables(cli):
    short = {name: table[:200].clone() for name, table in angle_tables(32)[1].items()}
    run(cli, inputs(**short, slopes=SLOPES[:4].clone()))
    command = ("run", "--inputs", "in.safetensors")
    cli.refuses(*command, "--rope", says="200 rows, and there are 290 positions")
    cli.refuses(*command, "--alibi", says=r"'slopes' is \[4\]")
    cli.refuses(*command, "--sinks", says="no tensor named 'sinks'")
