"""`--fp8`, `--scale-block` and `--int8-qk`."""

import re

import pytest
import torch
from variant_math import attention, inputs, run, safetensors

SMALL = ("--heads", 4, "--kv-heads", 2, "--head-dim", 64)
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("flags", "codes", "scales"),
    [
        ("--fp8", "qkv", "q_scale k_scale v_scale"),
        ("--fp8 --kv-scales none", "qkv", ""),
        ("--fp8 --kv-scales head", "qkv", "q_scales k_scales v_scales"),
        ("--fp8 --kv-scales token", "qkv", "k_scales v_scales q_scale"),
        ("--fp8 --scale-block 48", "qkv", "q_scales k_scales v_scales"),
        ("--fp8 --kv-dtype bf16", "q", ""),
        ("--int8-qk", "", ""),
    ],
)
def test_the_graphs_inputs(cli, flags, codes, scales):
    header = cli("graph", *flags.split()).stdout.split("-> (out)")[0]
    assert re.findall(r"%(\w+): \[.*\] f8E4M3FN", header) == list(codes)
    assert re.findall(r"%(\w_scales?):", header) == scales.split()


@pytest.mark.parametrize(
    ("flags", "gpu", "types"),
    [
        ("--fp8", "h100", {"e4m3"}),
        ("--fp8 --scale-block 128", "h100", {"e4m3", "bf16"}),
        ("--fp8 --varlen", "h100", {"f16"}),
        ("--fp8 --varlen --head-dim 128", "h100", {"e4m3"}),
        ("--fp8", "l4", {"f16"}),
        ("--int8-qk", "h100", {"s8", "bf16"}),
        ("--int8-qk --dtype f16", "a100", {"s8", "f16"}),
    ],
)
def test_what_the_tensor_cores_multiply(cli, flags, gpu, types):
    sizes = () if "--head-dim" in flags else SMALL
    ptx = cli("emit", *sizes, *flags.split(), "--gpu", gpu, "--format", "ptx").stdout
    assert set(re.findall(r"mma\S*\.m\d+n\d+k\d+\S*?\.[fs]32\.(\w+)", ptx)) == types


@pytest.mark.parametrize("flags", ["--fp8", "--fp8 --scale-block 48", "--int8-qk"])
def test_dumps_go_back_in(cli, flags, tmp_path):
    cuda = cli("emit", *SMALL, *flags.split(), "--gpu", "h100", "--dump-dir", "dumps").stdout
    dumps = list(tmp_path.glob("work/dumps/*.mlir"))
    assert dumps
    for file in dumps:
        assert cli("emit", file, "--gpu", "h100").stdout == cuda, file


@pytest.mark.parametrize(
    "flags",
    [
        "--fp8 --causal --causal-align bottom-right --lse",
        "--fp8 --kv-scales head --sinks --dtype f16",
        "--fp8 --scale-block 48 --alibi",
        "--fp8 --page-size 16 --append --batch 2",
        "--int8-qk --softcap 30 --rope",
    ],
)
def test_check_passes(cli, device, flags):
    sizes = "--seq", 70, "--kv-seq", 900  # enough keys for two-level accumulation
    result = cli("run", "--check", "--device", device, *SMALL, *sizes, *flags.split())
    assert "check passed" in result.stdout


def error(result, numbers):
    wanted = attention(*numbers)[0]
    return (result["out"].double() - wanted).norm() / wanted.norm()


def test_a_files_codes_imply_fp8(cli):
    q, k, v = (x.to(FP8) for x in inputs().values())
    result = run(cli, {"q": q, "k": k, "v": v}, "--scalar", "q_scale=0.5,k_scale=3,v_scale=2")
    assert error(result, (q.double() / 2, k.double() * 3, v.double() * 2)) < 4e-2


def test_a_files_scales_by_block(cli):
    tensors, numbers = {}, []
    for name, x in inputs().items():
        codes, scales = x.to(FP8), 0.25 + torch.rand(*x.shape[:2], -(-x.shape[2] // 48))
        tensors |= {name: codes, f"{name}_scales": scales}
        numbers.append(codes.double() * scales.repeat_interleave(48, 2)[..., : x.shape[2], None])
    assert error(run(cli, tensors, "--scale-block", 48), numbers) < 5e-3


def test_int8_is_near_the_exact_result(cli):
    tensors = inputs()
    plain, narrow = (error(run(cli, tensors, *x), tensors.values()) for x in ([], ["--int8-qk"]))
    assert 2 * plain < narrow < 2e-2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scale-block 64", "goes with --fp8"),
        ("--fp8 --scale-block 64 --kv-scales head", "in the place of --kv-scales"),
        ("--fp8 --scale-block 0", "--scale-block is '0'"),
        ("--fp8 --scale-block 64 --varlen", "scales by block are for whole sequences"),
        ("--fp8 --head-dim 72", "multiple of 16"),
        ("--fp8 --rope", "rotate them before quantizing"),
        ("--fp8 --backward", "can't derive the backward pass"),
        ("--int8-qk --fp8", "16-bit queries and keys"),
        ("--int8-qk --decode", "whole sequences"),
        ("--int8-qk --head-dim 72", "multiple of 16"),
        ("--int8-qk --backward", "can't derive the backward pass"),
    ],
)
def test_refusals(cli, flags, message):
    cli.refuses("emit", "--gpu", "h100", *flags.split(), says=message)


def test_no_flag_is_dropped_beside_a_graph(cli):
    cli("graph", "-o", "plain.mlir")
    for flag, *value in ["--fp8"], ["--scale-block", 64], ["--int8-qk"]:
        cli.refuses("emit", "plain.mlir", "--gpu", "h100", flag, *value, says=flag)


def test_fp8_refuses_a_file_of_wider_numbers(cli):
    safetensors.save_file(inputs(), "in.safetensors")
    cli.refuses("run", "--fp8", "--inputs", "in.safetensors", says="(?i)e4m3")


def test_a_file_needs_a_scale_for_each_block(cli):
    tensors = {name: x.to(FP8) for name, x in inputs().items()}
    tensors |= {f"{name}_scales": torch.ones(*x.shape[:2], 1) for name, x in tensors.items()}
    safetensors.save_file(tensors, "in.safetensors")
    flags = "--inputs", "in.safetensors", "--scale-block", 16
    cli.refuses("run", *flags, says="q_scales has 1 scales for each head")


def test_the_roofline_has_the_peak_of_8_bits(cli):
    for flag, peak in ("--fp8", 1978), ("--int8-qk", 1319), ("--causal", 989):
        assert f"at {peak} TFLOP/s" in cli("explain", *SMALL, flag, "--gpu", "h100").stdout
