"""What the rules for shrinking don't find, and options that a type's defaults leave off."""

from typing import Any

RESNET = {"embedding_size": 8, "hidden_sizes": [32] * 4, "depths": [1] * 4}

_SHARED_KEYS: dict[str, Any] = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED_KEYS |= {"layer_types": 2 * ["sliding_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}

# Each key lists the model types that take those fields.
_GROUPS: dict[str, dict[str, Any]] = {
    "gemma4_text gemma4_unified_text": _SHARED_KEYS,
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 64},
    "qwen2 qwen3 qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 6},
    "mixtral phi3 phimoe starcoder2 doge step3p5": {"sliding_window": 6},
    "recurrent_gemma": {"num_hidden_layers": 3, "attention_window_size": 6},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2 lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "deepseek_ocr2_text": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "chameleon emu3": {"vocabulary_map": {"<image>": 200, "<|extra_200|>": 201}},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "minimax_m3_vl_text": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "index_n_heads": 2,
    },
    "blip-2 instructblip instructblipvideo": {"image_token_index": 200, "video_token_index": 201},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_head": 32},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "llama4_vision_model": {"intermediate_size": 256},
    "clap_audio_model": {"num_attention_heads": [1, 2, 4, 8], "patch_embeds_hidden_size": 8},
    "align": {"projection_dim": 80},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "xmod": {"default_language": "en_XX"},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "t5gemma2_text t5gemma2_decoder t5gemma2_encoder": {"dropout_rate": 0.0},
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": 200},
    "autoformer informer time_series_transformer": {
        "prediction_length": 8,
        "context_length": 16,
        "num_time_features": 1,
    },
    "align_vision_model": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "swin swinv2": {"embed_dim": 16, "num_heads": [1, 2, 4, 8]},
    "florence_vision": {"embed_dim": [16] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4},
    "xclip_vision_model": {"num_frames": 2},
    "rt_detr rt_detr_v2 pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4": {
        "decoder_in_channels": [64] * 3
    },
}
FIELDS = {name: fields for names, fields in _GROUPS.items() for name in names.split()}
