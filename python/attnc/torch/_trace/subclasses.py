"""What the class of a captured tensor means for the ops on it."""

from typing import Any

import torch

# They don't bear on what an op computes.
_HARMLESS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__annotations__"),
    *("__new__", "__init__", "__repr__", "__str__", "__format__", "__hash__", "__copy__"),
    *("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__init_subclass__", "__torch_function__", "__torch_dispatch__", "data"),
}
_DEFAULT: Any = vars(torch.Tensor)["__torch_function__"].__func__


def _handler(kind: type) -> Any:
    handler = kind.__torch_function__  # type: ignore[attr-defined]
    return getattr(handler, "__func__", handler)


def is_inherited(kind: type) -> bool:
    """Whether an op's result has this class if an operand has it, as a Parameter's hasn't."""
    return kind is not torch.Tensor and _handler(kind) is _DEFAULT


def overridden(kind: type) -> str | None:
    """The name of a member by which a tensor's class changes what ops do."""
    if _handler(kind) not in (_DEFAULT, torch._C._disabled_torch_function_impl):
        return "__torch_function__"
    own = (base for base in kind.__mro__[:-1] if base.__module__.partition(".")[0] != "torch")
    names = (name for base in own for name in vars(base) if name not in _HARMLESS)
    return next((name for name in names if hasattr(torch.Tensor, name)), None)


def adopt(stand_in: Any, real: torch.Tensor, origin: Any) -> Any:
    """Gives a captured tensor's stand-in its class, and the proxy for its attributes."""
    stand_in.traced_class, stand_in.traced_origin = type(real), origin
    if name := overridden(type(real)):
        stand_in.traced_objection = (
            f"{origin.traced_name} is a {type(real).__name__}, whose {name} can't be traced; pass "
            "a plain tensor, such as its as_subclass(torch.Tensor)"
        )
    return stand_in
