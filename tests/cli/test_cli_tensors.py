"""`attnc run --inputs` and `-o`, against PyTorch and the safetensors package."""

import json
import os
import struct
from pathlib import Path

import pytest
import torch

safetensors = pytest.importorskip("safetensors.torch")

RUN = ("run", "--inputs", "in.safetensors", "-o", "out.safetensors")


def save(dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    shapes = {"q": (2, 6, 70, 48), "k": (2, 2, 131, 48), "v": (2, 2, 131, 24)}
    tensors = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()} | changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.save_file(tensors, "in.safetensors", metadata={"from": "a test"})
    return tensors


def load():
    return safetensors.load(Path("out.safetensors").read_bytes())


def assert_attention(out, q, k, v, **options):
    wide = (tensor.to(out.dtype).double() for tensor in (q, k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True, **options)
    assert out.shape == wanted.shape
    row_errors = (out - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert row_errors.max() < (1e-2 if out.dtype == torch.bfloat16 else 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shapes_and_type_come_from_the_file(cli, device, dtype):
    tensors = save(dtype)
    assert not cli(*RUN, "--causal", "--lse", "--scale", 0.2, "--device", device).stderr
    result = load()
    assert result["out"].dtype == dtype
    assert_attention(result["out"], **tensors, is_causal=True, scale=0.2)
    scores = 0.2 * tensors["q"].float() @ tensors["k"].float().repeat_interleave(3, 1).mT
    scores.masked_fill_(torch.ones(70, 131, dtype=torch.bool).triu(1), -torch.inf)
    torch.testing.assert_close(result["lse"], scores.logsumexp(-1), atol=5e-3, rtol=0)


def test_with_a_graph_file(cli):
    tensors = save()
    cli("graph", "--heads", 3, "--kv-heads", 1, "--head-dim", 48, "--v-dim", 24, "-o", "g.mlir")
    cli(*RUN, "g.mlir", "--scalar", "scale=0.3")
    assert_attention(load()["out"], **tensors, scale=0.3)
    save(torch.float16)
    cli.refuses(*RUN, "g.mlir", says="is f16, and the graph takes bf16")
    save(v=torch.zeros(2, 2, 131, 32).bfloat16())
    cli.refuses(*RUN, "g.mlir", says=r"\bv\b.*32")


def test_fp32_is_rounded_with_a_note(cli):
    tensors = save(torch.float32)
    assert "rounding it to bf16" in cli(*RUN).stderr
    assert_attention(load()["out"], **tensors)
    assert not cli(*RUN, "--dtype", "f16").stderr
    assert load()["out"].dtype == torch.float16
    assert_attention(load()["out"], **tensors)


def test_other_names_and_other_tensors(cli):
    q, k, v = save().values()
    others = {"ids": torch.arange(5), "wide": torch.zeros(3).double(), "none": torch.zeros(0)}
    safetensors.save_file({"query": q, "K": k, "Value": v} | others, "in.safetensors")
    cli(*RUN)
    assert_attention(load()["out"], q, k, v)


def test_no_keys_give_zeros(cli, device):
    save(k=torch.zeros(2, 2, 0, 48).bfloat16(), v=torch.zeros(2, 2, 0, 24).bfloat16())
    cli(*RUN, "--check", "--device", device)
    assert torch.equal(load()["out"], torch.zeros(2, 6, 70, 24).bfloat16())


def test_nan_fails_the_check(cli):
    save(v=torch.full((2, 2, 131, 24), torch.nan).bfloat16())
    assert cli.start(*RUN, "--check").returncode == 3


def test_tensors_on_standard_output(cli):
    result = cli("run", "--seq", 8, "-o", "/dev/stdout", text=False)
    assert safetensors.load(result.stdout)["out"].shape == (1, 4, 8, 128)
    assert b"out: [1, 4, 8, 128]" in result.stderr


@pytest.mark.parametrize(
    ("changes", "flags", "says"),
    [
        ({"v": None}, "", r"no tensor named 'v' \(it has: k, q\)"),
        ({"q": torch.zeros(70, 48)}, "", r"\[70, 48\]; save it as \[batch, heads, seq, dim\]"),
        ({"k": torch.zeros(2, 2, 131, 40)}, "", "don't fit together"),
        ({"q": torch.zeros(2, 5, 70, 48)}, "", "multiple of kv-heads"),
        ({"k": torch.zeros(2, 0, 131, 48)}, "", "don't fit together"),
        ({"k": torch.zeros(2, 2, 131, 48).half()}, "", "'k'.* is f16"),
        ({"q": torch.zeros(2, 6, 70, 48).double()}, "", "F64.*save it as F16, BF16 or F32"),
        ({"q": torch.zeros(2, 6, 70, 48).int()}, "", "is i32"),
        ({"q": torch.full((2, 6, 70, 48), 1e6)}, "--dtype f16", "too large for f16"),
        ({}, "--seq 71", "--seq is 71, but 70"),
        ({}, "--seed 1", "--seed is for random inputs"),
    ],
)
def test_tensors_that_do_not_fit(cli, changes, flags, says):
    save(**changes)
    cli.refuses(*RUN, *flags.split(), says=says)
    assert not Path("out.safetensors").exists()


def file_of(header, data=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data)


def entry(**changes):
    return {"dtype": "F16", "shape": [4], "data_offsets": [0, 8]} | changes


BROKEN = {
    "only 0 bytes": b"",
    "only 3 bytes": b"abc",
    "over the limit of 4 MiB": b"\xff" * 64,
    "truncated: its header": file_of({"q": entry()})[:20],
    "truncated: tensor 'q'": file_of({"q": entry()}, data=7),
    "zip archive": b"PK\x03\x04" + b"\x08" * 60,
    "NumPy": b"\x93NUMPY\x01\x00" + bytes(60),
    "Git LFS": b"version https://git-lfs",
    "not valid JSON": file_of(b'{"q": '),
    "not a JSON object": file_of([]),
    "nests deeper": file_of(b"[" * 100_000),
    "not an object": file_of({"q": 5}),
    "unknown dtype 'F17'": file_of({"q": entry(dtype="F17")}),
    "no list 'shape'": file_of({"q": entry(shape=None)}),
    "'shape' of tensor 'q' holds -4": file_of({"q": entry(shape=[-4])}),
    "holds 0.5": file_of({"q": entry(data_offsets=[0.5, 8])}),
    "not a start and an end": file_of({"q": entry(data_offsets=[8, 0])}),
    r"don't match its shape \[5\]": file_of({"q": entry(shape=[5])}),
    r"don't match its shape \[4, 2305": file_of({"q": entry(shape=[4, 2**61 + 1])}),
    "overlaps": file_of({"q": entry(), "k": entry()}),
    "2 bytes before tensor 'q'": file_of({"q": entry(data_offsets=[2, 10])}, data=10),
    "last 4 bytes": file_of({"q": entry()}, data=12),
    r"tensor '\?\[2J'": file_of({"\x1b[2J": 5}),
}


@pytest.mark.parametrize("says", BROKEN)
def test_broken_files(cli, says):
    Path("in.safetensors").write_bytes(BROKEN[says])
    cli.refuses(*RUN, says=["in.safetensors is not a valid", says, "save_file"])
    assert not Path("out.safetensors").exists()


@pytest.mark.parametrize(
    ("path", "says"), [("none", "No such file"), (".", "directory"), ("pipe", "a pipe")]
)
def test_files_that_cannot_be_read(cli, path, says):
    os.mkfifo("pipe")
    cli.refuses("run", "--inputs", path, says=says)
