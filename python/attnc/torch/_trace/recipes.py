"""How PyTorch itself would compute a traced tensor, for one that a kernel must read from memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attnc._ir.nodes import Symbol, current, evaluate
from attnc.torch._trace.numbers import Number
from attnc.torch._trace.values import Value

Slots = Sequence[Any]
Getter = Callable[[Slots, dict[int, Any]], Any]  # the dictionary has what a call has computed


class Recipe(NamedTuple):
    """The op that gave a value, on its operands as they then were."""

    function: Callable[..., Any]
    args: Sequence[Any]
    options: dict[str, Any]
    part: int | None  # of several results
    has_gradient: bool
    autocast: torch.dtype | None


def note(result: Any, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> None:
    kind = current().device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    modes = torch.is_grad_enabled(), torch.get_autocast_dtype(kind) if casts else None
    for part, value in enumerate(result) if isinstance(result, tuple) else [(None, result)]:
        if isinstance(value, Value) and value.recipe is None:
            value.recipe = Recipe(function, args, options, part, *modes)


def on_a_copy(function: Callable[..., Any], target: torch.Tensor, *args: Any, **rest: Any) -> Any:
    """For an op that works in place."""
    copy = target.clone()
    function(copy, *args, **rest)
    return copy


class UnknownError(Exception):
    """A value on the way has no recipe, as a random one hasn't."""


class _Cook:
    """Its getters hold nothing of the trace but formulas."""

    def __init__(self, symbols: Sequence[Symbol], device: torch.device) -> None:
        self._symbols, self._device = symbols, device
        self._getters: dict[Value, Getter] = {}

    def getter(self, item: Any) -> Getter:
        if isinstance(item, Value):
            if item not in self._getters:
                self._getters[item] = self._tensor(item.recipe)
            return self._getters[item]
        if type(item) is Number:
            node, symbols = item.node, self._symbols
            return lambda slots, _: evaluate(node, symbols, slots)
        if isinstance(item, slice):
            bounds = self.getter((item.start, item.stop, item.step))
            return lambda slots, done: slice(*bounds(slots, done))
        if isinstance(item, tuple | list):
            parts, kind = [*map(self.getter, item)], list if isinstance(item, list) else tuple
            return lambda slots, done: kind(part(slots, done) for part in parts)
        if isinstance(item, torch.Tensor):  # a stand-in, in a slice's bounds
            raise UnknownError
        return lambda *_: item

    def _tensor(self, recipe: Recipe | int | torch.Tensor | None) -> Getter:
        device = self._device
        if recipe is None:
            raise UnknownError
        if isinstance(recipe, int):
            return lambda slots, _: slots[recipe]
        if isinstance(recipe, torch.Tensor):
            return lambda *_: recipe.to(device)
        function, _, _, part, has_gradient, cast = recipe
        args, names = self.getter(recipe.args), list(recipe.options)
        options, key = self.getter(list(recipe.options.values())), id(recipe)
        kind = device.type if device.type == "cuda" else "cpu"

        def get(slots: Slots, done: dict[int, Any]) -> Any:
            if key not in done:
                given, named = args(slots, done), zip(names, options(slots, done), strict=True)
                with (
                    torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()),
                    torch.autocast(kind, cast, cast is not None, cache_enabled=False),
                ):
                    result = function(*given, **dict(named))
                done[key] = result if part is None else result[part]
            return done[key]

        return get


def _computed(get: Getter, device: torch.device, dtype: torch.dtype, slots: Slots) -> Any:
    with device:
        return get(slots, {}).to(dtype).contiguous()


def computing(value: Value) -> Callable[[Slots], torch.Tensor]:
    """What gives it, contiguous, from a call's slots. Raises UnknownError."""
    trace = current()
    get = _Cook(trace.symbols, trace.device).getter(value)
    return functools.partial(_computed, get, trace.device, value.dtype)
