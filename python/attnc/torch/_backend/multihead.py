"""Dynamo leaves `nn.MultiheadAttention` as one node. This writes out the calls that it makes."""

import functools
import operator
import types
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from attnc.torch._backend.memory import Memory
from attnc.torch._backend.nodes import tensors_of, value_of

_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


class _Recorder(TorchFunctionMode):
    """Adds a node for each call that gives tensors."""

    def __init__(self, call: Node) -> None:
        super().__init__()
        self._call = call
        self._nodes = {id(value_of(x)): x for x in call.all_input_nodes}
        self._numbers: dict[Any, Node] = {}

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        node = self._call.graph.create_node(kind, target, args, kwargs)
        node.meta = self._call.meta | {"example_value": value}
        self._nodes[id(value)] = node
        return node

    def _size(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self._numbers:
            return self._numbers[expression]
        for node in self._nodes.values():
            for axis, size in enumerate(getattr(value_of(node), "shape", ())):
                if isinstance(size, torch.SymInt) and size.node.expr == expression:
                    found = self._add("call_method", "size", (node, axis), {}, size)
                    return self._numbers.setdefault(expression, found)
        if expression.is_Pow:
            return self._combined(operator.mul, [expression.base] * int(expression.exp))
        return self._combined(_ARITHMETIC[type(expression).__name__], expression.args)

    def _combined(self, function: Any, terms: Any) -> Any:
        def pair(a: Any, b: Any) -> Node:
            value = function(value_of(a), value_of(b))
            return self._add("call_function", function, (a, b), {}, value)

        return functools.reduce(pair, map(self._size, terms))

    def node_of(self, item: Any) -> Any:
        if isinstance(item, torch.SymInt):
            return self._size(item.node.expr)
        if isinstance(item, torch.SymFloat):
            return float(item)
        return self._nodes[id(item)] if isinstance(item, Tensor) else item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(x, Tensor) for x in tree_leaves(result)):
            is_method = getattr(Tensor, func.__name__, None) is func
            kind, target = ("call_method", func.__name__) if is_method else ("call_function", func)
            own: Any = map_aggregate((args, kwargs or {}), self.node_of)
            node = self._add(kind, target, own[0], own[1], result)
            for n, part in enumerate(() if isinstance(result, Tensor) else result):
                self._add("call_function", operator.getitem, (node, n), {}, part)
        return result


def _body() -> Any:
    """The function would otherwise hand its whole call to the recorder."""
    original: Any = multi_head_attention_forward
    names = original.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(original.__code__, names, None, original.__defaults__)


def inline_multihead(module: GraphModule) -> None:
    graph = module.graph
    calls = [x for x in graph.nodes if x.target is multi_head_attention_forward]
    if not calls:
        return
    memory = Memory(graph)
    for call in calls:
        args, kwargs = torch.fx.map_arg((call.args, call.kwargs), value_of)
        first: Any = tensors_of(call)[0]
        trains = torch.set_grad_enabled(first.requires_grad)
        with graph.inserting_before(call), trains, first.fake_mode, memory.autocast_at(call):
            with enable_python_dispatcher(), _Recorder(call) as recorder:  # keeps sizes symbolic
                results = _body()(*args, **kwargs)
            for user in list(call.users):
                user.replace_all_uses_with(recorder.node_of(results[user.args[1]]))
                graph.erase_node(user)
        graph.erase_node(call)
