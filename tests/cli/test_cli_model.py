"""`--model`: a config gives the same graph as the flags that describe the model."""

import json
import math
import re
from pathlib import Path

import pytest

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "float16",
}
LLAMA_FLAGS = "--heads 32 --kv-heads 8 --head-dim 128 --dtype f16 --causal"


def assert_describes(cli, flags, notes="", extra=""):
    result = cli("graph", "--model", "config.json", *extra.split())
    assert result.stdout == cli("graph", *flags.split()).stdout
    assert re.search(notes, result.stderr) if notes else not result.stderr


def write(config):
    Path("config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("model_type", "fields", "flags", "notes"),
    [
        ("llama", {"num_key_value_heads": 8, "dtype": "float16"}, LLAMA_FLAGS, ""),
        ("qwen3", {"hidden_size": 1024}, "--heads 32 --causal", ""),
        ("qwen2_vl", {}, "--heads 64 --kv-heads 8 --causal", ""),
        ("llava", {}, "--heads 32 --causal", ""),
        ("mistral", {}, "--heads 32 --kv-heads 8 --causal --window 4095,-1", ""),
        ("deepseek_v3", {}, "--heads 128 --head-dim 192 --v-dim 128 --causal", ""),
        ("granite", {"attention_multiplier": 0.25}, "--heads 32 --scale 0.25 --causal", ""),
        ("gpt2", {}, "--heads 12 --head-dim 64 --causal", ""),
        (
            "gpt_neo",
            {"attention_types": [[["local"], 24]]},
            "--heads 16 --scale 1 --causal --window 255,-1",
            "",
        ),
        (
            "falcon",
            {"alibi": True},
            "--heads 71 --kv-heads 1 --head-dim 64 --causal --alibi",
            "slopes times the scale",
        ),
        ("gpt_neox", {}, "--heads 64 --head-dim 96 --causal", ""),
        ("gpt_bigcode", {}, "--heads 12 --kv-heads 1 --head-dim 64 --causal", ""),
        ("falcon", {}, "--heads 71 --kv-heads 1 --head-dim 64 --causal", ""),
        ("mpt", {}, "--heads 16 --causal --alibi", ""),
        ("bloom", {}, "--heads 8 --head-dim 8 --causal --alibi", ""),
        ("bert", {}, "--heads 12 --head-dim 64", ""),
        ("bert", {"is_decoder": True}, "--heads 12 --head-dim 64 --causal", ""),
        ("distilbert", {}, "--heads 12 --head-dim 64", ""),
        ("vit", {"dtype": "float32"}, "--heads 12 --head-dim 64", "float32.*using bf16"),
        ("clip", {}, "--heads 8 --head-dim 64 --causal", ""),
        ("whisper", {}, "--heads 6 --head-dim 64", "encoder's attention"),
    ],
)
def test_configs_from_transformers(cli, model_type, fields, flags, notes):
    transformers = pytest.importorskip("transformers")
    transformers.AutoConfig.for_model(model_type, **fields).save_pretrained(".")
    assert_describes(cli, flags, notes)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"head_dim": None, "sliding_window": None, "text_config": None},
        LLAMA | {"hidden_size": 1000, "head_dim": 128.0},
        LLAMA | {"sliding_window": 4096, "use_sliding_window": False},
        LLAMA | {"limits": [math.inf, -math.inf, math.nan], "label": 'NaN \\" [[[ Infinity'},
        {"text_config": LLAMA, "vision_config": {"num_attention_heads": 3}},
        {"llm_config": LLAMA | {"torch_dtype": None}, "dtype": "float16"},
        {"thinker_config": {"text_config": LLAMA}},
        {"text_config": {"model_type": "llama", "num_key_value_heads": 8}, "dtype": "float16"},
        {
            "model_type": "falcon",
            "num_attention_heads": 32,
            "num_kv_heads": 8,
            "hidden_size": 4096,
            "multi_query": True,
            "new_decoder_architecture": True,
            "dtype": "float16",
        },
        {
            "model_type": "dbrx",
            "n_heads": 32,
            "d_model": 4096,
            "attn_config": {"kv_n_heads": 8},
            "dtype": "float16",
        },
    ],
)
def test_spellings_of_one_model(cli, config):
    write(config)
    assert_describes(cli, LLAMA_FLAGS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_files_from_windows(cli, encoding):
    text = json.dumps(LLAMA | {"label": "café"}, indent=2, ensure_ascii=False)
    Path("config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert_describes(cli, LLAMA_FLAGS)


def test_a_folder_or_standard_input(cli):
    write(LLAMA)
    graph = cli("graph", *LLAMA_FLAGS.split()).stdout
    assert cli("graph", "--model", ".").stdout == graph
    assert cli("graph", "--model", "-", input=json.dumps(LLAMA)).stdout == graph


def test_flags_override_the_model(cli):
    write(LLAMA)
    extra = "--no-causal --dtype bf16 --heads 16 --head-dim 64 --seq 77"
    assert_describes(cli, extra + " --kv-heads 8", extra=extra)


def test_yarn_scale_of_deepseek(cli):
    rope = {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}
    write({"model_type": "deepseek_v3", "rope_scaling": rope})
    scale = re.search(r"default = ([\d.e-]+)", cli("graph", "--model", ".").stdout)[1]
    assert float(scale) == pytest.approx((0.1 * math.log(40) + 1) ** 2 / math.sqrt(192))


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (LLAMA | {"model_type": None}, "no 'model_type'"),
        (LLAMA | {"model_type": "mine"}, "family 'mine' isn't verified"),
        ({"model_type": "mine", "llm_config": LLAMA}, "family 'mine' isn't verified"),
        (LLAMA | {"per_layer_config": {"1": {"head_dim": 64}}}, "with 'per_layer_config'"),
        (
            LLAMA | {"model_type": "gemma", "head_dim": 128, "use_bidirectional_attention": True},
            "is false, and here it is true",
        ),
        (LLAMA | {"position_embedding_type": "relative_key"}, "has a relative position bias"),
    ],
)
def test_an_unverified_model_is_refused_with_the_flags_that_it_suggests(cli, config, says):
    write(config)
    cli.refuses("graph", "--model", ".", says=[says, f"suggest\n  {LLAMA_FLAGS}\n"])


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("deepseek_v4", "compress_ratios", [0, 8]),
        ("deepseek_v4", "compress_ratios", 4),
        ("deepseek_v32", "index_topk", 0),
        ("dots3_note_text", "use_sliding_window", False),
        ("ultrabert", "attention_windows", [3, 0]),
        ("deberta", "talking_head", True),
        ("deberta", "pos_att_type", "c2p|p2c"),
        ("deberta-v2", "pos_att_type", ["p2c", "c2p"]),
        ("nystromformer", "num_landmarks", 32),
        ("gpt_neo", "attention_types", [["local", 2]]),
        ("gpt_neo", "attention_types", [[[], 2**62]]),
    ],
)
def test_a_field_is_refused_by_name(cli, model_type, field, value):
    write({"model_type": model_type, field: value})
    cli.refuses("graph", "--model", ".", says=f"'{field}")


