"""The order of a graph's nodes, which of them change what, and the modes under which each runs."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from attnc.torch._backend import nodes
from attnc.torch._backend.nodes import name_of, storages_of


class Modes(NamedTuple):
    has_gradient: bool
    autocasts: tuple[Node, ...]  # those that are entered
    others: int  # how many switches of any other kind have been

    def after(self, node: Node) -> "Modes":
        name = name_of(node)
        if name == "_set_grad_enabled":
            return self._replace(has_gradient=bool(node.args[0]))
        if name == "_enter_autocast":
            return self._replace(autocasts=(*self.autocasts, node))
        if name == "_exit_autocast" and self.autocasts[-1:] == node.args[:1]:
            return self._replace(autocasts=self.autocasts[:-1])
        return self._replace(others=self.others + 1) if nodes.sets_mode(node) else self


class Memory:
    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.order = {node: n for n, node in enumerate(self.nodes)}
        self.writes = {node: found for node in self.nodes if (found := nodes.written_by(node))}
        self._changed = set().union(*self.writes.values())
        self.modes: dict[Node, Modes] = {}
        # Dynamo records a switch only if it changes the mode.
        first = next((x for x in self.nodes if name_of(x) == "_set_grad_enabled"), None)
        modes = Modes(first is None or not first.args[0], (), 0)
        for node in self.nodes:
            modes = self.modes[node] = modes.after(node)

    def in_order(self, members: Iterable[Node]) -> list[Node]:
        return sorted(members, key=self.order.__getitem__)

    def autocast_at(self, place: Node) -> contextlib.ExitStack:
        """Enters what the graph has entered by then."""
        stack = contextlib.ExitStack()
        for node in self.modes[place].autocasts:
            args: Any = node.args
            stack.enter_context(torch.autocast(*args))
        return stack

    def shares_modes(self, node: Node, place: Node) -> bool:
        return self.modes[node] == self.modes[place]

    def may_repeat(self, node: Node, place: Node) -> bool:
        """Whether running it again just before `place` gives what it gave."""
        return (
            nodes.is_repeatable(node)
            and not self._changed & storages_of([node, *node.all_input_nodes])
            and self.shares_modes(node, place)
        )
