"""Emitted kernels of each kind, on the simulator, held to the interpreter's plain graph."""

import os
import subprocess
import zlib
from pathlib import Path

import pytest
from safetensors.torch import load_file

FAMILIES = "h100", "a100"

FORWARD = [
    "--causal --seq 300",
    "--head-dim 64 --seq 520 --kv-seq 333 --dtype f16 --lse",
    "--head-dim 72 --seq 200 --window 50,-3 --sinks",
    "--head-dim 64 --seq 500 --causal --window 127,0 --sinks --lse",
    "--head-dim 192 --v-dim 128 --seq 150 --causal --rope",
    "--head-dim 256 --seq 150 --softcap 30",
    "--head-dim 320 --seq 100",
    "--head-dim 36 --seq 300 --mask i//70==j//70 --alibi --dropout 0.1",
    "--head-dim 64 --seq 700 --scale 0.5",
    "--varlen --batch 3 --seq 200 --causal --lse",
    # So few work items that Hopper's launch makes them lower.
    "--heads 1 --head-dim 16 --seq 300 --kv-seq 1100 --block-m 128",
    "--heads 44 --head-dim 16 --seq 330 --kv-seq 1100 --block-m 256",
    "--heads 1 --head-dim 32 --varlen --batch 3 --seq 1300 --causal --block-m 128",
    "--varlen --batch 5 --seq 600 --window 100,20 --head-dim 40",
    "--page-size 16 --batch 2 --seq 150 --kv-seq 400 --causal",
    "--page-size 3 --varlen --batch 3 --seq 100 --kv-seq 200 --causal --head-dim 64",
    "--decode --page-size 16 --batch 3 --kv-seq 1500 --append --rope",
    "--decode --kv-seq 2000 --seq 3 --sinks --key-weights",
    "--page-size 64 --seq 40 --kv-seq 1500 --causal --schedule splits=8",
    "--page-size 16 --varlen --batch 4 --seq 200 --kv-seq 2000 --causal --head-dim 32 --lse",
    "--page-size 16 --varlen --batch 40 --seq 3 --kv-seq 600 --causal --head-dim 32",
    "--page-size 16 --varlen --batch 3 --seq 90 --kv-seq 1200 --causal --batch-invariant",
    "--varlen --batch 2 --seq 700 --window 600,0 --head-dim 32 --batch-invariant",
    "--decode --latent --heads 16 --kv-heads 1 --page-size 64 --batch 2 --kv-seq 300",
    "--decode --latent --heads 64 --kv-heads 1 --page-size 64 --kv-seq 300",
    *(
        f"--decode --page-size 16 --batch 2 --kv-seq 400 --append --kv-dtype {codes}"
        for codes in ("e4m3", "e5m2", "int8", "int6", "int4")
    ),
    "--page-size 16 --seq 100 --kv-seq 200 --causal --kv-dtype int8 --head-dim 64",
    "--page-size 16 --varlen --batch 2 --seq 70 --kv-seq 500 --causal --kv-dtype e4m3",
    "--page-size 8 --seq 70 --kv-seq 300 --causal --kv-dtype int6 --head-dim 192 --dtype f16",
    "--decode --latent --heads 16 --kv-seq 300 --page-size 64 --kv-dtype e4m3",
    "--decode --page-size 16 --kv-seq 400 --kv-dtype int4 --head-dim 256 --dtype f16",
    "--decode --page-size 16 --kv-seq 400 --seq 3 --kv-dtype int8 --head-dim 64 --kv-scales 32",
    "--fp8 --page-size 16 --varlen --batch 2 --seq 150 --kv-seq 400 --causal",
    "--fp8 --page-size 1 --seq 70 --kv-seq 1100 --head-dim 80 --schedule splits=3",
    "--fp8 --varlen --batch 3 --seq 170 --window 60,0 --head-dim 96",
    "--topk 150 --seq 5 --kv-seq 300 --head-dim 64 --sinks --lse",
    "--topk 200 --seq 2 --kv-seq 300 --latent --heads 64 --kv-heads 1 --page-size 64",
    "--topk 70 --seq 3 --kv-seq 90 --kv-dtype int8 --head-dim 64 --mask j%3!=1",
    "--dtype f32 --head-dim 40 --seq 150 --causal --lse",
    "--fp8 --seq 200 --kv-seq 1000",
    "--fp8 --seq 200 --causal --scale-block 64",
    "--int8-qk --seq 200 --causal --head-dim 64",
]

