"""`attnc bundle`, and runs from a bundle on the mock driver."""

import json
import os
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[1] / "runtime/samples/format1.bundle"
SMALL = ("--head-dim", 16, "--seq", 16)
MERGE = '{"merge": {"dtype": "f16", "value_size": 8}}\n'


def rows(cli, path):
    return [line.split(None, 5) for line in cli("bundle", "--list", path).stdout.splitlines()[1:-1]]


@pytest.fixture
def mock_gpu(build_dir, monkeypatch):
    """Device 0 is an H100, and the others an L4 and a T4."""
    if not (build_dir / "tests/mock/libcuda.so.1").exists():
        pytest.skip("needs the mock driver, which is built with the C++ tests")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_dir / "tests/mock"), prepend=os.pathsep)


def test_the_same_inputs_give_the_same_bytes(cli, no_gpu, monkeypatch, tmp_path):
    Path("list").write_text(MERGE)
    cli("bundle", "--from", "list", "--gpu", "h100,l4", "--line-info", "-o", "first")
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "another"))
    monkeypatch.chdir(tmp_path)
    cli("bundle", "--from", "work/first", "--gpu", "l4", "--gpu", "h100", "--line-info", "-o", "b")
    assert Path("b").read_bytes() == Path("work/first").read_bytes()
    assert [(row[0], row[5]) for row in rows(cli, "b")] == [
        (gpu, "merge_f16_d8 of 2, with line info") for gpu in ("l4", "h100")
    ]


def test_every_length_class_is_covered_unless_one_is_given(cli):
    cli("bundle", *SMALL, "--gpu", "l4", "-o", "one")
    assert [row[5] for row in rows(cli, "one")] == ["bf16_d16 64x64"]
    cli("bundle", "--head-dim", 16, "--gpu", "l4", "-o", "all")
    classes = 64, 1024, 8192
    wanted = {f"bf16_d16 {queries}x{keys}" for queries in classes for keys in classes}
    assert {row[5] for row in rows(cli, "all")} == wanted
    cli("bundle", "--from", "one", "--all-lengths", "--gpu", "l4", "-o", "widened")
    assert {row[5] for row in rows(cli, "widened")} == wanted


def test_line_information_names_a_source_in_the_cache(cli, tmp_path):
    plain = cli("emit", "--gpu", "l4", *SMALL, "--format", "ptx").stdout
    lined = cli("emit", "--gpu", "l4", *SMALL, "--format", "ptx", "--line-info").stdout
    (source,) = (tmp_path / "cache/sources").iterdir()
    assert ".loc\t" not in plain and ".loc\t" in lined and source.name in lined
    assert source.read_text() == cli("emit", "--gpu", "l4", *SMALL).stdout
    cli("cache", "clear")
    assert not source.exists()
    cli.refuses("emit", "--gpu", "l4", "--line-info", says="add --format ptx")
    cli.refuses("run", "--device", "cpu", "--line-info", says="interpreter")


def test_a_graph_file_runs_from_its_bundle(cli, mock_gpu, monkeypatch):
    Path("g.mlir").write_text(cli("graph", *SMALL).stdout)
    cli("bundle", "g.mlir", "--gpu", "h200", "-o", "b")
    cli("cache", "clear")
    monkeypatch.setenv("ATTNC_NEVER_COMPILE", "1")
    cli.refuses("run", "g.mlir", says=["kernel 'attention' for h100", "no bundle is loaded"])
    monkeypatch.setenv("ATTNC_BUNDLE", "b")
    monkeypatch.setenv("ATTNC_NVRTC", "missing")
    assert "on NVIDIA H100" in cli("run", "g.mlir").stdout


def test_a_bundle_for_another_gpu_is_refused(cli, mock_gpu, monkeypatch):
    Path("list").write_text(MERGE)
    cli("bundle", "--from", "list", "--gpu", "a100", "-o", "b")
    monkeypatch.setenv("ATTNC_BUNDLE", "b")
    cli.refuses("run", says=[r"b is for a100 \(sm_80\)", r"GPU is h100 \(sm_90\)", "--gpu h100"])


def test_the_line_in_a_miss_adds_the_kernel(cli, mock_gpu, monkeypatch):
    monkeypatch.setenv("ATTNC_NEVER_COMPILE", "1")
    monkeypatch.setenv("ATTNC_RECORD", "list")
    message = cli.refuses("run", *SMALL, says="bf16_d16 64x64").stderr
    assert json.loads(message.splitlines()[-1]) == json.loads(Path("list").read_text())
    cli("bundle", "--from", "list", "--gpu", "h100", "-o", "b")
    cli("cache", "clear")
    monkeypatch.setenv("ATTNC_BUNDLE", "b")
    assert "on NVIDIA H100" in cli("run", "--head-dim", 16, "--seq", 50).stdout


def test_the_first_formats_sample_is_listed_whole(cli, no_nvrtc):
    assert [row[5] for row in rows(cli, SAMPLE)] == [
        "bf16_d64_causal_lse 8192x8192",
        "bf16_d64_causal_lse 8192x8192 backward for q,k,v",
        "bf16_d64_g4_causal_paged 1x8192 bottom-right",
        "merge_bf16_d64 of 2",
    ]


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:-1] + b"!", "altered: its checksum"),
        (lambda data: data[:8] + b"\7" + data[9:], "format 7, which is newer .* update attnc"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends were converted"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: MERGE.encode(), "not a bundle"),
    ],
)
def test_damage_is_refused_with_its_reason(cli, damage, says):
    Path("b").write_bytes(damage(SAMPLE.read_bytes()))
    cli.refuses("bundle", "--list", "b", says=says)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('{"attention": {"head_sise": 8}}', "'head_sise' is no field"),
        ('{"attention": {"head_size": "8"}}', "not a whole number"),
        ('{"attention": {"head_size": 0}}', "head size is 0"),
        ('{"attention": {"causal": "yes"}}', "'causal' is \"yes\""),
        ('{"attention": {}, "merge": {}}', "just one of"),
        ('{"attention": {"head', "not valid JSON"),
        ('{"text": "nonsense"}', "in the kernel 'graph'"),
    ],
)
def test_a_wrong_request_is_refused_with_its_line(cli, line, says):
    Path("list").write_text(f"\n{line}\n")
    cli.refuses("bundle", "--from", "list", "--gpu", "l4", "-o", "b", says=["list:2", says])
    assert not Path("b").exists()


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--gpu", "l4"], "add -o FILE"),
        (["-o", "b"], "add --gpu NAME"),
        (["-o", "b", "--gpu", "l4,h1000"], "unknown GPU 'h1000'"),
        (["-o", "b", "--deterministic"], "add --backward"),
        (["-o", "b", "--from", SAMPLE, "--backward"], "their own backward passes"),
        (["--list", SAMPLE, "--gpu", "l4"], "no other flags"),
        (["--list", "."], "not a file"),
        (["--list", "missing"], "No such file"),
    ],
)
def test_wrong_flags_are_refused(cli, no_gpu, flags, says):
    cli.refuses("bundle", *flags, says=says)
