"""`--model` on models with windows, chunks, caps and sinks, and with several kinds of layer."""

import json
import re
from pathlib import Path

import pytest
import torch
from variant_math import assert_matches, attention, inputs, run

GEMMA = {
    "model_type": "gemma2",
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 16,
    "sliding_window": 50,
    "attn_logit_softcapping": 2.0,
}


def write(config):
    Path("config.json").write_text(json.dumps(config))


def names_in(graphs):
    return re.findall(r"attn\.graph @(\w+)", graphs)


@pytest.mark.parametrize(
    ("model_type", "fields", "shared", "local"),
    [
        ("gemma2", {}, "--heads 8 --kv-heads 4 --head-dim 256 --causal --softcap 50", "4095,-1"),
        ("gemma3_text", {}, "--heads 8 --kv-heads 4 --head-dim 256 --causal", "4095,-1"),
        (
            "gemma3_text",
            {"use_bidirectional_attention": True, "sliding_window": 512},
            "--heads 8 --kv-heads 4 --head-dim 256",
            "256,256",
        ),
        ("gpt_oss", {}, "--heads 64 --kv-heads 8 --head-dim 64 --causal --sinks", "127,-1"),
        ("qwen2", {"use_sliding_window": True}, "--heads 32 --causal", "4095,-1"),
        ("qwen2_moe", {"use_sliding_window": True}, "--heads 16 --causal", "4095,-1"),
        ("cohere2", {}, "--heads 64 --causal", "4095,-1"),
        ("modernbert", {}, "--heads 12 --head-dim 64", "64,64"),
        ("llama4_text", {}, "--heads 40 --kv-heads 8 --causal", "8192"),
    ],
)
@pytest.mark.parametrize("lists_layers", [True, False])
def test_layers_as_transformers_has_them(cli, model_type, fields, shared, local, lists_layers):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, **fields)
    stored = json.loads(config.to_json_string())
    write({key: value for key, value in stored.items() if lists_layers or key != "layer_types"})

    graphs = {}
    for kind in dict.fromkeys(config.layer_types):
        flags = {"sliding_attention": ["--window", local], "chunked_attention": ["--chunk", local]}
        graph = cli("graph", *shared.split(), *flags.get(kind, [])).stdout
        graphs[kind] = graph.replace("@attention", "@" + kind)
    assert len(graphs) == 2
    result = cli("graph", "--model", ".")
    assert result.stdout == "\n// -----\n\n".join(graphs.values())
    assert "2 kinds of layer" in result.stderr
    for layer, kind in enumerate(config.layer_types):
        assert cli("graph", "--model", ".", "--layer", layer).stdout == graphs[kind]


def test_choosing_a_layer(cli):
    write(GEMMA)
    for layer in ("sliding", "sliding_attention", "2"):
        result = cli("graph", "--model", ".", "--layer", layer)
        assert names_in(result.stdout) == ["sliding_attention"]
        assert not result.stderr
    for layer in ("4", "-1", "chunked"):
        says = "from 0 to 3.*sliding_attention, full_attention"
        cli.refuses("graph", "--model", ".", "--layer", layer, says=says)


def test_flags_can_make_the_kinds_one(cli):
    write(GEMMA | {"attention_sinks": True, "alibi": True})
    plain = cli(
        "graph", "--heads", 6, "--kv-heads", 2, "--head-dim", 32, "--scale", 0.25, "--causal"
    )
    flags = ["--window", "-1,-1", "--softcap", "0", "--no-sinks", "--no-alibi"]
    assert cli("graph", "--model", ".", *flags).stdout == plain.stdout


def test_layers_that_are_not_attention(cli):
    write(GEMMA | {"layer_types": ["linear_attention", "full_attention"]})
    result = cli("graph", "--model", ".")
    assert names_in(result.stdout) == ["attention"]
    assert "leaves out" in result.stderr
    cli.refuses("graph", "--model", ".", "--layer", 0, says="'linear_attention' layer")


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_emit_gives_every_kind_in_one_file(cli, gpu):
    write(GEMMA)
    command = ("emit", "--model", ".", "--gpu", gpu)
    cuda = cli(*command, "--dump-dir", "dumps").stdout
    ptx = cli(*command, "--format", "ptx").stdout
    for kind in ("sliding_attention", "full_attention"):
        kernel = f"attnc_{kind.replace('_a', 'A')}_kernel("
        assert kernel in cuda
        assert f".entry {kernel}" in ptx
        assert names_in(Path("dumps", kind, "00-input.mlir").read_text()) == [kind]
    assert "sliding" not in cli(*command, "--layer", "full").stdout


def test_run_runs_every_kind(cli, device):
    write(GEMMA)
    tensors = inputs()
    result = run(cli, tensors, "--model", ".", "--lse", "--device", device)
    for kind, window in [("sliding_attention", 50), ("full_attention", 1000)]:
        wanted = attention(
            **tensors,
            scale=0.25,
            score=lambda s, *_: 2 * torch.tanh(s / 2),
            mask=lambda b, h, i, j, window=window: (j <= i) & (i - j < window),
        )
        assert_matches(result, wanted, prefix=kind + ".")
