"""The masks and mods of the attn-gym package, as it makes them."""

import importlib

import pytest
import torch
from attention_checks import random_inputs
from variant_checks import check_flex

pytest.importorskip("attn_gym")

BATCH, HEADS, LENGTH = 2, 2, 256


def gym(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"attn_gym.{module}"), name)


def ints(*values):
    return torch.tensor(values)


def below(limit, *shape):
    return torch.randint(limit, shape)


def causal():
    return gym("masks.causal.causal_mask")


ARGUMENTS = {
    "masks.batchify.batchify_mask_mod": lambda: (causal(), 48),
    "masks.block_diffusion.generate_block_diffusion_mask": lambda: (128, 8),
    "masks.dilated_sliding_window.generate_dilated_sliding_window": lambda: (40, 3),
    "masks.document_mask.generate_doc_mask_mod": lambda: (causal(), ints(0, 30, 200, 256)),
    "masks.document_mask.generate_packed_causal_doc_mask_mod": lambda: (ints(0, 30, 200, 256),),
    "masks.flamingo.generate_vision_cross_attention_mask_mod": lambda: (
        ints((0, 90), (70, 250)),
        128,
    ),
    "masks.global_sliding_window.generate_global_sliding_window": lambda: (20, below(30, 256) == 0),
    "masks.jetspec.generate_jetspec_tree_causal_mask_mod": lambda: (20, below(2, 256, 256)),
    "masks.jetspec.generate_jetspec_training_mask_mod": lambda: (40, 16),
    "masks.natten.generate_natten": lambda: (16, 16, 5, 7),
    "masks.natten.generate_tiled_natten": lambda: (16, 16, 5, 5, 4, 4),
    "masks.natten.generate_morton_natten": lambda: (16, 16, 5, 5),
    "masks.prefix_lm.generate_prefix_lm_mask": lambda: (70,),
    "masks.shared_prefix.generate_shared_prefix_mask_mod": lambda: (
        ints(0, 90, 150, 256),
        ints(0, 0, 0),
    ),
    "masks.sliding_window.generate_sliding_window": lambda: (50,),
    "masks.sta.generate_sta_mask_mod_2d": lambda: ((12, 20), (4, 12), (4, 4), 16),
    "masks.sta.generate_sta_mask_mod_3d": lambda: ((4, 6, 10), (2, 6, 6), (2, 2, 2), 10),
    "masks.svg.generate_spatial_head_mask_mod": lambda: (16, 4, 60, 1, True, 16),
    "masks.svg.generate_temporal_head_mask_mod": lambda: (16, 4, 60, 1),
    "masks.vsa.generate_vsa_mask_mod": lambda: (below(8, BATCH, HEADS, 8, 3), 32, 1 + below(32, 8)),
    "masks.vsa.generate_vsa_padding_mask_mod": lambda: (1 + below(32, 8), 32),
    "mods.activation.generate_activation_score_mod": lambda: (),
    "mods.alibi.generate_alibi_bias": lambda: (HEADS,),
    "mods.graphormer.generate_graphormer_spatial_bias": lambda: (
        torch.randn(HEADS, 6),
        below(6, BATCH, LENGTH, LENGTH).int(),
    ),
    "mods.graphormer.generate_graphormer_edge_bias": lambda: (
        torch.randn(HEADS, 3, 5),
        below(5, BATCH, LENGTH, LENGTH, 3).int(),
        below(4, BATCH, LENGTH, LENGTH).int(),
    ),
    "mods.latent_attention.generate_mla_rope_score_mod": lambda: (
        torch.randn(BATCH, HEADS, LENGTH, 8),
        torch.randn(BATCH, 1, LENGTH, 8),
        HEADS,
        0.3,
    ),
    "mods.sandwich.generate_sandwich_bias": lambda: (HEADS, LENGTH),
    "mods.softcapping.generate_tanh_softcap": lambda: (2,),
}


def check(path, device):
    args = [x.to(device) if isinstance(x, torch.Tensor) else x for x in ARGUMENTS[path]()]
    role = "mask_mod" if path.startswith("masks") else "score_mod"
    check_flex(*random_inputs(device, BATCH, HEADS, LENGTH, LENGTH, 16), **{role: gym(path)(*args)})


@pytest.mark.parametrize("path", ARGUMENTS)
def test_matches(path):
    check(path, "cpu")


@pytest.mark.parametrize("name", ["doc_mask_mod", "morton_natten", "vsa_mask_mod"])
def test_matches_on_the_gpu(cuda, name):
    check(next(path for path in ARGUMENTS if path.endswith(f"generate_{name}")), cuda)


def test_approximate_soft_cap():
    mod = gym("mods.softcapping.generate_tanh_softcap")(2, approx=True)
    check_flex(*random_inputs("cpu", 1, 2, 40, 40, 16), score_mod=mod)
