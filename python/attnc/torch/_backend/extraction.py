"""Makes a function of some nodes of a graph, tries to fuse it, and puts a call in their place."""

import operator
import re
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.fx import Graph, GraphModule, Node

from attnc._errors import Error, UnsupportedError
from attnc.torch._backend import nodes
from attnc.torch._backend.memory import Memory
from attnc.torch._backend.nodes import name_of, storages_of, value_of
from attnc.torch._compile import op_calls
from attnc.torch._compile.examples import Example, hint
from attnc.torch._fused_function import Fused


def refusal(node: Node, reason: str) -> UnsupportedError:
    file, line = nodes.place_of(node)
    return UnsupportedError(f"{file}:{line}: {reason}")


def _order_of(tensor: Tensor) -> list[int]:
    """Its axes as they lie in memory."""
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=lambda axis: -hint(tensor.stride(axis)))


def _stand_in(value: Any) -> Any:
    return Example.of(value).made(torch.zeros) if isinstance(value, Tensor) else hint(value)


class Extraction:
    """The `moved` nodes leave the graph, and the other `members` are only repeated.

    Raises:
        attnc.Error: they can't all run at the place of the last, or don't fuse.
    """

    def __init__(self, members: set[Node], moved: set[Node], memory: Memory) -> None:
        self._members, self._moved = memory.in_order(members), moved
        self._memory, self._place = memory, self._members[-1]
        self._results = [x for x in self._members if x in moved and not moved >= x.users.keys()]
        given = (x for node in self._members for x in node.all_input_nodes if x not in members)
        self._inputs = sorted(dict.fromkeys(given), key=lambda x: not nodes.tensors_of(x))
        self._check_values()
        self.trains = any(value_of(x).requires_grad for x in self._results)
        self._has_learners = any(x.requires_grad for y in self._inputs for x in nodes.tensors_of(y))
        self._check_order()
        self._function = self._as_function()
        self._try()

    def _check_values(self) -> None:
        for node in self._inputs + self._results:
            value = value_of(node)
            is_number = isinstance(value, int | float | torch.SymInt | torch.SymFloat)
            if isinstance(value, Tensor):
                if debug_unwrap(value) is not value:
                    raise refusal(node, "it is under torch.vmap or torch.func")
                is_plain = type(value).__name__ == "FakeTensor" and value.layout == torch.strided
                if not is_plain or value.device.type not in ("cpu", "cuda"):
                    raise refusal(node, "this isn't a plain tensor on the CPU or a CUDA device")
            elif not is_number or node in self._results:
                raise refusal(node, f"`{name_of(node)}` gives no tensor, and is needed elsewhere")
            if None in map(hint, value.shape if isinstance(value, Tensor) else [value]):
                raise refusal(node, "this depends on a number that is read from a tensor")

    def _check_order(self) -> None:
        memory, order = self._memory, self._memory.order
        span = range(order[self._members[0]], order[self._place])
        own = memory.modes[self._place]
        for node in self._members:
            modes = memory.modes[node]
            if node not in self._moved and not self.trains:  # its gradient stays where it is
                modes = modes._replace(has_gradient=own.has_gradient)
            if modes != own and nodes.tensors_of(node):
                raise refusal(node, "autocast or autograd is switched within it")
        self._delayed: list[Node] = []  # they need a result, and so must follow the call
        waited = set(self._results)
        for node in memory.nodes[span.start : span.stop]:
            if node not in self._moved and not waited.isdisjoint(node.all_input_nodes):
                if node in self._members or not memory.may_repeat(node, self._place):
                    raise refusal(node, "this needs one of its results before the others are made")
                self._delayed.append(node)
                waited.add(node)
        if not set(self._delayed).isdisjoint(self._inputs):
            raise refusal(self._delayed[0], "this needs one of its results to make another")
        read, made = storages_of(self._inputs), storages_of(self._members)
        for node, written in memory.writes.items():
            if node in self._members:
                is_harmful = bool(written & read or written - made)
            elif order[node] in span:
                early = [x for x in self._members if order[x] < order[node]]
                operands = (x for member in early for x in member.all_input_nodes)
                is_harmful = bool(written & storages_of([*early, *operands]))
            else:  # results that shared their memory no longer would
                is_harmful = sum(bool(written & storages_of([x])) for x in self._results) > 1
            if is_harmful:
                raise refusal(node, f"`{name_of(node)}` changes a tensor that it shares")

    def _as_function(self) -> GraphModule:
        """Its names are its own, so that like layers have one text. It is given only the numbers
        that aren't its tensors' sizes."""
        graph = Graph()
        own: dict[Node, Node] = {}
        sizes: dict[Any, tuple[Node, int]] = {}
        self._operands: list[Node] = []
        for node in self._inputs:
            value = value_of(node)
            if not isinstance(value, torch.SymInt) or value.node.expr not in sizes:
                own[node] = graph.placeholder(f"input{len(own)}")
                self._operands.append(node)
            for axis, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    sizes.setdefault(size.node.expr, (own[node], axis))
        for node in self._inputs:
            if node not in own:
                own[node] = graph.call_method("size", sizes[value_of(node).node.expr])
        self._origins: dict[Node, Node] = {}
        for node in self._members:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), own.__getitem__)
            own[node] = graph.create_node(node.op, node.target, args, kwargs)
            self._origins[own[node]] = node
        orders = [(own[x], _order_of(value_of(x))) for x in self._results]
        graph.output(tuple(graph.call_method("permute", pair) for pair in orders))
        return GraphModule(torch.nn.Module(), graph)

    def _try(self) -> None:
        """Runs it once on zeros, and its gradients, which also compiles their kernels."""
        forward = type(self._function).forward
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(self.trains):
                operands = [_stand_in(value_of(x)) for x in self._operands]
                with self._memory.autocast_at(self._place):
                    results = Fused(forward)(None, *operands)
                if wanted := [x for x in results if x.requires_grad]:
                    torch.autograd.backward(wanted, [torch.zeros_like(x) for x in wanted])
        except Error as error:
            raise UnsupportedError(self._with_users_lines(str(error).splitlines()[0])) from error

    def _with_users_lines(self, message: str) -> str:
        function: Any = self._function
        listed = list(function.graph.nodes)

        def users_line(found: re.Match[str]) -> str:
            line = int(found[1]) - type(function).forward.__code__.co_firstlineno
            made = listed[function._lineno_map.get(line) or 0]
            return "{}:{}".format(*nodes.place_of(self._origins.get(made, self._place)))

        return re.sub(r"<eval_with_key>[^:\s]*(?: from \S+ in \w+)?:(\d+)", users_line, message)

    def _kept(self, node: Node, original: Node) -> Node:
        """A copy, if the backward pass needs a tensor that a later op changes."""
        order, place = self._memory.order, self._memory.order[self._place]
        later = (x for writer, x in self._memory.writes.items() if order[writer] > place)
        changes = self.trains and any(x & storages_of([original]) for x in later)
        return node.graph.call_method("clone", (node,)) if changes else node

    def replace(self, module: GraphModule) -> None:
        graph, name = module.graph, f"attnc_{self._place.name}"
        module.add_submodule(name, self._function)
        with graph.inserting_before(self._place):
            call = graph.call_function(
                op_calls.fuse,
                (graph.get_attr(name), *(self._kept(x, x) for x in self._operands)),
                {"schedule": None, "deterministic": False},
            )
            for n, result in enumerate(self._results):
                order = _order_of(value_of(result))
                back = [order.index(axis) for axis in range(len(order))]
                new = graph.call_method(
                    "permute", (graph.call_function(operator.getitem, (call, n)), back)
                )
                new = self._kept(new, result)
                if not value_of(result).requires_grad and self._has_learners:
                    new = graph.call_method("detach", (new,))
                result.replace_all_uses_with(new, lambda user: user not in self._moved)
                new.meta = result.meta.copy()
        for node in self._delayed:
            self._place.prepend(node)
        for node in reversed(self._members):
            if not node.users and (node in self._moved or node not in self._memory.writes):
                graph.erase_node(node)
