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

LIST = Path(__file__).parents[2] / "tools/attnc/families.txt"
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

pytestmark = pytest.mark.filterwarnings("ignore")


def observed(fields):
    """Nothing, where Transformers can't run such a model."""
    try:
        return observe(fields)
    except Exception:
        return None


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
    verdicts = {}
    for variant in [*variants, *configs.unlisted_variants_of(fields)]:
        if layers := observed(variant):
            change = {name: value for name, value in variant.items() if fields.get(name) != value}
            verdicts[json.dumps(change)] = verdict(cli.program, variant, layers)
    assert "right" in verdicts.values()
    assert not {change: v for change, v in verdicts.items() if v not in ("right", "refused")}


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


@pytest.mark.parametrize(
    ("family", "says"),
    [
        ("t5", "'t5' isn't verified(.|\n)*--heads 8 (.|\n)*a relative position bias"),
        ("deepseek_v32", "--heads 128(.|\n)*a sparse choice of keys|indexed_attention"),
        ("deepseek_v4", "'heavily_compressed_attention' layers, which no standard graph"),
        ("paligemma", "'paligemma' isn't verified"),
    ],
)
def test_attention_that_no_flags_describe(cli, family, says):
    transformers.AutoConfig.for_model(family).save_pretrained(".")
    cli.refuses("graph", "--model", ".", says=says)


def test_no_family_is_listed_twice_or_unknown():
    assert len(set(FAMILIES)) == len(FAMILIES) > 400
    assert set(FAMILIES) <= set(transformers.CONFIG_MAPPING.keys())
