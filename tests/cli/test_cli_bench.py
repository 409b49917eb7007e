"""`attnc bench`, on the mock driver, whose clock the tests set, and on a GPU."""

import json
import os
import re
import struct
from pathlib import Path

import pytest

SMALL = ("--head-dim", 16, "--heads", 2)
WIDE = ("--head-dim", 16, "--heads", 66, "--seq", 1024)


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def mock_gpu(cli, build_dir, shared_cache, monkeypatch):
    """An H100 on which a kernel takes a millisecond, with an NVML that has no energy counter."""
    mock = build_dir / "tests/mock"
    if not (mock / "libnvidia-ml.so.1").exists():
        pytest.skip("needs the mock driver, which is built with the C++ tests")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(mock), prepend=os.pathsep)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(shared_cache))
    monkeypatch.setenv("MOCK_KERNEL_MICROSECONDS", "1000")


def bench(cli, *flags):
    (result,) = json.loads(cli("bench", "--json", *flags).stdout)["graphs"]
    return result


def save(path, **tensors):
    """A shape stands for zeros in bf16, and a list for itself in i32."""
    header, data = {}, b""
    for name, given in tensors.items():
        if isinstance(given, list):
            entry = {"dtype": "I32", "shape": [len(given)]}
            content = struct.pack(f"<{len(given)}i", *given)
        else:
            entry = {"dtype": "BF16", "shape": given}
            content = bytes(2 * given[0] * given[1] * given[2] * given[3])
        header[name] = entry | {"data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_without_a_gpu_it_points_to_explain(cli, no_gpu):
    cli.refuses("bench", says=["needs a GPU", "attnc explain"])


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--price-per-hour", "-1"], "negative"),
        (["--price-per-hour", "cheap"], "--price-per-hour"),
        (["--samples", "0"], "--samples"),
        (["--samples", "200k"], "give fewer"),
        (["--deterministic"], "add --backward"),
    ],
)
def test_bad_flags_are_refused(cli, flags, says):
    cli.refuses("bench", *flags, says=says)


def test_the_figures_follow_from_the_clock(cli, mock_gpu, monkeypatch):
    monkeypatch.setenv("MOCK_KERNEL_MICROSECONDS", "1000," * 49 + "3000")
    monkeypatch.setenv("MOCK_WATTS", "500")
    result = bench(cli, *WIDE, "--samples", 200, "--price-per-hour", 3.6)
    latency = result["latency"]
    assert (latency["samples"], result["kernels"]) == (200, 1)
    seconds = [latency[f"{name}_seconds"] for name in ("min", "p50", "mean", "p99")]
    assert seconds == pytest.approx([1e-3, 1e-3, 1.04e-3, 3e-3])
    flops, size = 4 * 16 * 66 * 1024**2, 4 * 66 * 1024 * 16 * 2
    assert result["tokens_per_second"] == pytest.approx(1024e3)
    assert result["teraflops"] == pytest.approx(flops / 1e9)
    assert result["gigabytes_per_second"] == pytest.approx(size / 1e6)
    assert result["shares"]["arithmetic"] == pytest.approx(flops / 1e9 / 989)
    assert result["shares"]["bandwidth"] == pytest.approx(size / 1e6 / 3350)
    assert result["cost_per_million_tokens"] == pytest.approx(1 / 1024)
    assert result["energy"]["watts"] == pytest.approx(500, rel=0.01)
    assert result["energy"]["joules_per_call"] == pytest.approx(0.52, rel=0.01)
    assert latency["misses_l2"]
    assert latency["copies"] * size >= 3 * 50 * 2**20


def test_the_text_ends_with_a_diagnosis(cli, mock_gpu):
    text = cli("bench", *SMALL, "--seq", 64).stdout
    assert "P50 1.00 ms, P99 1.00 ms" in text
    assert "64000 a second" in text
    assert re.search(r"energy +not available", text)
    assert "too few copies" in text
    assert re.search(r"Bound by imbalance\n-+\n.*To\s+try:(\n  - .*)+\n$", text, re.DOTALL)


