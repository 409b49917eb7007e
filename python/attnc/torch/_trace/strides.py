"""Whether a computed tensor would be contiguous in PyTorch. In a kernel it has no memory."""

from dataclasses import dataclass
from typing import Any

import torch

from attnc._errors import Error
from attnc._ir import sizes
from attnc._ir.algebra import apply
from attnc._ir.nodes import Node, const, refusal
from attnc.torch._trace.numbers import Number, node_of
from attnc.torch._trace.ops import OPS, VIEWS

_ALWAYS_DENSE = ("contiguous", "matmul", "__matmul__", "bmm", "mm", "softmax", "log_softmax")
_OWN_ORDER = ("einsum", "scaled_dot_product_attention")  # which depends on PyTorch's backend
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short")
_REARRANGING = VIEWS - {*_CASTS, "bool", "cpu", "cuda", "dropout", "contiguous"}


@dataclass
class Making:
    """The op that gave a tensor."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Any]  # the tensors among those
    part: int | None  # of several results
    is_dense: bool | None = None  # once that is known


def _unknown() -> Error:
    return refusal(
        "the strides that PyTorch would give this computed tensor aren't known; call contiguous() "
        "without asking, which costs nothing here"
    )


def _pinned(node: Node) -> Any:
    """Another value takes another trace, but unlike a constant it costs no compile."""
    value = sizes.example(node)
    sizes.decide(apply("eq", node, const(value)))
    return value


def _real(item: Any) -> Any:
    if type(item) is Number:
        return _pinned(node_of(item))
    if isinstance(item, slice):
        return slice(*map(_real, (item.start, item.stop, item.step)))
    if isinstance(item, tuple | list):
        return (list if isinstance(item, list) else tuple)(map(_real, item))
    return _twin(item) if isinstance(item, torch.Tensor) else item


def _twin(tensor: Any) -> Any:
    """A meta tensor with its sizes and strides."""
    if not hasattr(tensor, "traced_value"):
        raise _unknown()
    making, origin = tensor.traced_making, tensor.traced_origin
    if origin is None and making and making.name in _REARRANGING:
        if making.name == "__getitem__" and not tensor.traced_base:
            raise _unknown()
        base, *args = _real(making.args)
        options = {key: _real(item) for key, item in making.kwargs.items()}
        try:
            member = getattr(base, making.name)
            view = member(*args, **options) if callable(member) else member
        except (AttributeError, RuntimeError, TypeError):
            raise _unknown() from None
        return view if making.part is None else view[making.part]
    shape = list(map(_pinned, tensor.traced_value.shape))
    if origin is not None:
        steps = origin.traced_capture.observe(origin.traced_slot, torch.Tensor.stride)
        return torch.empty_strided(shape, steps, device="meta")
    if not is_contiguous(tensor):
        raise _unknown()
    return torch.empty(shape, device="meta")


def _is_dense(tensor: Any, making: Making) -> bool:
    if making.name in _REARRANGING:
        return bool(_twin(tensor).is_contiguous())
    formats = (x for x in (*making.args, *making.kwargs.values()) if type(x) is torch.memory_format)
    if any(x not in (torch.contiguous_format, torch.preserve_format) for x in formats):
        raise _unknown()
    if making.name in _ALWAYS_DENSE:
        return True
    # Other ops keep the order of their operands' axes.
    is_plain = making.name in OPS and making.name not in _OWN_ORDER and making.part is None
    if is_plain and all(map(is_contiguous, making.operands)):
        return True
    raise _unknown()


def is_contiguous(tensor: Any, memory_format: Any = torch.contiguous_format) -> bool:
    if memory_format != torch.contiguous_format:
        return bool(_twin(tensor).is_contiguous(memory_format=memory_format))
    making, origin = tensor.traced_making, tensor.traced_origin
    if origin is not None:
        return bool(origin.traced_capture.observe(origin.traced_slot, torch.Tensor.is_contiguous))
    if not tensor.traced_value.rank:
        return True
    if making is None:
        raise _unknown()
    if making.is_dense is None:
        making.is_dense = _is_dense(tensor, making)
    return bool(making.is_dense)
