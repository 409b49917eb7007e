"""What each layer of a Transformers model really computes, read off its eager attention.

The model has its config's own sizes and no weights: every projection gives noise. Each tensor
carries a trail of the numbers that scaled it, so a softmax tells how its scores came about.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import math
import re
from dataclasses import dataclass, field, replace

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights

TOKENS = 15
NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
NOISE = torch.randn(1 << 23, generator=torch.Generator().manual_seed(0))
# Blocks with no softmax attention, which would take long.
SKIPPED = re.compile(
    r".*((?<!Parallel)Experts|Mamba\w*Mixer|Mamba\w*Layer|GatedDeltaNet|DeltaAttention|(?<!Kimi)LinearAttention)"
)


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    scale: float
    softcap: float
    sinks: bool
    bias: str  # "", "alibi" or "other"
    seen: tuple  # of each query: its first and last key. None where keys between them are hidden
    keys: int = field(default=0, compare=False)  # that the queries could see
    most: int = field(default=0, compare=False)  # that any one of them does
    latent: int = field(default=0, compare=False)  # the size of a token in MLA's cache
    number: int = field(default=-1, compare=False)  # among all the model's layers


@dataclass(frozen=True)
class Trail:
    factor: float = 1.0  # since the last projection, product or tanh
    product: tuple = ()  # Q K^T, with the shape of K and the factor that Q and K had
    inner: float = 0.0  # the factor under a tanh
    layer: int = -1  # whose weights these are


def rounded(x):
    return float(f"{x:.4g}")


def noise(*shape):
    count = math.prod(shape)
    values = NOISE[:count].clone() if count <= len(NOISE) else torch.randn(count)
    return values.view(shape)


def trail_of(tensor):
    return getattr(tensor, "trail", Trail())


def bias_of(rest, visible):
    """`rest` is what was added to the scores. A number for a whole row changes nothing."""
    first = rest.gather(2, visible.int().argmax(2, keepdim=True))
    if (rest - first).where(visible, 0).abs().max() < 2e-3:
        return ""
    if rest.shape[1] != rest.shape[2]:
        return "other"
    rest = (rest - rest.diagonal(dim1=1, dim2=2)[..., None]).where(visible, 0)
    places = torch.arange(rest.shape[-1])
    distance = (places[:, None] - places).abs() * visible
    slopes = -(rest * distance).sum((1, 2), keepdim=True) / distance.square().sum((1, 2))[0]
    error = (rest + slopes * distance).abs().max() / rest.abs().max()
    return "alibi" if error < 0.02 else "other"  # Falcon rounds its bias to bf16


def layer_of(scores):
    trail = trail_of(scores)
    product, keys, early = trail.product
    queries, count = product.shape[-2:]
    if count < queries:
        return Layer(0, 0, 0, 0, 0, 0, False, "other", None)  # its keys aren't the tokens
    product = product.reshape(-1, queries, count)
    sinks = scores.shape[-1] == count + 1
    scores = scores[..., :count].reshape(product.shape).float()
    visible = scores > -5e3
    made = trail.factor * ((trail.inner * product).tanh() if trail.inner else product)
    scale = trail.factor * (trail.inner or 1)
    first, last = visible[0].int().argmax(1), count - 1 - visible[0].flip(1).int().argmax(1)
    is_band = (visible == visible[0]).all() and visible[0].sum(1).equal(last - first + 1)
    is_band &= count == queries
    return Layer(
        heads=len(product),
        kv_heads=len(keys.reshape(-1, *keys.shape[-2:]).sum((1, 2)).unique()),
        head_dim=keys.shape[-2],
        v_dim=0,
        scale=rounded(early if scale == 1 else scale),  # some scale Q in place of the scores
        softcap=rounded(trail.factor if trail.inner else 0),
        sinks=sinks,
        bias=bias_of(scores - made, visible),
        seen=tuple(zip(first.tolist(), last.tolist(), strict=True)) if is_band else None,
        keys=count,
        most=int(visible.sum(2).max()),
    )


class Weightless(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn) and args:
            shape = args if isinstance(args[0], int) else args[0]
            if math.prod(shape) > 1 << 22:
                return torch.ones(()).expand(*shape)
        return function(*args, **kwargs or {})


class Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.layers, self.number, self.has_lse, self.latent = [], -1, False, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__.strip("_"), kwargs or {}
        if name == "linear":
            return noise(*args[0].shape[:-1], len(args[1]))
        if name == "addmm" or (name == "matmul" and args[1].ndim == 2):
            return noise(*args[-2].shape[:-1], args[-1].shape[1])
        if name == "embedding":
            indices, table = args[:2]
            return NOISE.as_strided(table.shape, (1, 1))[indices]
        if name == "baddbmm":
            product = self.multiply(
                kwargs.get("batch1", args[-2:][0]), kwargs.get("batch2", args[-1])
            )
            result = function(*args, **kwargs)
            result.trail = replace(product.trail, factor=kwargs.get("alpha", 1))
            return result
        if name in ("matmul", "bmm") and min(args[0].ndim, args[1].ndim) > 2:
            return self.multiply(*args)

        result = function(*args, **kwargs)
        operands = args[0] if args and isinstance(args[0], list | tuple) else args
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        if not tensors or "norm" in name or "conv" in name:
            return result
        source = max(
            tensors, key=lambda x: (bool(trail_of(x).product), x.is_floating_point(), x.numel())
        )
        trail = trail_of(source)
        if name == "softmax" and trail.product:
            trail = Trail(layer=len(self.layers))
            self.layers.append(replace(layer_of(source), number=self.number, latent=self.latent))
        elif name == "logsumexp" and trail.product:  # which only a sink needs
            self.has_lse = True
        elif name == "tanh":
            trail = replace(trail, factor=1.0, inner=trail.factor)
        elif name in ("mul", "rmul", "imul", "div", "truediv", "itruediv"):
            other = args[1] if args[0] is source else args[0]
            if not isinstance(other, torch.Tensor) or other.numel() == 1:
                factor = float(other) if "mul" in name else 1 / float(other or math.nan)
                trail = replace(trail, factor=trail.factor * factor)
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.trail = trail
        return result

    def enter(self, number, *_):
        self.number = number

    def expand(self, function, latent, rotary):
        self.latent = latent.shape[-1] + rotary.shape[-1]
        return function(latent, rotary)

    def multiply(self, a, b):
        result = a @ b
        if (layer := trail_of(a).layer) >= 0:
            sinks, self.has_lse = self.layers[layer].sinks or self.has_lse, False
            self.layers[layer] = replace(self.layers[layer], v_dim=b.shape[-1], sinks=sinks)
        else:
            early = trail_of(a).factor * trail_of(b).factor
            result.trail = Trail(product=(result.clone(), b, early))
        return result


def config_of(fields):
    if fields["model_type"] == "mistral" and "layer_types" in fields:  # as AutoConfig has it
        fields = fields | {"model_type": "ministral"}
    kind = transformers.CONFIG_MAPPING[fields["model_type"]]
    return kind.from_dict(copy.deepcopy(fields))


def class_of(config):
    """The model with no head."""
    with contextlib.suppress(KeyError, ValueError):
        found = transformers.MODEL_MAPPING[type(config)]
        return found[0] if isinstance(found, tuple) else found
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    classes = [
        value
        for name, value in vars(module).items()
        if getattr(value, "config_class", None) is type(config) and "PreTrained" not in name
    ]
    return min(classes, key=lambda value: ("For" in value.__name__, len(value.__name__)))


def inputs_of(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    if "input_ids" in takes:
        return {"input_ids": torch.arange(3, 3 + TOKENS)[None]}
    if "input_values" in takes:
        return {"input_values": noise(1, 320 * TOKENS + 100)}
    if "input_features" in takes:
        return {"input_features": noise(1, config.num_mel_bins, 2 * config.max_source_positions)}
    size = getattr(config, "image_size", 64)
    size = [size, size] if isinstance(size, int) else size
    return {"pixel_values": noise(1, getattr(config, "num_channels", 3), *size)}


def build(config):
    config._attn_implementation = "eager"
    with no_init_weights(), Weightless():
        model = class_of(config)(config).eval()
    for parameter in model.parameters():
        parameter.data = NOISE.as_strided(parameter.shape, [1] * parameter.ndim)
    for module in model.modules():
        if SKIPPED.fullmatch(type(module).__name__):
            module.forward = lambda hidden_states, *_, **__: hidden_states
    return model


def record(model, side="encoder"):
    if model.config.is_encoder_decoder:
        model = model.get_encoder() if side == "encoder" else model.get_decoder()
    inputs, recorder = inputs_of(model), Recorder()
    for name, module in model.named_modules():
        if found := re.fullmatch(r"\D*layers\.(\d+)", name):
            module.register_forward_pre_hook(functools.partial(recorder.enter, int(found[1])))
        if hasattr(module, "indexer") and hasattr(module, "expand_kv"):
            module.expand_kv = functools.partial(recorder.expand, module.expand_kv)
    with torch.no_grad(), recorder:
        model(**inputs)
    return recorder.layers


def observe(fields, side="encoder"):
    """The attention layers of a config's language model, or of one side of it, in their order."""
    config = config_of(fields)
    while (
        inner := next(filter(None, (getattr(config, n, None) for n in NESTS)), None)
    ) is not None:
        # The whole may change its part's mask, but some can't run without a picture or a sound.
        with contextlib.suppress(Exception):
            return record(build(config), side)
        config = inner
    return record(build(config), side)
