"""`attnc run` on random inputs: devices, stages, sizes and --check."""

import re
from pathlib import Path

import pytest

SMALL = ["--heads", 4, "--kv-heads", 2, "--seq", 150, "--kv-seq", 333, "--head-dim", 40]


def errors(report, name):
    found = re.search(rf"{name}: .*relative error (\S+), worst row (\S+)", report)
    return float(found[1]), float(found[2])


def test_defaults_without_a_gpu(cli, no_gpu):
    report = cli("run", "--check").stdout
    assert "interpreter at stage 4, scheduled for h100" in report
    whole, row = errors(report, "out")
    assert 0 < whole <= row < 1e-2


@pytest.mark.gpu
def test_defaults_with_a_gpu(cli):
    report = cli("run", "--check").stdout
    assert "interpreter" not in report
    assert "check passed" in report


@pytest.mark.parametrize("stage", [1, 2, 3, 4])
def test_each_stage(cli, stage):
    report = cli("run", *SMALL, "--causal", "--lse", "--stage", stage, "--check").stdout
    assert f"interpreter at stage {stage}" in report
    assert errors(report, "out")[0] < 5e-3
    assert errors(report, "lse")[0] < 1e-3


@pytest.mark.parametrize("gpu", ["auto", "a100", "l4"])
@pytest.mark.parametrize(
    "flags",
    ["--dtype f16 --v-dim 24 --lse", "--causal-align bottom-right --batch 2", "--scale -0.3"],
)
def test_check_passes(cli, device, gpu, flags):
    result = cli("run", *SMALL, *flags.split(), "--device", device, "--gpu", gpu, "--check")
    assert "check passed" in result.stdout


def test_rows_with_no_key(cli, device):
    flags = ["--seq", 90, "--kv-seq", 20, "--causal-align", "bottom-right", "--lse"]
    assert "check passed" in cli("run", *flags, "--device", device, "--check").stdout


def test_rows_that_cancel_are_not_held_against_the_kernel(cli):
    flags = ["--head-dim", 8, "--v-dim", 1, "--seq", 2000, "--dtype", "f16", "--causal"]
    assert "check passed" in cli("run", *flags, "--device", "cpu", "--check").stdout


def test_check_fails_beyond_the_tolerance(cli):
    result = cli.start("run", *SMALL, "--check", "--tolerance", "1e-6")
    assert result.returncode == 3
    assert "check FAILED" in result.stdout


def test_check_finds_one_wrong_row(cli):
    """The reference hides one key more in one row, which the error of the whole barely shows."""
    graph = cli("graph", "--heads", 1, "--seq", 1000, "--head-dim", 16, "--causal").stdout
    Path("g.mlir").write_text(graph)
    Path("other.mlir").write_text(
        re.sub(
            r"(%\w+) = arith.cmpi sle, %j, %i : i32",
            r"""%row = arith.constant 900 : i32
            %less = arith.constant 800 : i32
            %special = arith.cmpi eq, %i, %row : i32
            %last = arith.select %special, %less, %i : i32
            \1 = arith.cmpi sle, %j, %last : i32""",
            graph,
        )
    )
    result = cli.start("run", "g.mlir", "--check", "--reference", "other.mlir", "--tolerance", 0.02)
    assert result.returncode == 3
    assert errors(result.stdout, "out")[0] < 0.02
    assert "at [0, 0, 900]" in result.stdout


def test_the_seed_decides_the_inputs(cli):
    def result(*flags):
        return cli("run", "--seq", 16, "-o", "-", *flags, text=False).stdout

    assert result() == result("--seed", 0) != result("--seed", 1)


@pytest.mark.parametrize(
    ("flags", "q", "k"),
    [
        ("", "1, 4, 150", "1, 2, 333"),
        ("--seq 9", "1, 4, 9", "1, 2, 9"),
        ("--batch 2 --heads 6 --kv-seq 7", "2, 6, 150", "2, 3, 7"),
        ("--size M=5,N=6 --size H=1", "1, 2, 5", "1, 1, 6"),
    ],
)
def test_sizes_of_a_graph_file(cli, flags, q, k):
    report = cli("run", "-", *flags.split(), input=cli("graph", *SMALL).stdout).stdout
    assert f"q: [{q}, 40]" in report
    assert f"k: [{k}, 40]" in report


def test_a_graph_with_no_hints(cli):
    graph = re.sub(r"hints \{.*?\}", "", cli("graph", *SMALL).stdout)
    cli.refuses("run", "-", input=graph, says="no hint.*--size B=")
    report = cli("run", "-", "--batch", 1, "--heads", 2, "--seq", 8, input=graph).stdout
    assert "out: [1, 2, 8, 40]" in report


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--heads 3", "multiple of 2"),
        ("--heads 4 --kv-heads 4", "--kv-heads makes the graph's H 4, but --heads makes it 2"),
        ("--size X=1", "no size 'X'; it has B, H, M, N"),
        ("--scalar cap=1", "no scalar 'cap'; it has scale"),
        ("--scalar scale=1 --scale 2", "twice"),
        ("--scale -1", "positive"),
        ("--head-dim 64", "--head-dim can't be used with a graph file"),
        ("--stage 5", "1, 2, 3, 4"),
        ("--stage 2 --block-n 64", "no blocks"),
        ("--stage 2 --device cuda", "--stage is for the interpreter"),
        ("--gpu v100", "too old"),
        ("--seed -1", "--seed"),
        ("--seq 100k --device cpu", "interpreter's limit.*lower --seq"),
        ("--seq 100k --check", "interpreter's limit"),
        ("--seq 500000000 --batch 500000000", "of memory.*lower --seq"),
    ],
)
def test_refusals(cli, flags, says):
    graph = cli("graph", *SMALL).stdout
    cli.refuses("run", "-", *flags.split(), "-o", "out", input=graph, says=says)
    assert not Path("out").exists()


def test_cuda_without_a_gpu(cli, no_gpu):
    cli.refuses("run", "--device", "cuda", says="driver|GPU")
