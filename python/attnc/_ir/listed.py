"""Rewrites a pass over all keys, under a mask that a list fills, as a pass over the listed keys.

A `listed` node says that a list names a place. Its first argument is the place, and the others say
which list it is. With blocks of B keys, and f neutral wherever `listed` is false:

    reduce_j f(j, listed(j // B))  =  reduce_n f(B entry[n // B] + n % B, counts[n // B])
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from attnc._ir import integers, proofs, sizes
from attnc._ir.algebra import apply, at_place, rebuild, resolve
from attnc._ir.nodes import BINDERS, HOST, Node, const, intern, variable, walk

_NEUTRAL = {"mix": 0.0, "sum": 0.0, "any": False, "amax": -math.inf, "logsumexp": -math.inf}
_ABSORBING = {"and": False, "or": True, "add": -math.inf, "mul": 0.0}
_BY_FIRST = {("softmax", -math.inf): 0.0, ("sub", -math.inf): -math.inf, ("div", 0.0): 0.0}
_FUNCTIONS: dict[str, Callable[..., Any]] = HOST | {"exp": math.exp, "exp2": lambda x: 2.0**x}


class Lists(Protocol):
    """`index` is the arguments of a `listed` node that follow its place."""

    count: Node

    def entry(self, index: Sequence[Node], n: Node) -> tuple[Node, Node]:
        """A place, and whether it counts."""

    def checked(self, index: Sequence[Node], result: Node) -> Node:
        """A row's result, which means nothing if its list has a bad index."""

    def as_mask(self, index: Sequence[Node], place: Node) -> Node:
        """Whether the list names that place."""


class Choice(NamedTuple):
    """What a pass has become."""

    entries: Node
    block: Node
    keys: Node
    by_query: bool  # each query has a list of its own


class NotListedError(Exception):
    """A pass may need keys that no list names."""


def listed(number: int, place: Node, index: Sequence[Node]) -> Node:
    return intern("listed", "bool", (place, *index), number)


class _Unlisted:
    """The constant that a formula is where `mark` is false, or None."""

    def __init__(self, mark: Node) -> None:
        self._known: dict[Node, Any] = {mark: False}

    def __call__(self, node: Node) -> Any:
        if node not in self._known:
            self._known[node] = self._find(node)
        return self._known[node]

    def _find(self, node: Node) -> Any:
        op, args = node.op, node.args
        if op == "const":
            return node.attr
        if op in BINDERS or op in ("var", "load", "listed", "symbol"):
            return None
        if op in ("checked", "detach"):
            return self(args[0])
        known = list(map(self, args))
        if op == "select" and known[0] is not None:
            return known[1 if known[0] else 2]
        if None in known:
            return _absorbed(node, known)
        if op == "wrap":
            return known[0] if node.attr[0] <= known[0] <= node.attr[1] else None
        try:
            return _FUNCTIONS[op](*known)
        except (KeyError, ArithmeticError, ValueError):
            return None


def _absorbed(node: Node, known: list[Any]) -> Any:
    """The constant that it is, whatever the arguments that aren't known."""
    op = node.op
    if op == "select":
        return known[1] if known[1] == known[2] else None
    if node.kind == "int":
        return 0 if op in ("mul", "and") and 0 in known else None
    if op in _ABSORBING and _ABSORBING[op] in known:
        return _ABSORBING[op]
    if op == "mul" and -math.inf in known:
        factor = node.args[known.index(None)]
        return (
            -math.inf if factor.uniform and sizes.decide(apply("lt", const(0.0), factor)) else None
        )
    return _BY_FIRST.get((op, known[0])) if known else None


def _as_blocks(place: Node, key: Node) -> tuple[Node, Node] | None:
    """B and c, if the place is (key + c) // B."""
    atoms = (x for x in walk(place) if x.op == "floordiv" and key.attr in x.free)
    blocks = next(atoms, place)
    inner, size = blocks.args if blocks.op == "floordiv" else (place, const(1))
    within, before = integers.sub(inner, key), integers.sub(place, blocks)
    if not (size.uniform and within.uniform and before.uniform and sizes.at_most(const(1), size)):
        return None
    return size, integers.add(within, integers.mul(before, size))


