"""Configs of a Transformers family: its own, a small one, and that with other values."""

import contextlib
import inspect
import json
import random
import re

import transformers
from model_probe import NESTS, TOKENS, class_of, config_of

COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "encoder_attention_heads",
    "attention_heads",
)
WIDTHS = ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "embed_dim")
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7}
ROTARY = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {"rope_parameters": ROTARY | {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}}
COMPRESSED = ["compressed_sparse_attention", "heavily_compressed_attention"]

# With these a query chooses fewer keys than there are tokens.
FEW_KEYS = {
    "index_topk": 4,
    "index_kpool": 2,
    "index_topk_blocks": 2,
    "index_block_size": 3,
    "index_num_local_tokens": 2,
    "index_num_sink_tokens": 1,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
    "compress_rates": dict(zip(COMPRESSED, [1, 5], strict=True)),
    "index_layers": None,  # which follows from the layers, as this does
    "kv_source_layers": None,
}

# What the default config of a family lacks to run.
MISSING = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2048, "ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"layer_types": [*COMPRESSED, "sliding_attention"], "num_hidden_layers": 3}
    | {"mlp_layer_types": None},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 30},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "chameleon": {"vocabulary_map": {"<image>": 2}},
    "glm4v_text": MROPE,
    "glm_image_text": MROPE,
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": MROPE | {"head_dim": 128},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "bamba": {"attn_layer_indices": [1, 4]},
    "qwen3_omni_moe_text": {"head_dim": 128},
}

# Each field that `--model` knows in some family, with values to try in all.
KNOWN = {
    name: values
    for names, values in {
        " ".join([*HEADS, "decoder_attention_heads"]): [4],
        "num_key_value_heads num_kv_heads n_head_kv n_kv_heads kv_n_heads": [1, 2],
        " ".join(WIDTHS): [3072],
        "head_dim attention_head_dim d_kv d_head kv_channels global_head_dim v_head_dim": [112],
        "qk_nope_head_dim qk_rope_head_dim kv_lora_rank": [32],
        "multi_query new_decoder_architecture attention_k_eq_v alibi use_alibi": [True, False],
        "is_causal is_decoder scale_attn_weights use_sliding_window": [True, False],
        "use_bidirectional_attention": [True, False, "all", "vision"],
        "query_pre_attn_scalar": [50],
        "attention_multiplier softmax_scale": [0.3],
        "attn_logit_softcapping attention_logit_cap": [7.0, None],
        "sliding_window sliding_window_size window_size attention_window_size": [5, None],
        "local_attention attention_chunk_size": [10],
        "sliding_window_pattern _sliding_window_pattern global_attn_every_n_layers": [3, 5],
        "max_window_layers no_rope_layer_interval full_attention_interval": [3],
        "num_global_key_value_heads": [2],
        "position_embedding_type": ["alibi", "relative_key", "rotary"],
        "rope_parameters rope_scaling": [YARN],
    }.items()
    for name in names.split()
}
LISTS = ("layer_types", "attention_layers", "layers_block_type", "block_types", "no_rope_layers")
# Changes that matter only together, or that a model can run only together.
TOGETHER = [
    {"is_decoder": True, "is_causal": False},
    {"multi_query": False, "num_kv_heads": None},
    {"multi_query": False, "new_decoder_architecture": True, "num_kv_heads": None},
    {"segment_means_seq_len": TOKENS, "num_landmarks": 5},
]
UNRELATED = re.compile(
    r"dropout|drop_|_eps|epsilon|token|vocab|intermediate|expert|init|_act|router|tie_|loss|label|"
    r"^output_|^return_|dtype|version|_name|architectures|model_type|problem_type|mamba|conv|ffn|"
    r"feed_forward|use_cache|moe|mask_(time|feature)|codevector|summary_|^decoder_(?!attention)|tdnn|adapter"
)


def saved(config):
    return json.loads(json.dumps(config.to_dict()))


def nest_of(fields):
    return next((name for name in NESTS if isinstance(fields.get(name), dict)), None)


def completed(fields):
    fields = fields | MISSING.get(fields.get("model_type"), {})
    return fields | {nest: completed(fields[nest])} if (nest := nest_of(fields)) else fields


def default_of(model_type):
    return completed(saved(transformers.CONFIG_MAPPING[model_type]()) | {"model_type": model_type})