BACKWARD = [
    ("h100", "--head-dim 128 --causal --schedule loop=dkdvdq-warpgroup"),
    ("h100", "--head-dim 64 --dtype f16 --schedule loop=dkdvdq-warpgroup"),
    ("h100", "--head-dim 128 --softcap 30 --schedule loop=dkdvdq"),
    ("h100", "--head-dim 64 --window 70,0 --dropout 0.1 --schedule loop=dkdvdq|dkdvdq-warpgroup"),
    ("h100", "--head-dim 256 --causal"),
    ("h100", "--head-dim 32 --causal --dtype f32"),
    ("h100", "--head-dim 128 --causal --schedule loop=dkdv-split;"),
    *((gpu, "--head-dim 96 --causal --deterministic") for gpu in FAMILIES),
    *((gpu, "--head-dim 64 --schedule loop=gradient") for gpu in FAMILIES),
    *((gpu, "--head-dim 64 --varlen --batch 3 --causal") for gpu in FAMILIES),
    *((gpu, "--head-dim 32 --alibi --sinks --gradients q,slopes,sinks") for gpu in FAMILIES),
    ("h100", "--head-dim 32 --alibi --gradients slopes --deterministic"),
    *(("h100", f"--head-dim {d} --causal --schedule loop=dkdvdq-warpgroup") for d in (72, 96, 112)),
    *(
        ("h100", f"--head-dim {d} --varlen --batch 3 --window 90,0 --schedule loop={loop}")
        for d, loop in ((128, "dkdvdq-warpgroup"), (40, "dkdvdq"), (192, "dkdv-split"))
    ),
    ("h100", "--head-dim 80 --varlen --batch 4 --heads 2 --schedule storeColumns=64"),
    *((gpu, "--head-dim 64 --heads 11 --kv-heads 1 --causal") for gpu in FAMILIES),
    *(
        (gpu, f"--head-dim {flags} --schedule family=ampere,loop={loop},bandRows={rows};")
        for gpu, flags, loop, rows in (
            ("a100", "80 --causal", "dkdvdq", 16),
            ("a100", "128 --window 70,9 --dropout 0.1", "dkdvdq", 32),
            ("a100", "192 --v-dim 128 --varlen --batch 3 --causal", "dkdvdq", 16),
            ("a100", "256 --mask i//70==j//70 --deterministic", "dkdv", 16),
            ("h100", "32 --varlen --batch 3 --alibi", "dkdvdq", 32),
        )
    ),
    ("h100", "--head-dim 20 --heads 7 --kv-heads 1 --varlen --batch 2 --mask i//70==j//70"),
    # With enough heads and rows for the consumers to pre- and postprocess some.
    ("h100", "--head-dim 72 --heads 6 --seq 520 --causal --schedule loop=dkdvdq-warpgroup"),
    (
        "h100",
        "--head-dim 128 --heads 2 --batch 3 --seq 512 --window 99,0 --sinks --schedule loop=dkdvdq",
    ),
]

INDEXER = Path(__file__).parents[1] / "lit/Inputs/indexer.mlir"

# Workers that take several tiles; keys that are split; and fewer keys than are chosen.
SELECTIONS = [
    ("h100", "B=2,M=300,N=140", "blockN=32,parts=2"),
    ("h100", "B=1,M=3,N=2500", "blockM=64"),
    ("a100", "B=3,M=330,N=70", "blockN=32,stages=3"),
    ("l4", "B=1,M=2,N=2100", "blockN=16"),
    ("a100", "B=1,M=19,N=13", "blockM=32"),
]


def with_heads(flags):
    return [*([] if "--heads" in flags else ["--heads", 4, "--kv-heads", 2]), *flags.split()]


def seed_of(flags):
    return {"SIMULATOR_SEED": str(zlib.crc32(flags.encode()))}


@pytest.mark.parametrize("gpu", FAMILIES)
@pytest.mark.parametrize("flags", FORWARD)
def test_forward(attnc, gpu, flags):
    options = "--device", "cuda", "--gpu", gpu, "--check"
    assert "check passed" in attnc("run", *options, *with_heads(flags), **seed_of(flags))


@pytest.mark.parametrize(("gpu", "sizes", "schedule"), SELECTIONS)
def test_selection(attnc, gpu, sizes, schedule):
    options = "--gpu", gpu, "--size", sizes, "--schedule", schedule, "--check"
    for device in "cuda", "cpu":
        assert "check passed" in attnc(
            "run", INDEXER, "--device", device, *options, **seed_of(sizes)
        )


@pytest.mark.parametrize(("gpu", "flags"), BACKWARD)
def test_backward(attnc, tmp_path, gpu, flags):
    options = "--gpu", gpu, "--backward", "--lse", "--dump-dir", "dumps"
    length = () if "--seq" in flags else ("--seq", 200)
    attnc("emit", *options, *length, *with_heads(flags), "-o", "kernels.cu")
    [graph] = tmp_path.glob("dumps/*choose-schedule.mlir")
    attnc("run", graph, "--gpu", gpu, "--device", "cpu", "--stage", 2, "-o", "wanted")
    attnc("run", graph, "--gpu", gpu, "--device", "cuda", "-o", "got", **seed_of(flags))
    got, wanted = load_file(tmp_path / "got"), load_file(tmp_path / "wanted")
    assert wanted and got.keys() == wanted.keys()
    for name, exact in wanted.items():
        miss, size = (x.float().norm(dim=-1) for x in (got[name] - exact, exact))
        assert size.any() and (miss <= 0.02 * (size + size.median())).all(), name


@pytest.fixture(scope="module")
def random_graphs(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    variables = {"ATTNC_TEST_GRAPHS": str(folder), "ATTNC_TEST_COUNT": "8"}
    command = build_dir / "tests/bin/compiler_tests", "[graphs],[cached],[masks]"
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return sorted(folder.glob("*.mlir"))


@pytest.mark.parametrize("gpu", FAMILIES)
@pytest.mark.parametrize("number", range(24))
def test_a_random_graph(attnc, random_graphs, gpu, number):
    graph = random_graphs[number]
    options = "--inputs", graph.with_suffix(".safetensors"), "--device", "cuda", "--gpu", gpu
    assert "check passed" in attnc("run", graph, *options, "--check", "--tolerance", 0.02)
