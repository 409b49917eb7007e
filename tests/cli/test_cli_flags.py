"""The command line itself, and the standard graph's flags."""

import re
import shlex
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs/cli.md"


def test_version(cli):
    assert re.fullmatch(r"attnc \d+\.\d+\.\d+\n", cli("--version").stdout)


@pytest.mark.parametrize("command", ["emit", "graph", "run"])
def test_every_flag_is_documented(cli, command):
    flags = set(re.findall(r"--[a-z][a-z-]+", cli(command, "--help").stdout)) - {"--output"}
    assert "--kv-heads" in flags
    assert flags <= set(re.findall(r"--[a-z][a-z-]+", DOCS.read_text()))


def test_documented_commands_work(cli):
    commands = re.findall(r"^attnc (.*)$", DOCS.read_text(), re.MULTILINE)
    for command in commands:
        cli(*shlex.split(command))
    assert Path("out.safetensors").exists()


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("", "attnc --help"),
        ("compile", "'compile'"),
        ("cache", "attnc cache --help"),
        ("emit --gpu", "--gpu"),
        ("emit --head-size 64", "'--head-size'.*attnc emit --help"),
        ("emit --seq 1 --seq 2", "--seq"),
        ("graph --causal --no-causal", "excludes"),
        ("graph --causal=false", "causal"),
        ("graph --gpu h100", "'--gpu'"),
        ("run --tolerance 1", "--check"),
        ("gpus doctor", "'doctor'"),
    ],
)
def test_usage_errors(cli, line, says):
    cli.refuses(*line.split(), says=says, status=2)


def test_flags_shape_the_graph(cli):
    flags = "--batch 3 --heads 12 --kv-heads 4 --seq 8k --kv-seq 010 --head-dim 72 --v-dim 40"
    graph = cli("graph", *flags.split(), "--dtype", "f16", "--scale", "0.5", "--lse").stdout
    assert "%q: [B, 3*H, M, 72] f16" in graph
    assert "%v: [B, H, N, 40] f16" in graph
    assert "hints {B = 3, H = 4, M = 8192, N = 10}" in graph
    assert "default = 0.5" in graph
    assert "attn.logsumexp" in graph
    assert "attn.mask" not in graph


def test_causal_is_a_mask(cli):
    top_left = cli("graph", "--causal").stdout
    assert "attn.mask" in top_left
    assert cli("graph", "--causal-align", "top-left").stdout == top_left
    assert "attn.dim" in cli("graph", "--causal", "--causal-align", "bottom-right").stdout


def test_kv_heads_alone(cli):
    assert "H = 7," in cli("graph", "--kv-heads", 7).stdout


@pytest.mark.parametrize(
    ("spelling", "name"),
    [(s, "bf16") for s in ("bf16", "bfloat16", "BF16", "torch.bfloat16")]
    + [(s, "f16") for s in ("f16", "fp16", "float16", "half")],
)
def test_dtype_spellings(cli, spelling, name):
    assert f"128] {name}," in cli("graph", "--dtype", spelling).stdout


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--heads 6 --kv-heads 4", "multiple of --kv-heads"),
        ("--heads 0", "--heads is '0'.*from 1"),
        ("--seq -5", "--seq is '-5'"),
        ("--seq 1.5", "whole number"),
        ("--batch many", "--batch is 'many'"),
        ("--kv-seq 99999999999999999999", "to 536870912"),
        ("--seq 9007199254740992k", "to 536870912"),
        ("--head-dim 513", "512"),
        ("--v-dim 4096", "512"),
        ("--dtype fp64", "use bf16"),
        ("--scale nan", "finite"),
        ("--scale 1e300", "finite"),
        ("--no-causal --causal-align top-left", "drop one"),
        ("--causal-align middle", "top-left, bottom-right"),
        ("--format sass", "cuda, ptx, cubin"),
    ],
)
def test_impossible_flags(cli, line, says):
    cli.refuses("emit", "--gpu", "h100", *line.split(), "-o", "kernel", says=says)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("flag", ["--seq 5", "--causal", "--dtype f16", "--scale 2", "--model ."])
def test_shape_flags_beside_a_file(cli, flag):
    cli("graph", "-o", "g.mlir")
    says = f"{flag.split()[0]} can't be used with a graph file"
    cli.refuses("emit", "g.mlir", "--gpu", "h100", *flag.split(), says=says)
