"""`attnc emit`: targets, formats, schedules, and graph files good and bad."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ARCHITECTURES = {
    "a100": "sm_80",
    "a10": "sm_86",
    "rtx3090": "sm_86",
    "l4": "sm_89",
    "l40s": "sm_89",
    "rtx4090": "sm_89",
    "h100": "sm_90a",
    "h200": "sm_90a",
    "b200": "sm_100",
    "rtx5090": "sm_120",
}
H100 = ("emit", "--gpu", "h100")


@pytest.mark.parametrize(("gpu", "architecture"), ARCHITECTURES.items())
def test_every_gpu(cli, gpu, architecture):
    assert re.search(rf"^{gpu} +{architecture} ", cli("gpus").stdout, re.MULTILINE)
    ptx = cli("emit", "--gpu", gpu, "--head-dim", 64, "--causal", "--format", "ptx").stdout
    assert f".target {architecture}" in ptx
    hopper = architecture == "sm_90a"
    assert ("wgmma" in ptx) == ("cp.async.bulk.tensor" in ptx) == hopper
    assert hopper or "mma.sync" in ptx


@pytest.mark.parametrize("name", ["H100", "sm_90", "sm_90a", "NVIDIA H100"])
def test_gpu_spellings(cli, name):
    assert cli("emit", "--gpu", name).stdout == cli(*H100).stdout


@pytest.mark.parametrize(
    ("name", "says"), [("h1000", "unknown GPU"), ("v100", "too old"), ("sm_75", "too old")]
)
def test_bad_gpus(cli, name, says):
    cli.refuses("emit", "--gpu", name, says=[says, "a100, a10"])


def test_auto_without_a_gpu(cli, no_gpu, monkeypatch):
    cli.refuses("emit", says="--gpu h100")
    monkeypatch.setenv("ATTNC_GPU", "l4")
    assert cli("emit", "--gpu", "auto").stdout == cli("emit", "--gpu", "l4").stdout


@pytest.mark.gpu
def test_auto_with_a_gpu(cli):
    architecture = re.search(r"\((sm_\d+)", cli("doctor").stdout)[1]
    assert f".target {architecture}" in cli("emit", "--format", "ptx").stdout


def test_cubin(cli):
    cli(*H100, "--format", "cubin", "-o", "k.cubin")
    assert Path("k.cubin").read_bytes().startswith(b"\x7fELF")
    assert cli(*H100, "--format", "cubin", text=False).stdout == Path("k.cubin").read_bytes()


def test_cuda_needs_no_nvrtc(cli, no_nvrtc):
    cuda = cli(*H100).stdout
    assert "__global__" in cuda
    assert "launch" in re.match(r"(//.*\n)+", cuda)[0].lower()
    cli.refuses(*H100, "--format", "ptx", "-o", "k.ptx", says="NVRTC.*install")
    assert not Path("k.ptx").exists()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_cuda_compiles_on_its_own(cli, gpu):
    cli("emit", "--gpu", gpu, "--causal", "--lse", "--kv-heads", 4, "-o", "k.cu")
    flags = ["-std=c++17", f"-arch={ARCHITECTURES[gpu]}", "-cubin"]
    subprocess.run(["nvcc", *flags, "k.cu", "-o", "k.cubin"], check=True)
    assert Path("k.cubin").read_bytes().startswith(b"\x7fELF")


def test_block_flags_are_schedule_fields(cli):
    cuda = cli(*H100, "--block-m", 128, "--block-n", 64, "--stages", 3).stdout
    assert cuda != cli(*H100).stdout
    assert (
        cuda == cli(*H100, "--schedule", "blockM=128, blockN=64", "--schedule", "stages=3").stdout
    )
    assert cuda == cli(*H100, "--schedule", "stages=3,blockM=128", "--block-n", 64).stdout


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--head-dim 256 --block-n 128 --stages 4", ["shared memory", "99 KiB"]),
        ("--block-m 100", "100"),
        ("--block-n 7", "7"),
        ("--stages 0", "--stages is '0'"),
        ("--stages 1000", "1000"),
        ("--schedule colour=red", "colour"),
        ("--schedule blockM", "NAME=VALUE"),
        ("--schedule blockM=64 --block-m 128", "'blockM' is set twice"),
    ],
)
def test_schedules_that_do_not_fit(cli, line, says):
    cli.refuses("emit", "--gpu", "l4", *line.split(), "-o", "k.cu", says=says)
    assert not Path("k.cu").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_ordinary_graph_files(cli, encoding, newline):
    graph = cli("graph", "--causal").stdout
    Path("my graph.mlir").write_text("// naïve\n" + graph, encoding=encoding, newline=newline)
    assert cli(*H100, "my graph.mlir").stdout == cli(*H100, "-", input=graph).stdout


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (lambda g: "", "empty"),
        (lambda g: g[: len(g) // 2], r"g\.mlir:\d+:\d+: error"),
        (lambda g: g.replace("attn.softmax", "attn.hardmax"), r"g\.mlir:\d+:\d+: .*hardmax"),
        (lambda g: g.replace("M, 128] bf16", "M, 64] bf16"), r"g\.mlir:\d+:\d+: error"),
        (lambda g: g.replace("128", "1024"), "512"),
        (lambda g: g.replace("%s:", "\0"), "not text"),
        (lambda g: '{"hidden_size": 1}', "--model"),
        (lambda g: g + "//" + "x" * 2**20, "limit of 1 MiB"),
        (lambda g: "module {" * 50_000, "64"),
    ],
)
def test_malformed_graphs(cli, edit, says):
    Path("g.mlir").write_text(edit(cli("graph").stdout))
    cli.refuses(*H100, "g.mlir", "-o", "k.cu", says=says)
    assert not Path("k.cu").exists()


@pytest.mark.parametrize(("path", "says"), [("none", "No such file"), (".", "directory")])
def test_graphs_that_cannot_be_read(cli, path, says):
    cli.refuses(*H100, path, says=says)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("@attention", r'@"a\0A#error escaped\0A"'),
        ("@attention", r'@"a */ escaped(); /* \5C"'),
        ("@attention", "@int"),
        ("@attention", "@main"),
        ("%q", "%threadIdx"),
        ("%k", "%a.b-c$d"),
        ("%scale", "%float"),
        ("%weights", "%for"),
        ("M", "while"),
    ],
)
def test_names_stay_names(cli, old, new):
    """A name that means something in C++ gives a kernel that compiles, or is refused by place."""
    graph = re.sub(rf"(?<!\w){old}\b", lambda _: new, cli("graph", "--head-dim", 64).stdout)
    assert new in graph
    result = cli.start(*H100, "-", input=graph)
    if result.returncode != 0:
        cli.refuses(*H100, "-", input=graph, says=[r"<stdin>:\d+:\d+: error", "name"])
        return
    assert not re.search(r"^#error|escaped\(", re.sub(r"//.*", "", result.stdout), re.MULTILINE)
    assert ".entry" in cli(*H100, "-", "--format", "ptx", input=graph).stdout


def test_a_file_name_stays_out_of_the_code(cli):
    name = "a\n#error escaped\n.mlir"
    cli("graph", "-o", name)
    assert "\n#error" not in cli(*H100, name).stdout
