"""`--model` against what Transformers computes from the same config, for every listed family."""

import json
import os
import re
from pathlib import Path

import pytest

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # some models look for kernels as they are imported
transformers = pytest.importorskip("transformers", minversion="5.27")

import model_configs as configs  # noqa: E402
from model_graphs import graphs_of, verdict, verdict_on_omission  # noqa: E402
from model_probe import observe  # noqa: E402

LIST = Path(__file__).parents[2] / "tools/attnc/model/families.txt"
FAMILIES = re.findall(r"^\w\S*", LIST.read_text(), re.MULTILINE)
SAMPLE = [
    "deepseek_v3",
    "deepseek_v4",
    "embedding_gemma2_text",
    "falcon",
    "gemma4",
    "gemma4_text",
    "granite_swa",
    "mimo_v2_flash",
    "modernbert",
    "qwen2_vl",
    "recurrent_gemma",
    "zamba",
]
THOROUGH = FAMILIES if os.environ.get("ATTNC_TEST_ALL_FAMILIES") == "1" else SAMPLE
COMPOSITE = re.findall(r"^(\w\S*) >", LIST.read_text(), re.MULTILINE)
WHOLE = [family for family in THOROUGH if family not in COMPOSITE]
TWO_SIDED = re.findall(
    r"^(\w\S*) .*is_encoder_decoder:true", LIST.read_text().replace("\n  ", " "), re.MULTILINE
)

pytestmark = pytest.mark.filterwarnings("ignore")


def observed(fields):
    """Nothing, where Transformers can't run such a model."""
    try:
        return observe(fields)
    except Exception:
        return None


def faults_among(program, fields, variants):
    """By what each variant changes. One that Transformers can't run has none."""
    faults = {}
    for variant in variants:
        if (layers := observed(variant)) is None:
            continue
        if (found := verdict(program, variant, layers)) not in ("right", "refused"):
            change = dict(item for item in variant.items() if item not in fields.items())
            faults[json.dumps(change)] = found
    return faults


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_model(cli, family):
    fields = configs.small(configs.default_of(family))
    assert verdict(cli.program, fields, observe(fields)) == "right"


@pytest.mark.parametrize("family", THOROUGH)
def test_the_default_model(cli, family):
    fields = configs.default_of(family)
    if "image_size" in fields or "max_source_positions" in fields:
        fields = configs.small(fields)  # which would have thousands of tokens
    assert verdict(cli.program, fields, observe(fields)) == "right"


@pytest.mark.parametrize("family", WHOLE)
def test_other_values_are_right_or_refused(cli, family):
    fields = configs.small(configs.default_of(family))
    changes = [*configs.changes_of(fields), *configs.mixed_changes_of(fields, 4)]
    variants = [configs.changed(fields, change) for change in changes]
    assert not faults_among(cli.program, fields, [*variants, *configs.unlisted_variants_of(fields)])


@pytest.mark.parametrize("family", WHOLE)
def test_old_names_and_options(cli, family):
    fields = configs.small(configs.default_of(family))
    variants = list(configs.keyword_variants_of(fields))
    assert not faults_among(cli.program, fields, variants)
    for variant in variants:  # which also tells where the model can't run
        assert verdict_on_omission(cli.program, variant) in ("right", "refused"), variant


@pytest.mark.parametrize("family", WHOLE)
def test_nulls_and_fields_that_go_together(cli, family):
    fields = configs.small(configs.default_of(family))
    assert not faults_among(cli.program, fields, configs.subtle_variants_of(fields))


@pytest.mark.parametrize("family", TWO_SIDED)
def test_causal_takes_the_decoder(cli, family):
    fields = configs.small(configs.default_of(family))
    heads = 2 * fields["encoder_attention_heads"]
    fields |= {"decoder_attention_heads": heads, "decoder_layers": configs.count_of(fields)}
    assert verdict(cli.program, fields, observe(fields, "decoder"), "--causal") == "right"


