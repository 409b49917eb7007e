"""Sorts the keywords that reach a layer's attention and that attnc doesn't apply."""

from collections.abc import Mapping
from typing import Any

from attnc._errors import UnsupportedError

# A model passes all of its call's keywords down to its layers. These mean nothing to attention,
# or have had their effect by then. Programs may add to the set.
UNRELATED_OPTIONS: set[str] = {
    *("position_ids", "cache_position", "seq_idx", "max_length_q", "max_length_k"),
    *("use_cache", "cache", "past_key_values", "past_key_value", "return_dict"),
    *("output_hidden_states", "output_router_logits", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "return_loss", "ignore_index"),
    *("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids"),
    *("encoder_hidden_states", "encoder_attention_mask", "position_embeddings"),
    *("pixel_values", "pixel_values_videos", "image_sizes", "interpolate_pos_encoding"),
    *("input_values", "input_features"),
    *("grid_thw", "image_grid_thw", "video_grid_thw", "return_shared_kv_states"),
    # Some models hand the keywords of `generate` to their encoder.
    *("max_new_tokens", "min_new_tokens", "max_length", "min_length", "do_sample", "num_beams"),
    *("output_logits", "output_scores", "return_dict_in_generate", "generation_config"),
    *("cache_implementation", "disable_compile", "pad_token_id", "eos_token_id"),
}

_EAGER = 'load the model with attn_implementation="eager"'
_PAGED = (
    "that is for continuous batching; start it by generate_batch() or init_continuous_batching()"
)
_REASONS = {
    "output_attentions": f"attnc never stores the attention weights; {_EAGER}",
    "head_mask": f"attnc applies no head mask; zero those heads' output weights, or {_EAGER}",
    "block_indices": f'attnc takes no list of blocks from a model; {_EAGER} or "sdpa"',
    "read_index": _PAGED,
    "write_index": _PAGED,
    "block_table": _PAGED,
}


def check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is None or value is False or name in UNRELATED_OPTIONS:
            continue
        reason = _REASONS.get(name) or (
            "attnc doesn't know that option. If attention doesn't depend on it, add its name to "
            f"attnc.transformers.UNRELATED_OPTIONS; otherwise {_EAGER}"
        )
        raise UnsupportedError(f"the model passed {name} to its attention, but {reason}")
