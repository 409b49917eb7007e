"""Builds a model type with random weights that make a fault in its attention show."""

import contextlib
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

_TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MULTIMODAL_LM",
    "CAUSAL_LM",
)


def model_class(model_type: str) -> Any:
    """One that generates, if the type has one. Some types are only parts, with no class."""
    encodes = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    tasks = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in (_TASKS[:-1] if encodes else _TASKS)]
    tasks += "MODEL_MAPPING_NAMES", *(x for x in vars(modeling_auto) if x.endswith("ING_NAMES"))
    config = transformers.CONFIG_MAPPING[model_type]
    for task in tasks:
        names = getattr(modeling_auto, task, {}).get(model_type)
        if names and task.startswith("MODEL"):
            kind = getattr(transformers, names if isinstance(names, str) else names[0], None)
            if kind and getattr(kind, "config_class", None) in (config, None):
                return kind
    with contextlib.suppress(ImportError):
        module = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
        for name, kind in vars(module).items():
            fits = inspect.isclass(kind) and getattr(kind, "config_class", None) is config
            if fits and "forward" in vars(kind) and "PreTrained" not in name:
                return kind
    return None


def sharpen(model: Any) -> None:
    """Scores get a spread of about 2, and no sink, bias or gate is left near zero."""
    tables = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    for name, weight in model.named_parameters():
        if not weight.is_floating_point() or not weight.numel():
            continue
        if name.endswith("sinks"):
            weight.normal_(3, 1)
        elif id(weight) in tables or "bias_table" in name:
            weight.normal_()
        elif weight.ndim > 1:
            inputs = weight[0].numel() if name.endswith("weight") else max(weight.shape[-2:])
            weight.normal_(0, 1.4 * inputs**-0.5)
        else:
            weight.add_(0.2 * torch.rand_like(weight))


def build(
    kind: Any, config: Callable[[], Any], implementation: str, dtype: Any = torch.float32
) -> Any:
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    model = kind._from_config(config(), dtype=dtype, **options).eval()
    return model.float() if dtype == torch.float32 else model


def switched(kind: Any, config: Callable[[], Any], implementation: str) -> Any:
    model = build(kind, config, "eager")
    model.set_attn_implementation(implementation)
    return model
