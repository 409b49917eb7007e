"""The table of the ops that can be traced."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}  # by the name of the function, method or operator
VIEWS: set[str] = set()  # those whose result may share memory with their first argument


def op(names: str, view: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPS.update(dict.fromkeys(names.split(), function))
        VIEWS.update(names.split() if view else ())
        return function

    return register


def listed(arguments: tuple[Any, ...]) -> list[Any]:
    """Takes f(1, 2) and f((1, 2)) alike."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        return list(arguments[0])
    return list(arguments)
