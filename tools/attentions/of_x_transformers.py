"""A decoder layer of x-transformers, with each of the options that change its attention."""

import functools
from typing import Any

import torch
from x_transformers import Decoder

from attentions.layers import Build, Layer
from families.building import sharpen

_SWITCHES = (
    *("rotary_pos_emb", "rotary_xpos", "alibi_pos_bias", "rel_pos_bias", "dynamic_pos_bias"),
    *("cross_attend", "residual_attn", "attn_flash", "attn_one_kv_head", "attn_qk_norm"),
    *("attn_add_zero_kv", "attn_head_scale", "attn_gate_values", "attn_softclamp_logits"),
    *("attn_l2_distance", "attn_sigmoid", "attn_selective", "attn_use_cope", "attn_cog_signed"),
    *("attn_head_learned_sink", "attn_pre_talking_heads", "attn_laser"),
    "attn_data_dependent_alibi",
)
_OPTIONS: dict[str, dict[str, Any]] = {"plain": {}, **{x: {x: True} for x in _SWITCHES}}
_OPTIONS |= {
    name: {name: value}
    for name, value in (
        ("attn_kv_heads", 2),
        ("attn_num_mem_kv", 3),
        ("attn_sparse_topk", 8),
        ("attn_max_attend_past", 6),
    )
}


def _build(settings: dict[str, Any]) -> Layer:
    module = Decoder(dim=32, depth=1, heads=4, attn_dim_head=16, verbose=False, **settings)
    with torch.no_grad():
        sharpen(module)
    x, context = torch.randn(2, 2, 21, 32).bfloat16()
    options = {"context": context} if "cross_attend" in settings else {}
    return Layer(module.eval().bfloat16(), (x,), options)


def layers() -> dict[str, Build]:
    return {name: functools.partial(_build, settings) for name, settings in _OPTIONS.items()}