@pytest.mark.parametrize(
    ("flags", "sees"),
    [
        (["--causal"], lambda i, j: j <= i),
        (["--causal-align", "bottom-right", "--window", "9,-1"], lambda i, j: 21 <= j - i <= 30),
        (["--window", "9,-2"], lambda i, j: -9 <= j - i <= -2),
        (["--window", "9,2", "--scalar", "window_left=4"], lambda i, j: -4 <= j - i <= 2),
        (["--chunk", 32], lambda i, j: i // 32 == j // 32),
    ],
)
def test_only_visible_pairs_and_keys_count(cli, mock_gpu, flags, sees):
    work = bench(cli, *SMALL, "--seq", 70, "--kv-seq", 100, *flags)["work"]
    keys = [j for i in range(70) for j in range(100) if sees(i, j)]
    assert work["exact"]
    assert work["flops"] == 4 * 16 * 2 * len(keys)
    assert work["bytes"] == pytest.approx(2 * (70 + len(set(keys))) * 2 * 16 * 2)


def test_a_cache_counts_up_to_each_length(cli, mock_gpu):
    cache = (3, 2, 512, 16)
    save("in", q=(3, 2, 1, 16), k=cache, v=cache, key_lengths=[512, 7, 100])
    work = bench(cli, "--decode", "--inputs", "in")["work"]
    assert (work["tokens"], work["flops"]) == (3, 4 * 16 * 2 * 619)
    assert work["bytes"] == pytest.approx(2 * (3 + 619) * 2 * 16 * 2 + 3 * 4)


def test_packed_requests_count_one_by_one(cli, mock_gpu):
    rows, starts, ends = (1, 2, 50, 16), [0, 10], [10, 40]
    offsets = {"query_starts": starts, "query_ends": ends, "key_starts": starts, "key_ends": ends}
    save("in", q=rows, k=rows, v=rows, **offsets)
    work = bench(cli, "--varlen", "--inputs", "in")["work"]
    assert (work["tokens"], work["flops"]) == (40, 4 * 16 * 2 * (10**2 + 30**2))


def test_a_file_is_counted_at_the_sizes_of_the_call(cli, mock_gpu):
    cli("graph", *SMALL, "--seq", 256, "-o", "graph.mlir")
    work = bench(cli, "graph.mlir", "--seq", 1024, "--batch", 3)["work"]
    assert (work["tokens"], work["flops"]) == (3072, 4 * 16 * 3 * 2 * 1024**2)
    assert not work["exact"]


def test_a_formula_hides_whole_tiles(cli, mock_gpu):
    work = bench(cli, *SMALL, "--seq", 2048, "--mask", "j <= i")["work"]
    assert 0.5 < work["flops"] / (4 * 16 * 2 * 2048**2) < 0.6
    assert not work["exact"]


def test_a_tiled_dump_is_refused(cli, mock_gpu):
    cli("emit", *SMALL, "--seq", 64, "--dump-dir", "dumps")
    cli.refuses("bench", max(Path("dumps").glob("*.mlir")), says="before tile-attention")


def test_a_backward_pass_is_five_products(cli, mock_gpu):
    result = bench(cli, *SMALL, "--seq", 64, "--backward")
    assert result["name"] == "attention_backward"
    assert result["work"]["flops"] == 10 * 16 * 2 * 64**2
    assert result["latency"]["p50_seconds"] == pytest.approx(result["kernels"] * 1e-3)


@pytest.mark.parametrize(
    ("bound", "microseconds", "flags"),
    [
        ("launches", 5, [*SMALL, "--seq", 64]),
        ("imbalance", 1000, [*SMALL, "--seq", 64]),
        ("bandwidth", 1000, ["--head-dim", 16, "--heads", 1056, "--seq", 64]),
        ("arithmetic", 1000, [*WIDE, "--schedule", "blockM=192,bandRows=64,queryInRegisters=1"]),
        ("shared memory", 1000, [*WIDE, "--schedule", "blockM=64,bandRows=16"]),
    ],
)
def test_each_bound_is_found(cli, mock_gpu, monkeypatch, bound, microseconds, flags):
    monkeypatch.setenv("MOCK_KERNEL_MICROSECONDS", str(microseconds))
    diagnosis = bench(cli, *flags)["diagnosis"]
    assert diagnosis["bound"] == bound
    assert diagnosis["advice"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "share", "bounds"),
    [
        (["--batch", 2, "--seq", "4k", "--causal"], "arithmetic", {"arithmetic", "shared memory"}),
        (["--batch", 16, "--decode", "--kv-seq", "2k"], "bandwidth", {"bandwidth"}),
    ],
)
def test_a_gpu_comes_near_its_peak_and_not_past_it(cli, flags, share, bounds):
    result = bench(cli, "--heads", 16, *flags)
    latency = result["latency"]
    assert 0 < latency["min_seconds"] <= latency["p50_seconds"] <= latency["p99_seconds"]
    assert latency["misses_l2"]
    assert 0.25 < result["shares"][share] < 1
    assert result["diagnosis"]["bound"] in bounds
    assert result["why_no_energy"] or 20 < result["energy"]["watts"] < 1500
