"""A saved graph keeps what its trace assumed, and refuses sizes and scalars that break it."""

import math
import re
import subprocess

import pytest
import torch
from attention_checks import assert_rows_near, randn, random_inputs
from program_checks import attend

import attnc
from attnc.torch import fuse

TABLE, LIMIT = torch.zeros(64, 16), 20


def branching(q, k, v, gain=0.1):
    return attend(q, k, v, gain * (2 if k.shape[2] > LIMIT else 1) * (1 if gain <= 0.1 else 3))


def conditions(function, *args):
    found = re.search(r"requires \[(.*)\]", fuse(function).graph(*args))
    return re.findall(r'"([^"]*)"', found[1]) if found else []


def windowed(q, k, v, window):
    gap = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    s = q @ k.mT
    return (s.masked_fill(gap >= window, -math.inf) if window > 0 else s).softmax(-1) @ v


def when(test):
    return lambda q, k, v, *rest: attend(q, k, v, 0.5 if test(q, k, *rest) else 0.1)


def on_keys(part):
    def function(q, k, v):
        key = part(k.shape[2])
        return attend(q, k[:, :, key], v[:, :, key], 0.5 if k.shape[2] > 20 else 0.1)

    return function


def by_blocks(q, k, v):
    return attend(q, k, v, torch.arange(k.shape[2] // 8).repeat_interleave(8) / 9)


def merged(q, k, v):
    return attend(*(x.flatten(0, 1) for x in (q, k, v)))


@pytest.mark.parametrize(
    "function, numbers, expected",
    [
        (attend, (), []),
        (attend, (-0.5,), []),
        (merged, (), []),
        (branching, (), ["N > 20", "%gain <= 0.1"]),
        (windowed, (5,), ["%window > 0", "abs(%window) <= 268435456"]),
        (windowed, (0,), []),  # the graph has no such scalar
        (when(lambda q, k: q.shape[2] == k.shape[2]), (), ["M != N"]),
        (by_blocks, (), ["N % 8 == 0"]),
        (when(lambda q, k: k.shape[2] % 7 == 0), (), ["N % 7 != 0"]),
        (when(lambda q, k: k.shape[2] == q.shape[2] + 12), (), ["N == M + 12"]),
        (when(lambda q, k: q.shape[2] * k.shape[2] < 999), (), ["M * N < 999"]),
        (when(lambda q, k, x: q.shape[2] / k.shape[2] < x), (0.75,), ["M / N < 0.75"]),
        (when(lambda q, k: math.log(k.shape[2]) > 1), (), []),  # its length is fixed
        (on_keys(lambda n: slice(1, n)), (), ["N > 19"]),
        (on_keys(lambda n: slice(n // 2)), (), ["N * 2 > 20"]),
        (lambda q, k, v: attend(q + TABLE[: q.shape[2]].to(q), k, v), (), []),
    ],
)
def test_the_conditions_of_a_trace(function, numbers, expected):
    assert conditions(function, *random_inputs("cpu", 2, 3, 12, 24, 16), *numbers) == expected


def test_sizes_that_follow_from_each_other():
    def with_cache(q, k, past):
        keys = torch.cat((past, k), 2)
        return attend(q, keys, keys)

    q, k, past = (randn("cpu", 1, 2, n, 16) for n in (5, 6, 30))
    assert {"N == T2 + %past_size", "T == %past_size"} <= set(conditions(with_cache, q, k, past))


def test_the_library_refuses_what_breaks_them(device):
    q, k, v = random_inputs(device, 1, 2, 12, 24, 16)
    kernel = attnc.compile_graph(fuse(branching).graph(q, k, v), device=device)
    for keys in 21, 24:
        operands = q, k[:, :, :keys], v[:, :, :keys]
        assert_rows_near(kernel(*operands), branching(*(x.double() for x in operands)))
    with pytest.raises(attnc.InvalidArgumentError, match=r"requires N > 20, .* has N = 20"):
        kernel(q, k[:, :, :20], v[:, :, :20])
    with pytest.raises(attnc.InvalidArgumentError, match=r"%gain <= 0\.1, .* has %gain = 0\.2"):
        kernel(q, k, v, gain=0.2)


@pytest.fixture
def saved(tmp_path):
    fuse(branching).save(path := tmp_path / "graph.mlir", *random_inputs("cpu", 1, 2, 12, 24, 16))
    return path


@pytest.fixture
def command(build_dir):
    def run(*words):
        return subprocess.run([build_dir / "bin" / "attnc", *words], capture_output=True, text=True)

    return run


@pytest.mark.parametrize("stage", ["1", "3"])
def test_the_command_refuses_what_breaks_them(command, saved, stage):
    run = "run", saved, "--device", "cpu", "--stage", stage
    assert command(*run, "--size", "N=30").returncode == 0
    for flags, message in (("--size", "N=9"), "N = 9"), (("--scalar", "gain=1"), "%gain = 1"):
        result = command(*run, *flags)
        assert result.returncode != 0 and message in result.stderr


def test_the_backward_pass_a_warm_cache_and_a_bundle_keep_them(command, saved, tmp_path):
    for flags in (), (), ("--backward",):
        assert "right only where N > 20" in command("emit", saved, "--gpu", "a100", *flags).stdout
    assert command("bundle", saved, "--gpu", "a100", "-o", tmp_path / "b").returncode == 0
    assert b'"conditions":["N > 20","%gain <= 0.1"]' in (tmp_path / "b").read_bytes()


def test_numbered_scalars_keep_their_names_in_the_backward_pass(command, tmp_path):
    def function(q, k, v, gains):
        return attend(q, k, v, gains[0] * gains[1] * (gains[2] if gains[2] > 2 else 1))

    qkv = random_inputs("cpu", 1, 2, 12, 24, 16)
    fuse(function).save(path := tmp_path / "graph.mlir", *qkv, (0.1, 0.2, 3.0))
    text = command("emit", path, "--gpu", "a100", "--backward").stdout
    assert "scalar gains_3: f32, usually 3\n" in text and "where %gains_3 > 2" in text


@pytest.mark.parametrize(
    "condition, message",
    [
        ("X > 1", "no size 'X'"),
        ("%N > 1", "no scalar 'N'"),
        ("N", "expected one of =="),
        ("0 < N < 9", "a string of its own"),
        ("min(N) > 1", "expected ','"),
        ("(" * 99 + "N", "nests too deeply"),
    ],
)
def test_a_condition_that_is_wrong(command, saved, condition, message):
    saved.write_text(saved.read_text().replace("N > 20", condition))
    result = command("run", saved, "--device", "cpu")
    assert re.search(rf"graph\.mlir:1:1: error: .*{message}", result.stderr)
