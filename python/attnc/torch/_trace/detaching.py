"""detach() and no_grad().

A detached formula reads a twin of each source that needs a gradient, so it stays a formula like any
other. Only as the graph is written does a twin become `attn.detach` of what is computed anyway.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from attnc._ir.algebra import at_place, rebuild
from attnc._ir.nodes import BINDERS, Node, current, intern, walk
from attnc.torch._trace.values import Value


def _rewritten(root: Node, done: dict[Node, Node], rule: Callable[[Node], Node | None]) -> Node:
    """`rule` replaces a node whole, or gives None."""
    if root.op == "var" or root.uniform:
        return root
    if root not in done:
        trace = current()
        with at_place(root.place):
            new = rule(root)
            if new is None:
                args = tuple(_rewritten(arg, done, rule) for arg in root.args)
                new = root if args == root.args else rebuild(root, args)
        if root in trace.halves:
            trace.halves[new] = trace.halves[root]
        if root in trace.rounded:
            trace.rounded.add(new)
        done[root] = new
    return done[root]


def assume_gradients() -> None:
    """Has the current trace take every source to need one."""
    current().needs_gradient = lambda _: True


def _is_tracked(node: Node) -> bool:
    """Whether it is a leaf to which a gradient flows. A mod's `score` may always be."""
    trace = current()
    if node.op != "load" or node.kind != "float":
        return node.op == "score"
    source = trace.sources[node.attr]
    return source.twin_of is None and not source.is_low_part and trace.needs_gradient(node.attr)


def _tracked_in(root: Node) -> Iterable[Node]:
    return filter(_is_tracked, walk(root, lambda node: node.op != "detach"))


def has_gradient(root: Node) -> bool:
    return current().records and any(_tracked_in(root))


def _with_source(load: Node, source: int, rule: Callable[[Node], Node]) -> Node:
    return intern("load", load.kind, [*map(rule, load.args)], source)


def frozen(root: Node) -> Node:
    trace = current()
    if not trace.records:
        return root

    def rule(node: Node) -> Node | None:
        if not _is_tracked(node):
            return None
        if node.op == "score":
            return intern("detach", "float", [node])
        if node.attr not in trace.twins:
            trace.twins[node.attr] = len(trace.sources)
            trace.sources.append(trace.sources[node.attr]._replace(twin_of=node.attr))
        return _with_source(node, trace.twins[node.attr], frozen)

    return _rewritten(root, trace.frozen, rule)


def detached(item: Any) -> Any:
    """An op's result, with each tensor of floats in it detached."""
    if isinstance(item, tuple) and item and isinstance(item[0], Value):
        return getattr(type(item), "_make", tuple)(map(detached, item))
    if not (isinstance(item, Value) and item.dtype.is_floating_point and current().records):
        return item
    value = Value(item.shape, item.dtype, lambda index: frozen(item.at(index)))
    value.order, value.name, value.detaches = item.order, item.name, item.detaches or item
    return value


def as_in_this_mode(item: Any) -> Any:
    return item if torch.is_grad_enabled() else detached(item)


class Thawing:
    """Makes results share their products and passes with the detached ones among them."""

    def __init__(self, results: Sequence[Node]) -> None:
        twins = current().twins
        used = {x.attr for root in results for x in _tracked_in(root)} if twins else set()
        # Another twin stays an input, so that its tensor gets no gradient at all.
        self._originals = {twin: source for source, twin in twins.items() if source in used}
        self._thawed: dict[Node, Node] = {}
        self._done: dict[Node, Node] = {}

    def thawed(self, root: Node) -> Node:
        """The same numbers, with their gradients."""

        def rule(node: Node) -> Node | None:
            if node.op == "load" and node.attr in self._originals:
                return _with_source(node, self._originals[node.attr], self.thawed)
            return None

        return _rewritten(root, self._thawed, rule)

    def _rule(self, node: Node) -> Node | None:
        if node.op == "softmax":  # its pass must stay its own
            element, total = node.args
            inner = intern(total.op, total.kind, [*map(self, total.args)])
            return intern("softmax", "float", (self(element), inner))
        if node.kind != "float":
            return self.thawed(node)
        if node.op not in (*BINDERS, "load") or has_gradient(node):
            return None
        return node if (whole := self.thawed(node)) is node else intern("detach", "float", [whole])

    def __call__(self, root: Node) -> Node:
        return _rewritten(root, self._done, self._rule) if self._originals else root
