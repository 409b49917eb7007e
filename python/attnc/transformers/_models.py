"""Refuses a model that would never call attnc. Transformers takes any registered name for any."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from transformers import PreTrainedModel

from attnc._errors import UnsupportedError
from attnc.transformers._attention import attention
from attnc.transformers._selection import list_tokens

_LOOK_UPS = {"ALL_ATTENTION_FUNCTIONS", "AttentionInterface", "get_interface"}


def _names(code: CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _looks_up(function: FunctionType) -> bool:
    """By itself or through a helper. It may also call attnc's function by name."""
    names = _names(function.__code__)
    helpers = [x for x in map(function.__globals__.get, names) if inspect.isfunction(x)]
    names = names.union(*(_names(helper.__code__) for helper in helpers))
    return attention in helpers or not names.isdisjoint(_LOOK_UPS)


@functools.cache
def _asks_the_interface(kind: type) -> bool:
    """Whether a method of this class looks its attention function up."""
    bases = (base for base in kind.__mro__ if base not in PreTrainedModel.__mro__)
    methods = (x for base in bases for x in vars(base).values() if inspect.isfunction(x))
    return any(map(_looks_up, filter(inspect.isfunction, map(inspect.unwrap, methods))))


def attention_layers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Those that call whichever attention function their config names."""
    return (layer for layer in model.modules() if _asks_the_interface(type(layer)))  # type: ignore[arg-type]


def _on_attnc(part: torch.nn.Module) -> bool:
    return getattr(getattr(part, "config", None), "_attn_implementation", None) == "attnc"


def _check(model: Any) -> None:
    layers = list(attention_layers(model))
    if any(_on_attnc(layer) or not hasattr(layer, "config") for layer in layers):
        return
    name, parts = type(model).__name__, "the parts of it that were given attnc have"
    raise UnsupportedError(
        f"{name} would never call attnc: {parts if layers else 'it has'} no layer that takes its "
        "attention from Transformers' AttentionInterface; leave attn_implementation out"
    )


def _is_a_part(model: Any) -> bool:
    """Whether another model is building this one."""
    frame: FrameType | None = sys._getframe()
    while frame:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


def _keep_own_attention(model: Any) -> None:
    """Older layers are chosen from a table by the implementation's name. They stay eager."""
    for base in type(model).__mro__:
        for name, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault("attnc", table["eager"])


def _names_attnc(request: object) -> bool:
    if isinstance(request, dict):
        return any(map(_names_attnc, request.values()))
    return request == "attnc"


def _init(original: Callable[..., None], model: Any, *args: Any, **options: Any) -> None:
    original(model, *args, **options)
    if _on_attnc(model):
        _keep_own_attention(model)


def _check_built(model: Any) -> None:
    """A part may have attention of its own, as an audio encoder beside a language model does."""
    if any(map(_on_attnc, model.modules())) and not _is_a_part(model):
        _check(model)
        list_tokens(model)


def _post_init(original: Callable[..., None], model: Any) -> None:
    _check_built(model)
    original(model)


def _from_config(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A few classes never call `post_init`."""
    model = original(*args, **options)
    _check_built(model)
    return model


def _declared(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield from _declared(part)


def _switch_copies(model: Any, before: list[tuple[Any, Any]]) -> None:
    """Transformers misses a layer's private copy of a config, as in X-CLIP. It follows its kin."""
    owners = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    declared = {id(x) for owner in owners for x in _declared(owner.config)}
    outcomes: dict[tuple[type, Any], set[Any]] = {}
    for config, old in before:
        if id(config) in declared:
            outcomes.setdefault((type(config), old), set()).add(config._attn_implementation)
    for config, old in before:
        new = outcomes.get((type(config), old), set())
        if id(config) not in declared and len(new) == 1 and "attnc" in (old, *new):
            [config._attn_implementation_internal] = new


def _set(
    original: Callable[..., None], model: Any, attn_implementation: Any, *args: Any, **options: Any
) -> None:
    chosen = _names_attnc(attn_implementation)
    if not chosen and not any(map(_on_attnc, model.modules())):
        return original(model, attn_implementation, *args, **options)
    configs: list[Any] = [getattr(part, "config", None) for part in model.modules()]
    before = [(x, x._attn_implementation) for x in configs if hasattr(x, "_attn_implementation")]
    original(model, attn_implementation, *args, **options)
    _switch_copies(model, before)
    if not chosen:
        return
    try:
        _check(model)
    except UnsupportedError:
        for config, implementation in before:
            config._attn_implementation_internal = implementation
        raise
    list_tokens(model)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    found = vars(PreTrainedModel)[name]
    original = found.__func__ if isinstance(found, classmethod) else found

    @functools.wraps(original)
    def method(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(PreTrainedModel, name, method if found is original else classmethod(method))


def check_models() -> None:
    """Transformers has no hook for this. A model that doesn't name attnc is left as it is."""
    _wrap("__init__", _init)
    _wrap("post_init", _post_init)
    _wrap("_from_config", _from_config)
    _wrap("set_attn_implementation", _set)
