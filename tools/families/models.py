"""Puts a model type through each kind of call, and gives the verdict."""

import functools
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import attnc
from attnc.transformers._models import attention_layers
from families import configs, inputs
from families.building import build, model_class, sharpen, switched
from families.comparison import MismatchError, Reference, compare, compare_unpadded, on_eager

_MOST_WEIGHTS = 40_000_000


class Result(NamedTuple):
    model_type: str
    # "matches", "WRONG", "refused" as attnc is chosen, "refused when run", "no model" for a config
    # that has no class of its own, or "not run" where no way is known to run it small on eager.
    verdict: str
    note: str = ""  # the calls that were compared, or the reason
    calls: int = 0  # of attnc
    reached: tuple[str, ...] = ()  # the classes of attention layer that made them
    unreached: tuple[str, ...] = ()


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _calls(model: Any, given: inputs.Inputs) -> Iterator[tuple[str, Callable[[Any], Any], Any]]:
    """The name of each, the call on a model, and its inputs and padding if it has any."""
    yield "whole", methodcaller("__call__", **given), None
    for prompt, keep in inputs.padded(model, given):
        yield "padded", methodcaller("__call__", **prompt), (prompt, keep)
    if model.can_generate() and "ForCTC" not in type(model).__name__:
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        options |= {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
        prompt = next((x for x, _ in inputs.padded(model, given)), given)
        if "attention_mask" in prompt and not model.config.is_encoder_decoder:
            prompt["attention_mask"][1] = 1  # a prompt is padded on the left
        for cache in "dynamic", "static":
            settings = prompt | options | {"cache_implementation": cache, "disable_compile": True}
            if cache == "dynamic":
                del settings["cache_implementation"]
            yield cache, methodcaller("generate", **settings), None


def _runnable(
    kind: Any, model_type: str
) -> tuple[Callable[[], Any], Any, inputs.Inputs, Reference]:
    """A config, its eager model, and inputs on which that runs."""
    reasons = []
    for config in configs.candidates(model_type):
        try:
            with torch.device("meta"):
                weights = sum(x.numel() for x in kind(config()).parameters())
            if weights > _MOST_WEIGHTS:
                raise ValueError(f"it has {weights} weights")
            eager = build(kind, config, "eager")
            sharpen(eager)
            for guess in inputs.guesses(eager):
                try:
                    given = guess()
                    reference = on_eager(functools.partial(eager, **given))
                    if reference.calls:
                        return config, eager, given, reference
                    raise ValueError("these inputs reach no attention layer")
                except Exception as error:
                    reasons.append(_reason(error))
            reasons.append("no inputs are known for it")
        except Exception as error:
            reasons.append(_reason(error))
    raise ValueError(" | ".join(dict.fromkeys(reasons)))


def _ways_to_choose(kind: Any, model_type: str) -> tuple[list[Any], str]:
    """Those of `build` and `switched` that take attnc, and why another doesn't."""
    ways, reason = [], ""
    for config in configs.candidates(model_type):
        with torch.device("meta"):
            try:
                build(kind, config, "eager")
            except Exception:
                continue
            for way in build, switched:
                try:
                    way(kind, config, "attnc")
                    ways.append(way)
                except attnc.UnsupportedError as error:
                    reason = str(error)
        break
    return ways, reason


def _in_float16(kind: Any, config: Callable[[], Any], given: inputs.Inputs) -> list[str]:
    """As people run it, where a layer may mix types. If that runs on eager, it must on attnc."""
    given = tree_map_only(torch.Tensor, lambda x: x.half() if x.is_floating_point() else x, given)

    def run(implementation: str) -> None:
        build(kind, config, implementation, torch.float16)(**given)

    try:
        run("attnc")
    except attnc.UnsupportedError:  # it keeps Q, K and V in float32
        with torch.autocast("cpu", torch.float16):
            run("attnc")
        return ["autocast only"]
    except Exception as error:
        try:
            run("eager")
        except Exception:
            return []
        raise MismatchError(f"float16: {_reason(error)}") from error
    return ["float16"]


def _compared(kind: Any, model_type: str) -> Result:
    ways, reason = _ways_to_choose(kind, model_type)
    if not ways and reason:
        return Result(model_type, "refused", reason)
    try:
        config, eager, given, first = _runnable(kind, model_type)
    except ValueError as error:
        return Result(model_type, "not run", str(error))
    both = [way(kind, config, "attnc") for way in ways or [build]]
    for ours in both:
        ours.load_state_dict(eager.state_dict())
    done: list[str] = []
    layers: list[str] = []
    for name, call, padded in _calls(eager, given):
        if name in done:
            continue
        try:
            reference = first if name == "whole" else on_eager(functools.partial(call, eager))
        except Exception:
            continue  # the model doesn't take such a call
        try:
            for ours in both if name == "whole" else both[:1]:
                compare(functools.partial(call, ours), reference)
            if padded:
                compare_unpadded(eager, padded[0], reference, padded[1])
        except MismatchError as error:
            raise MismatchError(f"{name}: {error}") from error
        done.append(name)
        layers += (layer for layer, _ in reference.calls)
    done += _in_float16(kind, config, next((x for x, _ in inputs.padded(eager, given)), given))
    unreached = {type(x).__name__ for x in attention_layers(ours)} - set(layers)
    coverage = tuple(sorted(set(layers))), tuple(sorted(unreached))
    return Result(model_type, "matches", ", ".join(done), len(layers), *coverage)


@torch.no_grad()
def check(model_type: str) -> Result:
    torch.manual_seed(0)
    try:
        kind = model_class(model_type)
    except ImportError as error:
        return Result(model_type, "not run", _reason(error))
    if kind is None:
        return Result(model_type, "no model")
    try:
        return _compared(kind, model_type)
    except attnc.UnsupportedError as error:
        return Result(model_type, "refused when run", str(error))
    except Exception as error:
        return Result(model_type, "WRONG", _reason(error))
