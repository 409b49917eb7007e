"""The table of the ops that can be traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from attnc._ir.nodes import refusal
from attnc.torch._trace.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}  # by the name of the function, method or operator
VIEWS: set[str] = set()  # those whose result may share memory with their first argument
_PLACEMENT = "device", "layout", "memory_format", "pin_memory", "requires_grad"


def op(names: str, view: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPS.update(dict.fromkeys(names.split(), function))
        VIEWS.update(names.split() if view else ())
        return function

    return register


def checked(name: str, *args: Any, **options: Any) -> Value:
    """The op as a user's function gets it, with what `precision` adds for float64."""
    result: Value = OPS[name](*args, **options)
    return result


def check_placement(options: dict[str, Any], *others: str) -> None:
    """Refuses all keywords but those that say where a tensor lies, which changes no value."""
    for name, value in options.items():
        if name not in (*_PLACEMENT, *others) or (
            name == "layout" and value not in (None, torch.strided)
        ):
            raise refusal(f"can't be traced with {name}={value!r}; leave it out")


def listed(arguments: tuple[Any, ...]) -> list[Any]:
    """Takes f(1, 2) and f((1, 2)) alike."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        return list(arguments[0])
    return list(arguments)