def _mapped(root: Node, rule: Callable[[Node], Node | None], done: dict[Node, Node]) -> Node:
    """`rule` replaces a node whole, or gives None."""
    if root not in done:
        with at_place(root.place):
            new = rule(root)
            if new is None:
                args = tuple(_mapped(arg, rule, done) for arg in root.args)
                new = root if args == root.args else rebuild(root, args)
        done[root] = new
    return done[root]


def _is_pass(node: Node) -> bool:
    return node.op in BINDERS and node.op != "scores" and node.args[1].per_score


class Rewriting:
    """All passes go over listed keys, or none: a kernel's rows are heads, or else queries."""

    def __init__(self, lists: Sequence[Lists]) -> None:
        self._lists = lists
        self._passes: dict[Node, tuple[Node, Node]] = {}
        self.choices: list[Choice] = []

    def __call__(self, root: Node) -> Node:
        """Raises NotListedError."""
        return _mapped(_mapped(root, self._outermost, {}), self._as_mask, {})

    def _outermost(self, node: Node) -> Node | None:
        if not _is_pass(node):
            return None
        new, mark = self._pass(node)
        lists: Lists = self._lists[mark.attr]
        return lists.checked(mark.args[1:], new)

    def _as_mask(self, node: Node) -> Node | None:
        if node.op != "listed":
            return None
        place, *index = (_mapped(arg, self._as_mask, {}) for arg in node.args)
        lists: Lists = self._lists[node.attr]
        return lists.as_mask(index, place)

    def _pass(self, node: Node) -> tuple[Node, Node]:
        """Also the mark whose list it goes over."""
        if node not in self._passes:
            key, body = node.args[:2]
            marks = (x for x in walk(body, lambda x: x.op not in BINDERS) if x.op == "listed")
            for mark in sorted(marks, key=lambda x: x.attr):
                if (
                    node.op in _NEUTRAL
                    and not any(key.attr in x.free for x in mark.args[1:])
                    and (blocks := _as_blocks(mark.args[0], key))
                    and _Unlisted(mark)(body) == _NEUTRAL[node.op]
                    and sizes.at_most(const(1), key.args[0])
                ):
                    self._passes[node] = self._over_list(node, mark, *blocks), mark
                    break
            else:
                raise NotListedError
        return self._passes[node]

    def _over_list(self, node: Node, mark: Node, block: Node, offset: Node) -> Node:
        key, lists, index = node.args[0], self._lists[mark.attr], mark.args[1:]
        count, keys = resolve(lists.count), key.args[0]
        var = variable(integers.mul(count, block), f"{key.attr}n")
        entry, counts = lists.entry(index, integers.floordiv(var, block))
        start = integers.sub(integers.mul(entry, block), offset)
        position = integers.add(start, integers.mod(var, block))
        shown = proofs.both(counts, apply("le", const(0), position), apply("lt", position, keys))
        position = apply("min", apply("max", position, const(0)), integers.sub(keys, 1))
        done = {key: position, mark: shown}

        def rule(part: Node) -> Node | None:
            if _is_pass(part):
                if key.attr in part.free:
                    raise NotListedError
                return self._pass(part)[0]
            if part.op != "scores":
                return None
            args = [_mapped(arg, rule, done) for arg in part.args]
            args[3:5] = (var if key.attr in row.free else row for row in part.args[3:5])
            return rebuild(part, args)

        product = next(x for x in walk(node.args[1]) if x.op == "scores")
        by_query = any(row in index or row is const(0) for row in product.args[3:5])
        self.choices.append(Choice(count, block, keys, by_query))
        return rebuild(node, [var, *(_mapped(arg, rule, done) for arg in node.args[1:])])