@pytest.mark.parametrize("family", WHOLE)
def test_fields_of_other_families(cli, family):
    """Those that `--model` ignores go in together, and must then change nothing in the model."""
    fields = configs.small(configs.default_of(family))
    graphs, ignored = graphs_of(cli.program, fields), {}
    for change in configs.foreign_changes_of(fields):
        if graphs_of(cli.program, fields | change) == graphs:
            ignored = change | ignored
        elif layers := observed(fields | change):
            assert verdict(cli.program, fields | change, layers) in ("right", "refused"), change
    groups = [ignored]
    while groups:
        group = groups.pop()
        if layers := observed(fields | group):
            assert verdict(cli.program, fields | group, layers) in ("right", "refused"), group
        elif len(group) > 1:
            groups += [dict(list(group.items())[start::2]) for start in (0, 1)]


@pytest.mark.parametrize("family", THOROUGH)
def test_fields_that_are_left_out(cli, family):
    for fields in configs.omissions_of(configs.small(configs.default_of(family))):
        assert verdict_on_omission(cli.program, fields) in ("right", "refused"), fields


@pytest.mark.parametrize("family", THOROUGH)
def test_defaults_that_follow_from_other_fields(cli, family):
    shorts = configs.short_configs_of(configs.default_of(family))
    verdicts = {json.dumps(short): verdict_on_omission(cli.program, short) for short in shorts}
    assert not {short: v for short, v in verdicts.items() if v not in ("right", "refused")}


TINY = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 6, "pad_token_id": 0}
TINY_GQA = TINY | {"num_key_value_heads": 2, "intermediate_size": 64}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 3}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("phi3", TINY_GQA | {"head_dim": 128}),
        ("qwen2_5_omni_text", TINY_GQA | {"head_dim": 128}),
        ("ergo", TINY_GQA | {"local_attention_window": 5, "global_attention_every_n_layers": 3}),
        ("hyperclovax", TINY_GQA),
        ("muse_glimmer_text", TINY_GQA | {"sliding_window": 5}),
        ("mistral", TINY_GQA | ALTERNATING | {"head_dim": 64}),
        ("qwen3_moe", TINY_GQA | ALTERNATING | {"use_sliding_window": True, "num_experts": 8}),
        ("nemotron_h", TINY_GQA | {"hybrid_override_pattern": "M*-*M-"}),
        ("lfm2", TINY_GQA | {"full_attn_idxs": [1, 3]}),
        (
            "gpt_neo",
            {"num_layers": 4, "window_size": 5, "attention_types": [[["local", "global"], 2]]},
        ),
        ("deberta-v2", TINY | {"attention_head_size": 32}),
        ("bert", TINY | {"is_decoder": True, "is_causal": False}),
        ("bert", TINY | {"is_causal": True}),
        ("falcon", TINY | {"multi_query": False, "alibi": True, "n_embed": 512}),
        ("mpt", {"d_model": 256, "n_heads": 4, "n_layers": 2, "softmax_scale": 0.3}),
    ],
)
def test_short_configs_that_must_be_served(cli, family, fields):
    fields = fields | {"model_type": family}
    assert verdict(cli.program, fields, observe(fields)) == "right"


@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_a_bare_thinker_has_its_default_language_model(cli, family):
    fields = {"model_type": family, "thinker_config": {}}
    assert verdict_on_omission(cli.program, fields) == "right"


@pytest.mark.parametrize(
    ("family", "says"),
    [
        ("t5", "'t5' isn't verified(.|\n)*--heads 8 (.|\n)*a relative position bias"),
        ("paligemma", "'paligemma' isn't verified"),
    ],
)
def test_attention_that_no_flags_describe(cli, family, says):
    transformers.AutoConfig.for_model(family).save_pretrained(".")
    cli.refuses("graph", "--model", ".", says=says)


def test_no_family_is_listed_twice_or_unknown():
    assert len(set(FAMILIES)) == len(FAMILIES) > 400
    assert set(FAMILIES) <= set(transformers.CONFIG_MAPPING.keys())
