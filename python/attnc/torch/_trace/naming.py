"""PyTorch's functions, methods and properties by name, so that a call can be made again."""

from collections.abc import Callable
from typing import Any

import torch

from attnc.torch._trace.numbers import BINARY_OPERATORS
from attnc.torch._trace.ops import OPS

CONSTANTS = ("tensor", "as_tensor", "linspace", "logspace")
_MODULES: dict[str, Any] = {
    "torch": torch,
    "functional": torch.nn.functional,
    "linalg": torch.linalg,
    "special": torch.special,
}
OWNERS = (*_MODULES, "method", "property")
_OTHERS = {*CONSTANTS, "new_tensor", "data", "mH", *(f"__i{x}__" for x in BINARY_OPERATORS)}


def is_traced(name: str) -> bool:
    return name in OPS or name in _OTHERS or name.removesuffix("_") in OPS


def name_of(function: Any) -> tuple[str, str]:
    """One of `OWNERS`, or else nothing, and its name there."""
    name = str(getattr(function, "__name__", function))
    if name == "__get__":
        return "property", function.__self__.__name__
    short = name.removeprefix("special_").removeprefix("linalg_")
    for owner, module in _MODULES.items():
        for own in name, short, name.replace("_", ""):
            if vars(module).get(own) is function:
                return owner, own
    is_method = str(getattr(function, "__qualname__", "")).startswith(("Tensor.", "TensorBase."))
    return "method" if is_method or getattr(torch.Tensor, name, None) is function else "", name


def function_named(owner: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(_MODULES[owner], name)
    return function
