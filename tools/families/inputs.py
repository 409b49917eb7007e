"""Guesses at a model's inputs, from the names of its parameters. The caller keeps what runs."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

BATCH, LENGTH = 2, 16
Inputs = dict[str, Any]


def _field(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these that the config, or else one of its parts, has."""
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return next((x for part in parts if part and (x := _field(part, *names))), default)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def tokens(*shape: int) -> Tensor:
    return torch.randint(5, 20, shape or (BATCH, LENGTH))


def _images(config: Any, takes: set[str]) -> Iterator[Inputs]:
    config = getattr(config, "vision_config", None) or config
    channels = _field(config, "num_channels", "in_channels", default=3)
    channels = channels if isinstance(channels, int) else 3
    size = _pair(_field(config, "image_size", default=128))
    patch = math.prod(_pair(_field(config, "patch_size", default=16))) * channels
    first = "hidden_states" if "pixel_values" not in takes else "pixel_values"
    for grid in {"grid_thw", "image_grid_thw"} & takes:
        grids = torch.tensor([[1, 4, 8], [1, 8, 4]])
        side = math.isqrt(patch // channels)
        frames = _field(config, "temporal_patch_size", default=1)
        for shape in (patch * frames,), (patch,), (2 * patch,), (channels, side, side):
            yield {first: torch.randn(64, *shape), grid: grids}
        yield {first: torch.randn(1, 64, channels, side, side), grid: grids}
    for places in {"pixel_position_ids", "image_position_ids"} & takes:
        grid_places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(BATCH, 1, 1)
        grid_places[1, 18:] = -1
        yield {first: torch.rand(BATCH, 36, patch), places: grid_places}
    if "spatial_shapes" in takes:
        keep = torch.arange(24) < torch.tensor([[24], [16]])
        sizes = {"spatial_shapes": torch.tensor([[4, 6], [4, 4]]), "pixel_attention_mask": keep}
        yield {first: torch.randn(BATCH, 24, patch), **sizes}
    if "flattened_patches" in takes:
        width = _field(config, "patch_embed_hidden_size") + 2
        patches = tokens(BATCH, LENGTH, width).float() / 10
        yield {"flattened_patches": patches, "attention_mask": torch.ones(BATCH, LENGTH)}
    if "target_sizes" in takes:
        side = math.isqrt(patch // channels)
        sizes = {"target_sizes": torch.tensor([[4, 8], [8, 4]], dtype=torch.int32)}
        yield {first: torch.randn(1, channels, side, 64 * side), **sizes}
    frames = _field(config, "num_frames", "frames_per_clip", default=2)
    for name in (
        {"pixel_values", "pixel_values_videos"} & takes
        if "pixel_values" not in takes
        else ["pixel_values"]
    ):
        sizes = {"image_sizes": torch.tensor([size] * BATCH)} if "image_sizes" in takes else {}
        for outer in (), (1,), (frames,), (1, _field(config, "max_num_tiles", default=1)):
            yield {name: torch.randn(BATCH, *outer, channels, *size), **sizes}
    if "pixel_values" in takes:
        yield {first: torch.randn(BATCH, math.prod(size) * channels // patch, patch)}


def _sounds(config: Any, takes: set[str]) -> Iterator[Inputs]:
    names = "feature_projection_input_dim", "num_mel_bins", "input_feat_per_channel", "input_size"
    bins = _field(config, *names, "input_feat_size", "feature_size", "input_dim", default=80)
    frames = 2 * _field(config, "max_source_positions", default=48)
    if "input_features" in takes:
        for shape in (
            (96, bins),
            (bins, 96),
            (bins, frames),
            (1, 96, bins),
            (96, 4 * bins),
            (bins, 200),
        ):
            features = {"input_features": torch.randn(BATCH, *shape)}
            yield features
            for name in sorted({"input_features_mask", "attention_mask"} & takes):
                steps = shape[-1] if shape[0] == bins else shape[-2]
                yield features | {name: torch.ones(BATCH, steps, dtype=torch.long)}
    if {"hidden_states", "mask"} <= takes:
        yield {"hidden_states": torch.randn(BATCH, 96, bins)}
    if "input_values" in takes:
        for wave in (6400,), (1, 19200), (_field(config, "max_length", default=96), bins):
            yield {"input_values": torch.randn(BATCH, *wave)}


def _series(config: Any, takes: set[str]) -> Iterator[Inputs]:
    if "past_values" not in takes:
        return
    steps = _field(config, "context_length", default=64)
    if "past_time_features" in takes:
        past = torch.randn(BATCH, steps + max(config.lags_sequence))
        ahead = torch.randn(BATCH, config.prediction_length)
        yield {
            "past_values": past,
            "past_observed_mask": torch.ones_like(past),
            "past_time_features": past[..., None],
            "future_values": ahead,
            "future_time_features": ahead[..., None],
        }
    yield {
        "past_values": torch.randn(BATCH, steps, _field(config, "num_input_channels", default=1))
    }
    past = torch.randn(BATCH, steps)
    others = {"freq": torch.zeros(BATCH, 1, dtype=torch.long), "past_values_padding": 0 * past}
    yield {"past_values": past} | {name: x for name, x in others.items() if name in takes}


def _with_placeholders(model: Any, image: Inputs, others: Inputs, takes: set[str]) -> Inputs:
    """Text in which a token stands for each of the image's features."""
    image = _completed(image, model, takes)
    wanted = inspect.signature(model.get_image_features).parameters
    features = model.get_image_features(**{x: image[x] for x in image if x in wanted})
    features = getattr(features, "pooler_output", features)
    features = [features] if isinstance(features, Tensor) else features
    count = sum(x.numel() // x.shape[-1] for x in features) // BATCH
    ids = tokens(BATCH, LENGTH + count)
    ids[:, 8 : 8 + count] = placeholder = _field(
        model.config, "image_token_id", "image_token_index"
    )
    kinds = dict.fromkeys(
        {"token_type_ids", "mm_token_type_ids"} & takes, (ids == placeholder).long()
    )
    return {"input_ids": ids, **image, **kinds, **others}


def _completed(inputs: Inputs, model: Any, takes: set[str]) -> Inputs:
    """With what some models can't do without."""
    config, inputs = model.config, dict(inputs)
    if "mask" in takes:
        inputs |= {"mask": None}
    if "image_embeds_position_mask" in takes and "pixel_values" in inputs:
        places = (torch.arange(LENGTH) < config.latent_query_num).expand(BATCH, -1)
        inputs |= {"image_embeds_position_mask": places}
    if "cross_attention_mask" in takes and "pixel_values" in inputs:
        seen = torch.arange(inputs["input_ids"].shape[1])[:, None, None] > 5
        inputs |= {"cross_attention_mask": seen.expand(BATCH, -1, 1, 4).long()}
    if "image_attention_mask" in takes and "pixel_values" in inputs:
        inputs |= {"image_attention_mask": tokens(BATCH, LENGTH, 1) > 8}
    if "qformer_input_ids" in takes:
        inputs |= {"qformer_input_ids": tokens(BATCH, 5)}
    if "merge_sizes" in takes:
        inputs |= {"merge_sizes": torch.tensor([2, 2])}
    if "aspect_ratio_ids" in takes and "pixel_values" in inputs:
        tiles = torch.ones(BATCH, 1, _field(config, "max_num_tiles"), dtype=torch.long)
        tiles[1, 0, 2:] = 0
        inputs |= {"aspect_ratio_ids": tiles[..., 0], "aspect_ratio_mask": tiles}
    if "input_features" in inputs and "feature_lens" in takes:
        inputs |= {"input_features": torch.cat([*inputs["input_features"]], -1)}
        inputs |= {"feature_lens": torch.tensor([96, 96])}
    return inputs


def guesses(model: Any) -> Iterator[Callable[[], Inputs]]:
    """Those that reach the most of the model come first. Making one may raise."""
    config, takes = model.config, set(inspect.signature(model.forward).parameters)
    decoder = {"decoder_input_ids": tokens(BATCH, 9)} if "decoder_input_ids" in takes else {}
    if decoder and (books := _field(config, "num_codebooks")):
        decoder = {"decoder_input_ids": tokens(BATCH * books, 9)}
    media = [x for source in (_images, _sounds, _series) for x in source(config, takes)]
    texts: list[Inputs] = []
    if "input_ids" in takes:
        books = _field(config, "num_codebooks", "n_codebooks", "num_channels", default=1)
        boxes = {"bbox": tokens(BATCH, LENGTH, 4).sort().values} if "bbox" in takes else {}
        texts = [{"input_ids": tokens(), **boxes}, {"input_ids": tokens(BATCH, LENGTH, books)}]
        texts.append({"input_ids": tokens(BATCH * books, LENGTH)})
        if hasattr(model, "get_image_features"):
            for image in _images(config, takes):
                yield functools.partial(_with_placeholders, model, image, decoder, takes)
    width = _field(config, "hidden_size", "d_model", default=1)
    names = ["inputs_embeds", "hidden_states", "query_embeds"]
    states = [{name: torch.randn(BATCH, LENGTH, width)} for name in names if name in takes]
    if "encoder_hidden_states" in takes:
        context = torch.randn(BATCH, 7, _field(config, "encoder_hidden_size", default=width))
        states += [x | {"encoder_hidden_states": context} for x in texts[:1] + states]
    for inputs in [text | x for text in texts[:1] for x in media] + texts + media + states:
        yield functools.partial(_completed, inputs | decoder, model, takes)


def padded(model: Any, inputs: Inputs) -> Iterator[tuple[Inputs, Tensor]]:
    """The second sequence is padded on the right, and in text, the first on the left."""
    name, first = next(iter(inputs.items()))
    takes = inspect.signature(model.forward).parameters
    masks = [x for x in ("attention_mask", "input_features_mask", "padding_mask") if x in takes]
    if not masks or name.startswith("pixel_values") or len(first) != BATCH:
        return
    for length in first.shape[1:]:
        keep = torch.ones(BATCH, length, dtype=torch.long)
        keep[1, -max(3, length // 20 * (name != "input_ids") * 5) :] = 0
        if name == "input_ids":
            keep[0, :4] = 0
        yield inputs | {masks[0]: keep}, keep
