"""Runs a mod or a fused function on the fake tensors of torch.export, and writes its script."""

import json
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from attnc._errors import UnsupportedError
from attnc.torch._compile.described import Closure
from attnc.torch._compile.scripts import ARITHMETIC, CONSTANTS
from attnc.torch._trace.dispatch import place_of
from attnc.torch._trace.naming import is_traced, name_of

_READS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
_native: Any = torch._C


def _refusal(name: str, reason: str) -> UnsupportedError:
    file, line, _ = place_of(name)
    return UnsupportedError(f"{file}:{line}: {name}: {reason}")


def index_without_reading(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """PyTorch reads an index of no dimensions on the host, which a fake tensor doesn't allow."""
    if function is Tensor.__getitem__ or function is operator.getitem:
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        tensors = [x for x in key if isinstance(x, Tensor)]
        single = all(isinstance(x, (Tensor, int)) for x in key)
        if tensors and single and all(x.ndim == 0 for x in tensors):
            widened = tuple(x.unsqueeze(0) if isinstance(x, Tensor) else x for x in key)
            return function(args[0], widened).squeeze(0)
    return function(*args, **options)


def _formula_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else None


class _Scribe(TorchFunctionMode):
    """A tensor that no step made is an input. `others` only supply dynamic numbers."""

    def __init__(self, device: torch.device, others: Sequence[Any]) -> None:
        self.inputs: list[Any] = []
        self.steps: list[Any] = []
        self._known: dict[int, tuple[Any, Tensor]] = {}  # the tensor keeps its id
        self._device = device.type
        self._numbers = [n for x in others for n in (x.shape if isinstance(x, Tensor) else [x])]
        self._first = self._modes()
        self._outside_functions = _native._is_fwd_grad_enabled()

    def _modes(self) -> dict[str, Any]:
        kind = self._device
        casts = [kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False]
        return {"no_grad": not torch.is_grad_enabled(), "autocast": casts}

    def _size(self, formula: Any) -> Any:
        if formula.is_number:
            return int(formula) if formula.is_Integer else float(formula)
        for tensor in (x for x in self.inputs if isinstance(x, Tensor)):
            for axis, size in enumerate(tensor.shape):
                if _formula_of(size) == formula:
                    return {"size": [self.written(tensor), axis]}
        for number in self._numbers:
            if _formula_of(number) == formula:
                self.inputs.append(number)
                return {"input": len(self.inputs) - 1}
        kind = type(formula).__name__
        if kind in ("ToFloat", "OpaqueUnaryFn_sqrt"):
            return {"Pow": [self._size(formula.args[0]), 1.0 if kind == "ToFloat" else 0.5]}
        if kind not in ARITHMETIC:
            raise _refusal(
                "export", f"can't keep the number {formula} dynamic; pass it in a tensor"
            )
        return {kind: [*map(self._size, formula.args)]}

    def written(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            if id(item) not in self._known:
                self._known[id(item)] = {"input": len(self.inputs)}, item
                self.inputs.append(item)
            return self._known[id(item)][0]
        if isinstance(item, torch.SymInt | torch.SymFloat):
            return self._size(item.node.expr)
        if isinstance(item, tuple | list):
            parts = [*map(self.written, item)]
            return parts if isinstance(item, list) else {"tuple": parts}
        if isinstance(item, slice):
            return {"slice": self.written([item.start, item.stop, item.step])}
        if isinstance(item, CONSTANTS):
            return {"torch": str(item).removeprefix("torch.")}
        if isinstance(item, bool | torch.SymBool):
            return bool(item)
        if isinstance(item, numbers.Real):
            return int(item) if isinstance(item, numbers.Integral) else float(item)
        if item is ...:
            return {"ellipsis": []}
        if not isinstance(item, str | torch.device | None):
            raise _refusal("export", f"can't hold a {type(item).__name__}; pass it as a tensor")
        return item and str(item)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (owner, name), options = name_of(func), kwargs or {}
        if name in _READS:
            raise _refusal(name, "Python can't read a tensor's contents here; use torch.where")
        result = index_without_reading(func, args, options)
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if not made and name != "__setitem__":
            return result
        if not owner or not is_traced(name):
            raise _refusal(name, "this op can't be exported; compute it outside, and pass it in")
        if self._outside_functions and not _native._is_fwd_grad_enabled():
            raise _refusal(name, "an autograd.Function can't be exported in a fused function")
        modes = {x: self.written(y) for x, y in self._modes().items() if y != self._first[x]}
        if modes.get("no_grad") is False:
            raise _refusal(name, "enable_grad() can't be exported in a fused function")
        step = {"step": len(self.steps)}
        given = self.written(list(args)), {x: self.written(y) for x, y in options.items()}
        self.steps.append([owner, name, *given, modes])
        for n, tensor in enumerate(made):
            self._known[id(tensor)] = step if tensor is result else {"part": [step, n]}, tensor
        return result


def scripted(
    function: Callable[[], Any], device: torch.device, others: Sequence[Any]
) -> tuple[Closure, Any]:
    """Also gives its result. The script returns each tensor of that once, in order."""
    scribe = _Scribe(device, others)
    with disable_proxy_modes_tracing(), device, scribe:
        result = function()
    distinct = {id(x): x for x in tree_leaves(result) if x is not None}
    results = [*map(scribe.written, distinct.values())]
    return Closure(json.dumps([len(scribe.inputs), scribe.steps, results]), scribe.inputs), result
