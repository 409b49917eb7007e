"""`--model` on models whose queries choose their keys. test_cli_families.py has each family."""

import json
import math
import os
import re
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

V32 = {"model_type": "deepseek_v32"}
V4 = {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]}
V4_FLAGS = "--heads 64 --head-dim 512 --latent --sinks"
MINIMAX = {"model_type": "minimax_m3_vl_text"}
MIXED = MINIMAX | {"sparse_attention_config": {"sparse_attention_freq": [0, 1]}}
MINIMAX_FLAGS = "--heads 64 --kv-heads 4"
SCALE = 1 / math.sqrt(192)


def write(config):
    Path("config.json").write_text(json.dumps(config))


def unnamed(graph):
    return re.sub(r"@\w+", "@attention", graph)


@pytest.fixture
def configs():
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    pytest.importorskip("transformers", minversion="5.27")
    return pytest.importorskip("model_configs")


@pytest.mark.parametrize(
    ("config", "extra", "flags"),
    [
        (V32, "", f"--heads 128 --latent --topk 2048 --scale {SCALE}"),
        (V32, "--no-latent", "--heads 128 --head-dim 192 --v-dim 128 --topk 2048"),
        (V32, "--topk 64 --decode", f"--heads 128 --latent --topk 64 --seq 1 --scale {SCALE}"),
        (V4, "--layer 1", f"{V4_FLAGS} --topk 640"),
        (V4, "--layer heavily_compressed", f"{V4_FLAGS} --topk 160"),
        (V4, "--layer 2 --kv-seq 128k", f"{V4_FLAGS} --topk 1152"),
        (V4, "--layer 0 --latent", f"{V4_FLAGS} --causal --window 127,-1"),
        (MIXED, "--layer indexed", f"{MINIMAX_FLAGS} --topk 2048"),
        ({"model_type": "qwen4_text"}, "", "--kv-heads 2 --head-dim 256 --topk 2051"),
        ({"model_type": "kolibri1_1"}, "--layer 4", "--heads 48 --kv-heads 4 --topk 2184"),
    ],
)
def test_the_flags_that_a_config_stands_for(cli, config, extra, flags):
    write(config)
    graph = cli("graph", "--model", ".", *extra.split()).stdout
    assert unnamed(graph) == cli("graph", *flags.split()).stdout


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (MIXED, f"{MINIMAX_FLAGS} --causal"),
        (V4, "--heads 64 --kv-heads 1 --head-dim 512 --sinks --causal --window 127,-1"),
    ],
)
def test_a_lone_dense_kind_has_the_plain_name(cli, config, flags):
    write(config)
    result = cli("graph", "--model", ".", "--layer", 0)
    assert result.stdout == cli("graph", *flags.split()).stdout
    assert not result.stderr


def test_topk_leaves_the_dense_layers_dense(cli):
    write(MIXED)
    dense, sparse = cli("graph", "--model", ".", "--topk", 96).stdout.split("// -----")
    assert "@full_attention" in dense and "%indices" not in dense
    assert "@indexed_attention" in sparse and "W = 96}" in sparse


def test_notes_say_what_the_lists_hold(cli):
    write(V32)
    assert re.search("indexer's lists(.|\n)*--no-latent", cli("graph", "--model", ".").stderr)
    write(V4)
    assert "its window included" in cli("graph", "--model", ".").stderr
    cli.refuses("graph", "--model", ".", "--layer", 3, says="from 0 to 2")


def test_run_runs_dense_and_sparse_layers(cli):
    write(V4 | {"num_attention_heads": 4, "head_dim": 32, "sliding_window": 8, "index_topk": 5})
    sizes = ("--batch", 2, "--seq", 3, "--kv-seq", 300)
    report = cli("run", "--model", ".", "--device", "cpu", "--check", *sizes).stdout
    assert re.findall(r"indices: (\[.*\])", report) == ["[6, 1, 13]", "[6, 1, 10]"]
    assert re.findall(r"\bk: \[(\d+), 1, 300, 32\]", report) == ["2", "1", "1"]
    assert report.count("check passed") == 3


@pytest.mark.parametrize("gpu", ["h100", "l4"])
@pytest.mark.parametrize(
    "family", ["axk2", "deepseek_v4", "glm5_next_text", "mistral_large4_text", "qwen4_text"]
)
def test_the_default_models_compile(cli, family, gpu):
    write({"model_type": family})
    assert "__global__" in cli("emit", "--model", ".", "--gpu", gpu).stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["dots3_note_text", "hy_v4", "mistral_large4_text"])
