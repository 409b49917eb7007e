"""Builds a layer and its inputs, going by the names of its parameters."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attentions.layers import Layer, reason_of
from families.building import sharpen

WIDTH, HEADS, SIDE = 32, 2, 4
# The first pattern that a parameter's whole name matches gives its value.
_SETTINGS: dict[str, Any] = {
    r"(num_|n_)?(attention_|attn_|kv_|key_value_)?heads?": HEADS,
    r"(attention_)?head_(dim|size)|dim_head|key_dim|d_head": WIDTH // HEADS,
    r"(\w+_)?(dim|channels|chs|features)(_out|_in)?|(hidden|embed)_size|d_model": WIDTH,
    r"(window|feat|input|partition|seq)_size|resolution|(input_)?resolution": (SIDE, SIDE),
    r"seq_len": SIDE * SIDE,
    r"scale_norm": False,
    r"ws": 2,
    r"(\w+_)?eps": 1e-5,
    r"(\w+_)?(dropout|drop)": 0.0,
    r"(\w+_)?bias": True,
}
_SIZED = r"(num_|n_)?(attention_|attn_)?heads?|(attention_)?head_dim|dim_head"
_SIZED += "|feat_size|resolution|scale_norm|ws"  # these are set even where they have a default
_PLACES = {
    "H": SIDE,
    "W": SIDE,
    "size": (SIDE, SIDE),
    "feat_size": (SIDE, SIDE),
    "hw": (SIDE, SIDE),
}
_SHAPES = (
    *((2, SIDE * SIDE + extra, WIDTH) for extra in (0, 1)),
    *((2, WIDTH, side, side) for side in (8, SIDE, 7, 14)),
    *((2, side, side, WIDTH) for side in (SIDE, 7)),
    (2, 49, WIDTH),
    (2, 3, SIDE * SIDE, WIDTH),
    (2, WIDTH, SIDE * SIDE),
    (2, WIDTH, 2, SIDE, SIDE),
)


def _named(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def constructions(kind: Any) -> Iterator[Callable[[], Any]]:
    """From the one that is given the most. Each may raise."""
    for is_generous, is_square in itertools.product((True, False), repeat=2):
        settings = {}
        for x in _named(kind):
            wanted = x.default is x.empty or (is_generous and re.fullmatch(_SIZED, x.name))
            for value in [y for key, y in _SETTINGS.items() if re.fullmatch(key, x.name)][:1]:
                if wanted or x.name == "dim":
                    settings[x.name] = SIDE if is_square and type(value) is tuple else value
        yield lambda settings=settings: kind(**settings)  # type: ignore[misc]


def runnable(ways: Iterator[Callable[[], Any]], more: tuple[str, ...] = ()) -> Layer:
    """`more` names optional inputs that it may need."""
    reasons = []
    for way in ways:
        try:
            module = way()
        except Exception as error:
            reasons.append(reason_of(error))
            continue
        with torch.no_grad():
            sharpen(module)
        module.bfloat16().eval()
        parameters = _named(module.forward)
        names = [x.name for n, x in enumerate(parameters) if x.default is x.empty or not n]
        for shape, extras in itertools.product(_SHAPES, dict.fromkeys(((), more))):
            options = {
                x: _PLACES.get(x) or torch.randn(shape).bfloat16() for x in (*names, *extras)
            }
            try:
                module(**options)
                return Layer(module, (), options)
            except Exception as error:
                reasons.append(reason_of(error))
    raise ValueError(reasons[0])
