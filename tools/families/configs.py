"""Shrinks any model type's default config, going by the names of its fields."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from families.exceptions import FIELDS, RESNET

VOCABULARY, WIDTH, WINDOW = 256, 64, 6
_LAYERS = r"(\w+_)?(layers?|depth)|num_blocks"
_NOT_LAYERS = (
    r".*(shared|window|dense|feat_extract|nextn|mtp|max_depth|every|freq|per_|select|feature_).*"
)
_NOT_DERIVED = "num_key_value_heads", "head_dim"
# Some defaults leave these out, and the model then can't be built.
_MISSING = {"vocab_size": VOCABULARY, "moe_intermediate_size": WIDTH, "n_shared_experts": 1}
_MISSING |= {"n_routed_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2}
_PLANS = "layer_types", "mlp_layer_types", "layers_block_type", "indexer_types"
# The first pattern that a field's whole name matches gives its greatest value.
_SHORT = {
    r".*vocab_size(_per_layer_input|_base)?": VOCABULARY,
    r".*(intermediate|ffn|mlp|feedforward|feed_forward)_(hidden_)?(size|dim)(_mlp)?|d_ff": WIDTH,
    r"(.*_)?experts_per_tok|moe_top_?k|moe_k|top_k(_experts)?": 2,
    r"(n|num|moe_num)_(\w+_)?experts": 4,
    r"mm_tokens_per_image|num_filters": 4,
    r"codebook_size|num_embeddings|base_channels": 32,
    r"n_group|topk_group": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
    r"index_topk|indexer_budget": 8,
    r"index_kpool|index_topk_blocks": 2,
    r"index_block_size": 4,
    r"latent_query_num": 4,
    r"max_source_positions": 48,
    r"(mamba_)?chunk_size|num_(queries|query_tokens)": 16,
}


def _narrow(heads: int, size: int, group: int) -> dict[str, int]:
    widths = r".*(hidden|embed|embedding|projection|proj|output|out|emb)_(size|dim)(_global)?"
    widths += r"|adapter_input_size|projector_input_dim|upsample_groups|codebook_dim"
    widths += r"|vector_quantization_hidden_dimension"
    return _SHORT | {
        r".*(key_value|kv)_heads": heads // group,
        r"mamba_d_ssm": 2 * heads * size,
        r"mamba_d_head": 2 * size,
        r"n_groups": 1,
        r"(.*_)?heads?": heads,
        r"qk_(nope|rope)_head_dim|rotary_dim": size // 2,
        r"global_head_dim": 2 * size,
        r".*head_dim|d_kv|d_head|dim_head|kv_channels|.*_d_state|.*state_size": size,
        widths + r"|d_model|n_embd|dim|.*_lora_rank|hidden_size_per_layer_input": heads * size,
    }


def _depth(config: Any) -> int:
    """The fewest layers that include one of each kind."""
    plans = [plan for name in _PLANS if isinstance(plan := getattr(config, name, None), list)]
    return min(8, max([2, *(plan.index(kind) + 1 for plan in plans for kind in plan)]))


def _value(name: str, value: Any, config: Any, rules: dict[str, int]) -> Any:
    if type(value) is int and re.fullmatch(r".*token_(id|index)|.*_patch_id", name):
        return value if value < VOCABULARY else VOCABULARY // 2 + value % (VOCABULARY // 2)
    if isinstance(value, list) and name.endswith("token_id"):
        return [_value(name, x, config, rules) for x in value]
    if type(value) is float and re.fullmatch(r"att.*(softcapping|softcap|logit_cap)", name):
        return 1.5
    if isinstance(value, list | tuple) and name == "depths":
        return [min(x, 2) for x in value]
    if isinstance(value, list | tuple) and len(value) == vars(config).get("num_hidden_layers"):
        return value[: _depth(config)] if name not in ("out_indices", "patch_size") else value
    if type(value) is not int:
        return value
    if re.fullmatch(_LAYERS, name) and not re.fullmatch(_NOT_LAYERS, name):
        return min(value, _depth(config))
    if name == "image_size" and type(patch := getattr(config, "patch_size", None)) is int:
        return min(value, (8 if patch > 4 else 32) * patch)
    if name == "image_size" and not hasattr(config, "patch_size"):
        return min(value, 224)
    return min([value, *[top for x, top in rules.items() if re.fullmatch(x, name)][:1]])


def _shrunk(config: Any, rules: dict[str, int], deep: bool) -> Any:
    """`deep` keeps all layers. What the class derives, such as their kinds, is left to it."""
    kind, fields = type(config), {}
    if kind.model_type == "timm_backbone":  # which needs another package
        return CONFIG_MAPPING["resnet"](**RESNET, out_indices=config.out_indices)
    for name, parameter in inspect.signature(kind.__init__).parameters.items():
        value = vars(config).get(name)
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrunk(value, rules, deep)
        elif value is None and name in _MISSING:
            fields[name] = _MISSING[name]
        elif value is not None and (parameter.default is not None or name in _NOT_DERIVED):
            keeps = deep and (isinstance(value, list | tuple) or re.fullmatch(_LAYERS, name))
            fields[name] = value if keeps else _value(name, value, config, rules)
    if hasattr(config, "_out_indices"):  # a backbone
        fields["out_indices"] = config.out_indices
        if "num_hidden_layers" in fields and not deep:
            count = len(config.out_indices)
            fields |= {"num_hidden_layers": count + 1, "out_indices": [*range(2, count + 2)]}
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:  # MLA has no groups
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    fields |= FIELDS.get(kind.model_type, {})
    return kind(**fields)


def candidates(model_type: str) -> Iterator[Any]:
    """Ways to make the type's config, from the smallest. Each may raise."""
    kind = CONFIG_MAPPING[model_type]

    def default() -> Any:
        return kind(**FIELDS.get(model_type, {}))

    small = _narrow(4, 16, 2)
    ways = [(small, False), (_narrow(4, 16, 1), False), (small, True)]
    ways += [(_narrow(2, size, 2), False) for size in (64, 128)]  # as some rotary tables need
    for rules, deep in *ways, (_SHORT, False), (_SHORT, True):
        yield functools.partial(lambda *x: _shrunk(default(), *x), rules, deep)