def test_the_latent_is_what_transformers_caches(cli, configs, family):
    from model_graphs import layer_in
    from model_probe import TOKENS, observe

    fields = configs.small(configs.default_of(family))
    write(fields)
    sparse = [layer for layer in observe(fields) if layer.seen is None]
    assert len(sparse) > 2
    for layer in sparse:
        graph = cli("graph", "--model", ".", "--layer", layer.number).stdout
        ours = layer_in(graph, TOKENS)
        assert (ours.heads, ours.kv_heads, ours.head_dim) == (layer.heads, 1, layer.latent)
        assert (ours.scale, ours.sinks) == (layer.scale, layer.sinks)
        assert f"out : [B, {layer.heads}*H, M, {fields['kv_lora_rank']}]" in graph


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "layer"), [("deepseek_v4", 0), ("deepseek_v4", 1), ("minimax_m3_vl_text", 1)]
)
def test_lists_of_a_layers_keys_give_its_output(cli, configs, monkeypatch, family, layer):
    from model_probe import observe
    from transformers import AttentionInterface

    calls = []

    def get_interface(_functions, _name, eager):
        def attend(module, q, k, v, mask, **options):
            calls.append((q, k, v, mask, options, eager, module))
            return eager(module, q, k, v, mask, **options)

        return attend

    monkeypatch.setattr(AttentionInterface, "get_interface", get_interface)
    fields = configs.small(configs.default_of(family))
    write(fields)
    observe(fields)
    q, k, v, mask, options, eager, module = calls[layer]
    q, k, v = (x.half() for x in (q, k, v))
    wanted = eager(module, q.float(), k.float(), v.float(), mask, **options)[0][0]

    graph = cli("graph", "--model", ".", "--layer", layer, "--seq", q.shape[2]).stdout
    visible = (mask[0] == 0).expand(q.shape[1], -1, -1)[:: q.shape[1] // k.shape[1]]
    is_key, lists = visible.transpose(0, 1).int().topk(int(re.search(r"W = (\d+)", graph)[1]))
    tensors = {"q": q.transpose(0, 2), "k": k, "indices": lists.where(is_key > 0, -1).int()}
    tensors |= {"v": v} if "%v:" in graph else {"sinks": module.sinks.detach()}
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, "in")
    cli("run", "--model", ".", "--layer", layer, "--device", "cpu", "--inputs", "in", "-o", "out")
    error = (load_file("out")["out"][:, :, 0] - wanted).norm(dim=-1)
    assert (error < 4e-3 * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (V32 | {"index_topk": None}, "how many keys(.|\n)*--head-dim 576 .*--latent --topk K"),
        ({"model_type": "qwen4_exp_text"}, "how many keys(.|\n)*--head-dim 256 --topk K"),
        (V4 | {"layer_types": ["compressed_sparse_attention"], "sliding_window": 0}, "how many"),
        ({"model_type": "qwen3", "layer_types": ["indexed_attention"]}, "how many keys"),
        (V4 | {"is_causal": False}, "how many keys"),
        (V4 | {"layer_types": ["indexed_attention"]}, "how many keys"),
        ({"model_type": "llama", "index_topk": 64}, "has a sparse choice of keys"),
        ({"model_type": "kolibri1_1", "layer_types": ["chunked_attention"]}, "no standard graph"),
        (MIXED | {"index_topk_blocks": 2**29}, "choose 68719476736 keys each"),
        (MINIMAX | {"sparse_attention_config": {"sparse_attention_freq": ["a"]}}, "must be 0 or 1"),
    ],
)
def test_lists_that_cannot_be_told(cli, config, says):
    write(config)
    cli.refuses("graph", "--model", ".", says=says)


def test_the_flags_suggested_for_an_unknown_family_give_its_graph(cli):
    config = {"num_attention_heads": 16, "kv_lora_rank": 512, "index_topk": 96}
    config |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    write(config | {"model_type": "mine", "layer_types": ["deepseek_sparse_attention"]})
    error = cli.refuses("graph", "--model", ".", says="'mine' isn't verified").stderr
    assert "leaves out" not in error
    write(config | V32)
    flags = re.search("--heads .*", error)[0].split()
    assert cli("graph", *flags).stdout == cli("graph", "--model", ".").stdout


@pytest.mark.parametrize("flag", ["--varlen", "--rope", "--window=9,0"])
def test_flags_that_chosen_keys_do_not_take(cli, flag):
    write(V32)
    cli.refuses("graph", "--model", ".", flag, says="chosen keys don't go with")
