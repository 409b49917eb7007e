"""Caches, pages, packed requests and number formats on the command line."""

import json
import re
from pathlib import Path

import pytest
import torch
from variant_math import assert_matches, attention, run, safetensors

SMALL = "--batch", 3, "--heads", 4, "--head-dim", 64
LENGTHS, PAGE = [37, 5, 20], 8


@pytest.mark.parametrize(
    "flags",
    [
        "--decode --kv-heads 2",
        "--decode --seq 4 --page-size 16 --kv-dtype fp8 --sinks --window 40,-1 --lse",
        "--decode --page-size 1 --kv-seq 70 --kv-dtype e5m2 --kv-scales head --append",
        "--decode --page-size 7 --kv-dtype int8 --append --key-weights --dtype f16",
        "--decode --kv-dtype int6 --alibi --softcap 5 --batch-invariant",
        "--decode --page-size 16 --kv-dtype int4 --append --kv-heads 1 --rope",
        "--decode --page-size 32 --latent --v-dim 32 --append",
        "--varlen --seq 150 --causal --rope --lse --key-weights",
        "--varlen --seq 40 --kv-seq 90 --mask j%3!=1 --kv-dtype int8 --kv-scales 16",
        "--varlen --seq 70 --kv-seq 200 --page-size 16 --append --causal --lse",
    ],
)
def test_random_requests_pass_the_check(cli, device, flags):
    report = cli("run", "--check", "--device", device, *SMALL, *flags.split()).stdout
    error = float(re.search(r"out: .* relative error (\S+),", report)[1])
    assert "check passed" in report and 0 < error < 5e-3
    assert ("updated k:" in report) == ("--append" in flags)


def test_random_requests_differ_in_length_and_own_their_pages(cli):
    flags = "--decode --page-size 4 --kv-seq 50 --batch 8 --head-dim 16 --heads 1"
    cli("run", *flags.split(), "--key-weights", "-o", "out.safetensors")
    weights = safetensors.load_file("out.safetensors")["key_weights"][:, 0]
    lengths = (weights > 0).sum(1).tolist()
    assert lengths[0] == max(lengths) == 50 and len(set(lengths)) > 3
    assert [len(row[row > 0].unique()) for row in weights] == lengths  # no page comes twice


def paged_inputs(queries=2):
    """The tensors for a file, with NaN in unused slots, and the keys and values without pages."""
    torch.manual_seed(0)
    table = torch.randperm(15).view(3, 5)
    dense = {name: torch.randn(3, 2, 5 * PAGE, 32).half() for name in "kv"}
    unused = (torch.arange(5 * PAGE) >= torch.tensor(LENGTHS)[:, None])[:, None, :, None]
    tensors = {
        "q": torch.randn(3, 4, queries, 32).half(),
        "key_lengths": torch.tensor(LENGTHS).int(),
        "page_table": table.int(),
    }
    for name, rows in dense.items():
        pages = rows.masked_fill(unused, torch.nan).unflatten(2, (5, PAGE)).transpose(1, 2)
        tensors[name] = pages.flatten(0, 1)[table.flatten().argsort()].contiguous()
    return tensors, dense


def assert_decodes(out, q, k, v, lengths):
    for b, n in enumerate(lengths):
        keys = (x[b, None, :, :n] for x in (k, v))
        wanted = attention(q[b, None], *keys, mask=lambda b, h, i, j: j <= i + j.max() - i.max())
        assert_matches({"out": out[b, None]}, wanted)