def small(fields):
    """Few layers, and every window on and short enough for a few tokens to show it."""
    if nest := nest_of(fields):
        return fields | {nest: small(fields[nest])}
    fields = {
        name: value for name, value in fields.items() if not re.search("^_?out_|^stage_n", name)
    }
    count = next((fields[name] for name in COUNTS if isinstance(fields.get(name), int)), 0)
    varies = re.compile("window|local|pattern|interval|period|every|_types?$|_indices|_layers_")
    kept = (
        8
        if any(varies.search(name) for name in fields if name not in ("model_type", "problem_type"))
        else 2
    )
    for name, value in fields.items():
        if name in COUNTS and count > kept:
            fields[name] = kept
        elif isinstance(value, list) and len(value) == count > kept:
            fields[name] = value[:kept]
        elif name == "per_layer_config" and value:
            fields[name] = {layer: own for layer, own in value.items() if int(layer) < kept}
            fields[name].setdefault(f"{kept - 1:02}", value[max(value)])  # Gemma 4 ends alike
        elif name == "max_window_layers":
            fields[name] = 5
        elif name == "num_kv_shared_layers" and value:
            fields[name] = 2
        elif type(value) is int and value > 6 and re.search("window|local_att|chunk_size", name):
            fields[name] = 6
    fields |= {name: value for name, value in FEW_KEYS.items() if name in fields}
    if "use_sliding_window" in fields:
        fields |= {"use_sliding_window": True, "sliding_window": 6, "layer_types": None}
    if "attention_types" in fields:
        fields["attention_types"] = [[["global", "local"], kept // 2]]
    if all(type(fields.get(name)) is int for name in ("image_size", "patch_size")):
        fields["image_size"] = 4 * fields["patch_size"]
    if "max_source_positions" in fields:
        fields["max_source_positions"] = TOKENS
    return saved(config_of(fields)) | {"model_type": fields["model_type"]}


def changed(fields, change):
    """MPT and DBRX keep some of their fields in `attn_config`."""
    inner = {name: change[name] for name in fields.get("attn_config", {}) if name in change}
    outer = {name: value for name, value in change.items() if name not in inner}
    return fields | outer | ({"attn_config": fields["attn_config"] | inner} if inner else {})


def without(fields, name):
    return {
        key: without(value, name) if key == "attn_config" else value
        for key, value in fields.items()
        if key != name
    }


def flat(fields):
    return fields | fields.get("attn_config", {})


def count_of(fields):
    count = next((fields[name] for name in COUNTS if isinstance(fields.get(name), int)), 0)
    return count or len(fields.get("layers_block_type") or [])


def shaped_values_for(name, count):
    """For the fields that take no plain number or switch."""
    odd = [layer % 2 for layer in range(count)]
    kinds = [["linear_attention", "full_attention"][is_odd] for is_odd in odd]
    return {
        "attention_types": [
            [[["local", "global"], count // 2]],
            [[["local"], 1], [["global"], count - 1]],
        ],
        "attention_windows": [[3 * is_odd for is_odd in odd]],
        "compress_ratios": [[[0, 4, 128][layer % 3] for layer in range(count + 1)]],
        "full_attn_idxs": [[1, count - 1]],
        "hybrid_override_pattern": [("M*-*" * count)[:count]],
        "layer_types": [kinds],
        "layers_block_type": [kinds],
        "linear_attn_config": [{"full_attn_layers": [1], "kda_layers": [*range(2, count + 1)]}],
        "pos_att_type": [["p2c", "c2p"], "c2p"],
        "sparse_attention_config": [
            {"sparse_attention_freq": odd},
            {"sparse_attention_freq": odd, "sparse_block_size": 4, "sparse_topk_blocks": 3},
        ],
        "use_dsa": [True, False, None],
    }.get(name, [])


def values_for(name, value):
    if name in ("rope_parameters", "rope_scaling"):
        yarn = (value or ROTARY) | YARN | {"original_max_position_embeddings": 64}
        return [yarn, yarn | ROTARY]
    if name == "use_bidirectional_attention" and isinstance(value, str):
        return ["all", None]
    if name in KNOWN:
        return KNOWN[name]
    if name == "num_attention_heads_per_layer":
        return [[heads << layer % 2 for layer, heads in enumerate(value)]]
    if name in LISTS and isinstance(value, list):
        return [value[::-1], None]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [3, 2 * value]
    return [0.37 * value + 0.11] if isinstance(value, float) else [3] if value is None else []


def changes_of(fields):
    """One of the config's own fields at a time."""
    for name, value in flat(fields).items():
        if name in KNOWN or not UNRELATED.search(name):
            yield from ({name: other} for other in values_for(name, value) if other != value)


def foreign_changes_of(fields):
    """Fields of other families, which configs often carry, and which some code reads."""
    for name in KNOWN:
        if name not in flat(fields):
            yield from ({name: value} for value in values_for(name, None)[:2])


def mixed_changes_of(fields, count):
    """Several fields at once, and no list of the layers in half of them."""
    rng = random.Random(0)
    changes = [change for change in changes_of(fields) if next(iter(change)) in KNOWN]
    if isinstance(fields.get("layer_types"), list):
        kinds = ["sliding_attention", "full_attention"] * (len(fields["layer_types"]) // 2)
        yield {"layer_types": kinds, "sliding_window": 5}
    for number in range(count):
        change = {"layer_types": None} if number % 2 and "layer_types" in fields else {}
        for one in rng.sample(changes, min(3, len(changes))):
            change |= one
        yield change


def keywords_of(fields):
    """What a family's code looks for in a config, and doesn't save: old names and options."""
    config = config_of(fields)
    classes = [kind for kind in type(config).__mro__ if ".models." in kind.__module__]
    source = "".join(map(inspect.getsource, [*classes, inspect.getmodule(class_of(config))]))
    patterns = [
        r'(?:getattr|hasattr)\(\s*(?:self\.)?config,\s*"(\w+)"',
        r'kwargs\.(?:pop|get)\(\s*"(\w+)"|"(\w+)" (?:not )?in kwargs',
    ]
    names = set(re.findall(patterns[0], source)) | set(config.attribute_map)
    for kind in classes:
        names |= {a or b for a, b in re.findall(patterns[1], inspect.getsource(kind))}
    return sorted(name for name in names - set(fields) if not UNRELATED.search(name))


def unlisted(fields):
    """With no list of the layers, other fields give their pattern and their sizes."""
    return {
        name: value for name, value in fields.items() if name not in (*LISTS, "per_layer_config")
    }


def keyword_variants_of(fields):
    for name in keywords_of(fields):
        values = shaped_values_for(name, count_of(fields)) or values_for(name, None)
        for spellings in (HEADS, WIDTHS):
            if name in spellings:
                values = [2 * fields[own] for own in spellings if fields.get(own)][:1]
        yield from ((fields if name in LISTS else unlisted(fields)) | {name: v} for v in values)


def subtle_variants_of(fields):
    """What no single plain value in one of the config's own fields brings out."""
    count, bare = count_of(fields), unlisted(fields)
    for name in fields:
        if name not in LISTS:
            yield from (bare | {name: value} for value in shaped_values_for(name, count))
    yield from (fields | change for change in TOGETHER if next(iter(change)) in fields)
    yield from (fields | {name: None} for name in ("is_causal", "per_layer_config"))
    yield from (
        fields | {name: values_for(name, None)[0]}
        for name in fields.get("attn_config", {})
        if name in KNOWN
    )
    if "sliding_window" in fields:
        kinds = ["full_attention", "sliding_attention"] * (count // 2)
        yield fields | {"layer_types": kinds, "sliding_window": 5}
    # A rotary embedding may fit only the usual head size, which then stays while the width grows.
    if "hidden_size" in fields and "num_attention_heads" in fields and "head_dim" not in fields:
        size = fields["hidden_size"] // fields["num_attention_heads"]
        yield fields | {"head_dim": size, "hidden_size": 2 * fields["hidden_size"]}


def filled(fields):
    """As Transformers would save it after loading it, or nothing if it can't load it."""
    with contextlib.suppress(Exception):
        return saved(config_of(fields)) | {"model_type": fields["model_type"]}
    return None


def omissions_of(fields):
    """Configs that leave fields to their defaults, as the published `text_config`s do."""
    family = {"model_type": fields["model_type"]}
    if nest := nest_of(fields):
        yield family | {nest: {"model_type": fields[nest]["model_type"]}}
        yield family | {nest: without(fields[nest], "model_type")}
        yield without(fields[nest], "model_type") | family
        return
    yield family
    for name in flat(fields):
        if name in KNOWN or name in LISTS or name == "per_layer_config":
            yield without(fields, name)


def resized(fields):
    """Only sizes, and unusual ones, so that no default that follows from them passes for fixed."""
    family = {"model_type": fields["model_type"]}
    if nest := nest_of(fields):
        return family | {nest: without(resized(fields[nest]), "model_type")}
    factors = dict.fromkeys(HEADS, 2) | dict.fromkeys(WIDTHS, 3)
    sizes = {
        name: factors[name] * size
        for name, size in fields.items()
        if name in factors and type(size) is int
    }
    return family | sizes | {name: 7 for name in COUNTS if name in fields}


def short_configs_of(fields):
    """Configs with a few fields, from which Transformers works out the others."""
    short = resized(fields)
    yield short
    if nest_of(fields):
        return
    usual = filled(short) or {}
    for change in changes_of(fields):
        ((name, value),) = change.items()
        if name in (*HEADS, *WIDTHS, *COUNTS, *LISTS) or name not in usual:
            continue
        whole = filled(short | change) or usual
        if without(whole, name) != without(usual, name) or (name in KNOWN and type(value) is bool):
            yield short | change


def unlisted_variants_of(fields):
    if "layer_types" not in fields:
        return
    fields = unlisted(fields)
    for name, values in KNOWN.items():
        if re.search("pattern|every|interval|_layers|global", name):
            yield fields | {name: values[-1]}
    yield fields | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
