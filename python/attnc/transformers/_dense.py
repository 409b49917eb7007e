"""Some models compute with their mask. For those alone, it becomes eager attention's tensor."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def _on_dense(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.dense(), *others)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: function(other, self.dense())


class DenseOnUse:
    """Acts as the tensor that `dense` gives. Its shape, type and device don't need that built."""

    shape: tuple[int, int, int, int]
    ndim = 4

    def dense(self) -> Tensor:
        raise NotImplementedError

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any = (), named: Any = None) -> Any:
        args, named = tree_map_only(DenseOnUse, lambda x: x.dense(), (args, named or {}))
        return function(*args, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        return getattr(self.dense(), name)

    __getitem__, __setitem__ = _on_dense(operator.getitem), _on_dense(operator.setitem)
    __neg__, __invert__ = _on_dense(operator.neg), _on_dense(operator.invert)
    __add__, __radd__ = _on_dense(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _on_dense(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _on_dense(operator.mul), _reflected(operator.mul)
    __truediv__ = _on_dense(operator.truediv)
    __lt__, __le__ = _on_dense(operator.lt), _on_dense(operator.le)
    __gt__, __ge__ = _on_dense(operator.gt), _on_dense(operator.ge)
    __eq__, __ne__ = _on_dense(operator.eq), _on_dense(operator.ne)
    __hash__ = object.__hash__