def test_appending_writes_the_updated_cache(cli, device):
    tensors, dense = paged_inputs()
    new = {name: torch.randn(3, 2, 2, 32).half() for name in "kv"}
    tensors |= {f"{name}_new": rows for name, rows in new.items()}
    flags = "--decode", "--append", "--page-size", PAGE, "--check", "--device", device
    result = run(cli, tensors, *flags)
    for name in "kv":
        for b, n in enumerate(LENGTHS):
            dense[name][b, :, n : n + 2] = new[name][b]
            for t in range(2):
                page = tensors["page_table"][b, (n + t) // PAGE]
                tensors[name][page, :, (n + t) % PAGE] = new[name][b, :, t]
        torch.testing.assert_close(result[name], tensors[name], atol=0, rtol=0, equal_nan=True)
    assert_decodes(result["out"], tensors["q"], dense["k"], dense["v"], [n + 2 for n in LENGTHS])


@pytest.mark.parametrize(
    ("codes", "by"), [("e4m3", "head"), ("e5m2", "token"), ("int8", 16), ("int6", 16), ("int4", 32)]
)
def test_a_file_gives_the_format(cli, device, codes, by):
    from attnc.torch import dequantize_cache, quantize_cache

    paged, dense = paged_inputs()
    tensors = {name: paged[name] for name in ("q", "key_lengths")}
    for name, rows in dense.items():
        stored, scales = quantize_cache(rows.transpose(1, 2), codes, by)
        dense[name] = dequantize_cache(stored, codes, scales).transpose(1, 2)
        scales = scales.expand(3, 2) if by == "head" else scales.transpose(1, 2)
        tensors |= {name: stored.transpose(1, 2), f"{name}_scales": scales}
    result = run(
        cli, {n: x.contiguous() for n, x in tensors.items()}, "--decode", "--device", device
    )
    assert_decodes(result["out"], tensors["q"], dense["k"], dense["v"], LENGTHS)


def test_packed_rows_of_no_request_are_zero(cli, device):
    q, k, v = (torch.randn(1, 2, 50, 32).half() for _ in range(3))
    starts, ends = torch.tensor([[0, 30], [25, 47]]).int()
    offsets = {
        f"{x}_{n}": t.clone()
        for x in ("query", "key")
        for n, t in (("starts", starts), ("ends", ends))
    }
    flags = "--varlen", "--causal", "--check", "--device", device
    out = run(cli, {"q": q, "k": k, "v": v} | offsets, *flags)["out"]
    for start, end in zip(starts, ends, strict=True):
        assert_decodes(*(x[:, :, start:end] for x in (out, q, k, v)), [end - start])
    assert not out[:, :, 25:30].any() and not out[:, :, 47:].any()


def test_the_check_sees_a_wrong_append(cli):
    flags = [*SMALL, "--decode", "--append", "--kv-dtype", "int8", "--window", "0,0"]
    graph = cli("graph", *flags, "--kv-seq", 30).stdout
    Path("right.mlir").write_text(graph)
    Path("wrong.mlir").write_text(re.sub(r"127\.0|1\.27\d*e\+0?2", "100.0", graph))
    result = cli.start(
        "run", "wrong.mlir", "--check", "--reference", "right.mlir", "--tolerance", 0.05
    )
    assert result.returncode == 3, result.stderr
    assert re.search(r"updated k: .* differs in [56]\d of 64 bytes", result.stdout)


def test_queries_and_keys_from_the_same_pages(cli, device):
    x, v = torch.randn(40, 2, 16, 64).half() / 4, torch.randn(2, 2, 320, 64).half()
    table = torch.randperm(40).view(2, 20)
    graph = Path(__file__).parents[1] / "lit" / "Inputs" / "paged-self.mlir"
    flags = graph, "--block-m", 128, "--block-n", 128, "--device", device
    result = run(cli, {"x": x, "v": v, "table": table.int()}, *flags)
    rows = x[table].transpose(1, 2).flatten(2, 3)
    assert_matches(result, attention(rows, rows, v, scale=1))


def test_a_printed_graph_runs_at_other_sizes(cli, device):
    cli("graph", *SMALL, "--varlen", "--page-size", 16, "--append", "--rope", "-o", "g.mlir")
    sizes = "--batch", 2, "--seq", 9, "--kv-seq", 40
    report = cli("run", "g.mlir", *sizes, "--check", "--device", device).stdout
    assert "k: [6, 4, 16, 64]" in report and "page_table: [2, 3]" in report


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_a_decoding_kernel_is_emitted(cli, no_nvrtc, gpu):
    flags = "--decode --page-size 16 --kv-dtype fp8 --heads 32 --kv-heads 8"
    cuda = cli("emit", "--gpu", gpu, *flags.split()).stdout
    assert "page_table" in cuda and "f8E4M3FN" in cuda


def test_decoding_a_model_with_mla_is_absorbed(cli):
    config = {"model_type": "deepseek_v2", "num_attention_heads": 16, "kv_lora_rank": 512}
    Path("c.json").write_text(
        json.dumps(config | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64})
    )
    result = cli("graph", "--model", "c.json", "--decode")
    assert result.stdout == cli("graph", "--decode", "--latent", "--scale", 1 / 192**0.5).stdout
    assert "%k: [B, H, N, 576]" in result.stdout and "--no-latent" in result.stderr
    assert (
        "%v: [B, H, N, 128]" in cli("graph", "--model", "c.json", "--decode", "--no-latent").stdout
    )


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--kv-dtype int5", "use one of fp8, e4m3"),
        ("--kv-dtype f16", "add --dtype f16"),
        ("--kv-dtype int4 --head-dim 72", "multiple of 16"),
        ("--kv-dtype int4 --kv-scales 48", "multiple of 16 that divides 128"),
        ("--kv-dtype fp8 --kv-scales rows", "token, or the number of codes"),
        ("--kv-dtype fp8 --kv-scale-dtype f16", "add --kv-scales"),
        ("--page-size 0", "whole number from 1"),
        ("--append --seq 9 --kv-seq 8", "raise --kv-seq"),
        ("--decode --page-size 4 --size C=2", "more than the pool's 2 pages"),
        ("--decode --page-size 16 --batch 64k --kv-seq 1024k", "memory"),
        ("g.mlir --decode --kv-dtype fp8", "--decode, --kv-dtype can't be used with a graph file"),
    ],
)
def test_flags_that_are_refused(cli, flags, says):
    cli.refuses("run", *flags.split(), says=says)


@pytest.mark.parametrize(
    ("changes", "flags", "says"),
    [
        ({"key_lengths": torch.tensor([1, 41, 1]).int()}, "--page-size 8", "request 1: it has 41"),
        ({"page_table": torch.full((3, 5), 15).int()}, "--page-size 8", "request 0: .* 15 pages"),
        ({}, "--page-size 16", "--page-size is 16, but k"),
        ({}, "--decode", "add --page-size"),
        ({}, "--page-size 8 --kv-dtype int8", "'k' .* is f16, and the graph takes i8"),
    ],
)
def test_files_that_are_refused(cli, changes, flags, says):
    safetensors.save_file(paged_inputs()[0] | changes, "in.safetensors")
    cli.refuses("run", "--inputs", "in.safetensors", *flags.split(), says=says)


@pytest.mark.parametrize("flags", ["--sinks --lse", "--page-size 8 --mask j%2==0 --kv-dtype int8"])
def test_chosen_keys(cli, flags):
    sizes = "--topk 40 --batch 2 --seq 3 --kv-seq 96 --heads 4 --kv-heads 2 --head-dim 32"
    report = cli(*f"run --device cpu --check {sizes} {flags}".split()).stdout
    assert "indices: [6, 2, 40] i32" in report
    assert "check passed" in report
