"""Each distinct eager attention of Transformers, with the inputs that a small model gives it."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.models.auto.configuration_auto import model_type_to_module_name

from attentions.layers import Build, Layer, is_float, output_and_gradients, reason_of
from attentions.sources import attention_classes
from families import configs, inputs
from families.building import build, model_class, sharpen

_MOST_WEIGHTS, _MOST_TYPES = 40_000_000, 6


class _Reached(BaseException):
    """Stops the model at the layer."""


def _stop(module: Any, args: Any, options: Any) -> None:
    raise _Reached(Layer(module, args, options))


def _models(model_type: str, reasons: list[str]) -> Iterator[Any]:
    kind = model_class(model_type)
    for config in configs.candidates(model_type) if kind else ():
        try:
            with torch.device("meta"):
                if sum(x.numel() for x in kind(config()).parameters()) > _MOST_WEIGHTS:
                    raise ValueError("it has too many weights")
            model = build(kind, config, "eager")
        except Exception as error:
            reasons.append(reason_of(error))
        else:
            sharpen(model)
            yield model


@torch.no_grad()
def _first_call(model_type: str, name: str, reasons: list[str]) -> Layer | None:
    for model in _models(model_type, reasons):
        own = [x for x in model.modules() if type(x).__name__ == name]
        if not own:
            reasons.append(f"the model of {model_type} has none")
            return None
        for layer in own:
            layer.register_forward_pre_hook(_stop, with_kwargs=True)
        for guess in inputs.guesses(model):
            try:
                model(**guess())
            except _Reached as reached:
                found: Layer = reached.args[0]
                for part in found.module.modules():  # with those that collect a model's outputs
                    part._forward_pre_hooks.clear()
                    part._forward_hooks.clear()
                return found
            except Exception as error:
                reasons.append(reason_of(error))
    return None


def _narrowed(x: torch.Tensor) -> torch.Tensor:
    """A finite mask stays finite."""
    if not x.is_floating_point():
        return x
    return x.where(x.isinf(), x.clamp(min=torch.finfo(torch.bfloat16).min)).bfloat16().detach()


def _build(places: list[tuple[str, str]]) -> Layer:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    reasons = ["no inputs reach it"]
    for model_type, name in places[:_MOST_TYPES]:
        if found := _first_call(model_type, name, reasons):
            given = tree_map_only(transformers.Cache, lambda _: None, found[1:])
            layer = Layer(found.module.bfloat16(), *tree_map_only(torch.Tensor, _narrowed, given))
            for states in [x for x in tree_leaves(layer[1:]) if is_float(x)][:1]:
                states.normal_()  # a random model's tokens may be too alike to have a gradient
            try:
                output_and_gradients(layer, torch.bfloat16)
                return layer
            except Exception as error:
                reasons.append(reason_of(error))
    raise ValueError(reasons[-1])


def layers() -> dict[str, Build]:
    root = Path(transformers.__file__).parent / "models"
    places: dict[str, list[tuple[str, str]]] = {}  # by their code
    types = sorted(transformers.CONFIG_MAPPING.keys(), key=model_type_to_module_name)
    for folder, group in itertools.groupby(types, model_type_to_module_name):
        own = sorted(group, key=len)
        for path in sorted((root / folder).glob("modeling_*.py")):
            for name, code in attention_classes(path):
                places.setdefault(code, []).extend((model_type, name) for model_type in own)
    return {".".join(x[0]): functools.partial(_build, x) for x in places.values()}
