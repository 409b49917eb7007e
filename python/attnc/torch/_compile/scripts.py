"""A mod or a fused function as JSON, which an exported program carries to another process.

A script is `[count of inputs, steps, results]`. It can name only ops that the tracer knows, so
opening one runs no code of its author's.
"""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from attnc._errors import InvalidArgumentError
from attnc.torch._trace.naming import OWNERS, function_named, is_traced

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Pow": operator.pow,
    "FloatPow": operator.pow,
    "PowByNatural": operator.pow,
    "Max": max,
    "Min": min,
}
CONSTANTS = torch.dtype, torch.layout, torch.memory_format


def _check(is_sound: object, what: object) -> None:
    if not is_sound:
        raise InvalidArgumentError(f"this exported function holds {what!r}; export it again")


class _Reader:
    def __init__(self, count: int) -> None:
        self.graph = Graph()
        self._inputs = [self.graph.placeholder(f"input{n}") for n in range(count)]
        self._steps: list[Any] = []

    def value(self, item: Any) -> Any:
        if type(item) is list:
            return [*map(self.value, item)]
        if type(item) is not dict:
            return item
        [(kind, content)] = item.items()
        if kind in ("input", "step"):
            return (self._inputs if kind == "input" else self._steps)[content]
        if kind == "torch":
            _check(isinstance(vars(torch).get(content), CONSTANTS), content)
            return vars(torch)[content]
        parts = self.value(content)
        if kind in ARITHMETIC:
            function = ARITHMETIC[kind]
            return functools.reduce(lambda *x: self.graph.call_function(function, x), parts)
        if kind == "size":
            return self.graph.call_method("size", tuple(parts))
        if kind == "part":
            return self.graph.call_function(operator.getitem, tuple(parts))
        _check(kind in ("tuple", "slice", "ellipsis"), kind)
        return tuple(parts) if kind == "tuple" else slice(*parts) if kind == "slice" else ...

    def step(self, owner: str, name: str, args: Any, options: Any, modes: Any) -> None:
        _check(owner in OWNERS and is_traced(name), f"{owner}.{name}")
        _check(all(map(str.isidentifier, options)), options)
        args, options = tuple(self.value(args)), {x: self.value(options[x]) for x in options}
        call, amp = self.graph.call_function, torch.amp.autocast_mode
        if "no_grad" in modes:
            before = call(torch.is_grad_enabled)
            call(torch._C._set_grad_enabled, (False,))
        if "autocast" in modes:
            entered = call(amp._enter_autocast, tuple(self.value(modes["autocast"])))
        if owner == "method":
            self._steps.append(self.graph.call_method(name, args, options))
        elif owner == "property":
            self._steps.append(call(getattr, (args[0], name)))
        else:
            self._steps.append(call(function_named(owner, name), args, options))
        if "autocast" in modes:
            call(amp._exit_autocast, (entered,))
        if "no_grad" in modes:
            call(torch._C._set_grad_enabled, (before,))


@functools.lru_cache(maxsize=1024)
def function_of(script: str) -> Callable[..., Any]:
    """It is called as a graph's `forward` is."""
    count, steps, results = json.loads(script)
    reader = _Reader(count)
    for step in steps:
        reader.step(*step)
    reader.graph.output(tuple(reader.value(results)))
    return type(GraphModule(torch.nn.Module(), reader.graph)).forward