@pytest.mark.parametrize("flag", ["--causal", "--decode"])
def test_a_decoder_has_its_own_heads(cli, flag):
    write({"model_type": "bart", "decoder_attention_heads": 8})
    assert_describes(cli, "--heads 16 --head-dim 64", "encoder's attention")
    assert_describes(cli, f"--heads 8 --head-dim 128 {flag}", extra=flag)


def test_the_suggested_flags_of_each_kind_give_its_graph(cli):
    config = {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": 9,
    }
    config |= {"query_pre_attn_scalar": 50, "attn_logit_softcapping": 30.0}
    config |= {"layer_types": ["sliding_attention", "full_attention"]}
    write(config)
    error = cli.refuses("graph", "--model", ".", says="model_type").stderr
    suggestions = re.findall(r"(--heads .*)  # (\w+)", error)
    assert len(suggestions) == 2
    write(config | {"model_type": "gemma2"})
    for flags, kind in suggestions:
        graph = cli("graph", *flags.split()).stdout.replace("@attention", "@" + kind)
        assert cli("graph", "--model", ".", "--layer", kind).stdout == graph


def test_a_model_compiles_and_runs(cli):
    write(LLAMA)
    assert "wgmma" in cli("emit", "--model", ".", "--gpu", "h100", "--format", "ptx").stdout
    assert "out: [1, 32, 9, 128] f16" in cli("run", "--model", ".", "--seq", 9, "--check").stdout


BROKEN = {
    "empty": "",
    "not valid JSON": json.dumps(LLAMA)[:-9],
    "not a JSON object": "[1, 2]",
    "nests deeper than the limit of 64": '{"a":' * 100_000,
    "limit of 4 MiB": json.dumps(LLAMA) + " " * 2**22,
    "no 'num_attention_heads'": '{"hidden_size": 768}',
    "neither 'head_dim' nor 'hidden_size'": '{"num_attention_heads": 8}',
    "'num_attention_heads' is 0": json.dumps(LLAMA | {"num_attention_heads": 0}),
    "'num_key_value_heads' is -8": json.dumps(LLAMA | {"num_key_value_heads": -8}),
    "'hidden_size' is \"big\"": json.dumps(LLAMA | {"hidden_size": "big"}),
    "'head_dim' is 1.5": json.dumps(LLAMA | {"head_dim": 1.5}),
    "'head_dim' is \"Infinity\"": json.dumps(LLAMA | {"head_dim": math.inf}),
    "'query_pre_attn_scalar' is 0": json.dumps(
        {"model_type": "gemma2", "query_pre_attn_scalar": 0}
    ),
    "doesn't divide into 32": json.dumps(LLAMA | {"hidden_size": 1000}),
    "not a multiple of its 5": json.dumps(LLAMA | {"num_key_value_heads": 5}),
}


@pytest.mark.parametrize("says", BROKEN)
def test_broken_configs(cli, says):
    Path("config.json").write_text(BROKEN[says])
    cli.refuses("graph", "--model", "config.json", says=["config.json", re.escape(says)])


def test_a_folder_with_no_config(cli):
    cli.refuses("graph", "--model", ".", says="config.json: No such file")
