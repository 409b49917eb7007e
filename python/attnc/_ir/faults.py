"""Turns an index beyond its table into NaN in the results that use it.

Each formula gets a *fault*: the condition under which it comes from such an index. A float is then
NaN. An integer or a boolean hands its fault on to the first float that depends on it. The other
side of an `&`, the untaken side of a `where` and a hidden score hand on nothing.
"""

import contextvars
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnc._ir import biases, chosen, ranking, uses
from attnc._ir.algebra import (
    apply,
    at_place,
    convert,
    negation,
    parts_of,
    rebuild,
    reduce,
    substitute,
)
from attnc._ir.nodes import BINDERS, REDUCTIONS, Node, const, current, intern, walk
from attnc._ir.proofs import both, either
from attnc._ir.ranges import INT32
from attnc._ir.uses import HIDING

# The numbers of the only sites to check, while the one to blame for a NaN is sought.
suspects: contextvars.ContextVar[frozenset[int] | None]
suspects = contextvars.ContextVar("suspects", default=None)

# These give NaN for NaN, and so do their derivatives, or those don't depend on the operand.
_SMOOTH = {"add", "sub", "mul", "div", "neg", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh"}


class _Guarded(NamedTuple):
    value: Node
    fault: Node
    exact: bool = True  # else the fault is a NaN that came through a sum, whatever caused it


def _nan_if(fault: Node, value: Node) -> Node:
    return value if fault is const(False) else intern("nan_if", "float", (fault, value))


def _spoiled(value: Node, fault: Node) -> Node:
    """NaN under the masks and the scale, so that those stay as cheap as they are."""
    if value.op == "mul" and value.args[1].uniform:
        return apply("mul", _spoiled(value.args[0], fault), value.args[1])
    if value.op == "select" and (mask := uses.hidden_by(value)) and mask[0] == -math.inf:
        arms = [x if uses.is_const(x, -math.inf) else _spoiled(x, fault) for x in value.args[1:]]
        return apply("select", value.args[0], *arms)
    return _nan_if(fault, value)


def _without(node: Node, op: str, kept: int, done: dict[Node, Node]) -> Node:
    """Replaces each `op` by one of its arguments."""
    if node not in done:
        args = [_without(arg, op, kept, done) for arg in node.args]
        with at_place(node.place):
            same = args == list(node.args)
            goes = node.op == op and not biases.is_bias(node)
            done[node] = args[kept] if goes else node if same else rebuild(node, args)
    return done[node]


def _summed(value: Node) -> _Guarded:
    return _Guarded(value, apply("ne", value, value), exact=False)


def _of_chosen(top: Node, score: _Guarded) -> _Guarded:
    """NaN comes first, so a key with a fault is chosen."""
    value, index = (intern("top", kind, top.args, top.attr) for kind in ("float", "int"))
    if not score.exact or any(x.op in BINDERS for x in walk(score.fault)):
        return _summed(value)._replace(value=top)
    return _Guarded(top, substitute(score.fault, {top.args[0].attr: index}))


def _on_each_score(node: Node, fault: Node, var: Node, key: Node) -> Node:
    """Gives the scores in `node` a fault, whose `var` is their key."""
    if node.op == "scores":
        return uses.checked(node, substitute(fault, {var.attr: key}), key, None)
    if node.op == "mix" or not any(part.op == "scores" for part in walk(node)):
        return node
    own = node.args[0] if node.op in BINDERS else key
    return rebuild(node, [_on_each_score(arg, fault, var, own) for arg in node.args])


class Faults:
    """For the parts of `root`, which counts where all of `given` hold."""

    def __init__(self, root: Node, given: Sequence[Node] = ()) -> None:
        only = suspects.get()
        doubtful = uses.doubtful(root, given).items()
        self._sites = {site: x for site, x in doubtful if only is None or site.number in only}
        current().checks.update((site.number, site) for site in self._sites)
        self._unhidden: set[Node] = set()  # tests that a tensor's element is not -inf, or not 0
        self._keys = {x.args[0].attr for x in ranking.tops_in(root)}
        self._plain: dict[Node, Node] = {}
        self._guarded: dict[Node, _Guarded] = {}

    def value(self, node: Node) -> Node:
        return self._visit(node).value

    def value_and_fault(self, node: Node) -> tuple[Node, Node]:
        return self._visit(node)[:2]

    def masked(
        self, mask: Node, value: Node, hidden: float, keeps: bool = True
    ) -> tuple[Node, Node, Node]:
        """A mask that lets its faults through, `value` as NaN at those, and their condition."""
        fault = both(self._visit(mask).fault, self._shows(value, hidden))
        return self._assuming(mask, keeps), _spoiled(self.value(value), fault), fault

    def _unchecked(self, node: Node) -> Node:
        return _without(node, "checked", 0, self._plain) if node.has_checks else node

    def _assuming(self, condition: Node, outcome: bool) -> Node:
        """With `outcome` where it has a fault. Its other terms stay apart, and so stay bounds."""
        value, fault, _ = self._visit(condition)
        if fault is const(False):
            return value
        if condition.op in ("and", "or"):
            return apply(condition.op, *(self._assuming(x, outcome) for x in condition.args))
        if condition.op == "xor" and condition.args[1] is const(True):
            return negation(self._assuming(condition.args[0], not outcome))
        return either(value, fault) if outcome else both(value, negation(fault))

    def _shows(self, node: Node, hidden: float) -> Node:
        by_value = apply("ne", self.value(node), const(hidden))
        self._unhidden.add(by_value)
        terms = uses.shown(node, hidden)
        return both(*(by_value if x is uses.unknown() else self._assuming(x, True) for x in terms))

    def _visit(self, node: Node) -> _Guarded:
        if not node.has_checks:
            return _Guarded(node, const(False))
        if node not in self._guarded:
            parts = [self._visit(arg) for arg in node.args]
            with at_place(node.place):
                self._guarded[node] = self._combine(node, parts)
        return self._guarded[node]

    def _combine(self, node: Node, parts: list[_Guarded]) -> _Guarded:
        op, exact = node.op, all(part.exact for part in parts)
        values, faults = [part.value for part in parts], [part.fault for part in parts]
        if op == "checked":
            is_open = node.attr is None or node.attr in self._sites
            faults.append(values[1] if is_open else const(False))
        fault = either(*faults)
        if fault is const(False):
            return _Guarded(self._unchecked(node), fault)
        if op in ("checked", "load"):
            value = self._unchecked(node) if exact or op == "load" else values[0]
            spoil = _spoiled if node.per_score else _nan_if
            if node.kind == "float":
                value = spoil(value=value, fault=fault)
            return _Guarded(value, fault, exact)
        if any(ranking.is_head_sum(node, key) for key in self._keys):
            return self._head_sum(node) or _summed(rebuild(node, values))
        if op in ("scores", "mix"):
            return getattr(self, f"_{op}")(node, parts, fault) or _summed(rebuild(node, values))
        if op == "select":
            return self._select(node, parts, exact)
        if op in HIDING and node.kind == "float" and exact:
            return self._beside_a_mask(node, values, faults)
        value = rebuild(node, values)
        if op == "softmax" or (op in REDUCTIONS and op != "kth" and node.kind == "float"):
            return _summed(value)
        if op == "top":
            return _of_chosen(value, parts[1])
        if op in REDUCTIONS:
            body = _nan_if(fault, convert(values[1], "float"))
            fault, exact = _summed(reduce("amax", values[0], body)).fault, False
        elif op == "concat":
            index, ends, fault = values[0], parts_of(node)[1], faults[-1]
            for end, own in zip(ends[-2::-1], faults[-2 : len(ends) : -1], strict=True):
                fault = apply("select", apply("lt", index, end), own, fault)
            spoiled = _nan_if(faults[0], value) if node.kind == "float" else value
            return _Guarded(spoiled, either(faults[0], fault), exact)
        elif op in ("and", "or") and node.kind == "bool":
            open_ = [self._assuming(x, op == "and") for x in node.args[::-1]]
            open_ = open_ if op == "and" else list(map(negation, open_))
            fault = either(*map(both, faults, open_))
        carries = op in _SMOOTH or not (exact or op in ("pow", "kth", "to_float"))
        return _Guarded(
            value if carries or node.kind != "float" else _nan_if(fault, value), fault, exact
        )

    def _select(self, node: Node, parts: list[_Guarded], exact: bool) -> _Guarded:
        (test, doubt, _), yes, no = parts
        taken = either(both(test, yes.fault), both(negation(test), no.fault))
        value = apply("select", test, yes.value, no.value)
        # As in a ReLU, a comparison with NaN may choose that NaN.
        passes = test.op in ("lt", "le") and no.value in test.args and doubt is no.fault
        if node.kind != "float" or doubt is const(False) or (passes and not exact):
            return _Guarded(value, either(doubt, taken), exact)
        if not (mask := uses.hidden_by(node)):
            return _Guarded(_nan_if(doubt, value), either(doubt, taken), exact)
        hidden, keeps = mask
        arm = node.args[1 if keeps else 2]
        test, spoiled, doubt = self.masked(node.args[0], arm, hidden, keeps)
        is_indicator = hidden == 0 and arm.op == "const"  # which fusion looks for
        arms = (arm if is_indicator else spoiled, const(hidden))[:: 1 if keeps else -1]
        value = apply("select", test, *arms)
        if is_indicator:
            value = apply("mul", value, _nan_if(doubt, const(1.0)))
        return _Guarded(value, either(doubt, taken), exact)

    def _beside_a_mask(self, node: Node, values: list[Node], faults: list[Node]) -> _Guarded:
        """NaN survives a sum with -inf, or a product with 0, where fusion makes no mask of that."""
        hidden = HIDING[node.op]
        pairs = [
            (f, x) for f, x in zip(faults, node.args[::-1], strict=True) if f is not const(False)
        ]
        fault = either(*(both(own, self._shows(other, hidden)) for own, other in pairs))
        terms = [term for _, other in pairs for term in uses.shown(other, hidden)]
        value = rebuild(node, values)
        if uses.unknown() in terms or (terms and not node.per_score):
            masks = [x for x in uses.shown(node, hidden) if x is not uses.unknown()]
            where = both(fault, *(self._assuming(x, True) for x in masks))
            value = _nan_if(where, _without(value, "nan_if", 1, {}))
        return _Guarded(value, fault)

    def _of_row(self, operand: Node, fault: Node, columns: frozenset[str]) -> Node | None:
        """The fault of any column in a row, if the indices are the same for all."""

        def visit(node: Node) -> Node | None:
            if node.free.isdisjoint(columns):
                return node
            if node.op in ("and", "or", "select"):
                a, b = map(visit, node.args[-2:])
                return (both if node.op == "and" else either)(a, b) if a and b else None
            is_plain = all(x.op != "load" for x in walk(node))
            return const(True) if is_plain or node in self._unhidden else None

        indices = (x.args[1] for x in walk(operand) if x.op == "checked" and x.attr in self._sites)
        return visit(fault) if all(x.free.isdisjoint(columns) for x in indices) else None

    def _of_looked_up(self, operand: Node, columns: frozenset[str]) -> Node | None:
        """The fault of a row that comes through a sum, as a norm's does: that of its look-ups."""
        parts = list(walk(operand))
        checks = [x.args[1] for x in parts if x.op == "checked" and x.attr in self._sites]
        choices = (x for x in parts if x.op in ("select", "concat") and x.kind == "float")
        chooses = any(  # by a row's index, and so may pass its look-ups over
            x.has_checks
            and x.args[0].free.isdisjoint(columns)
            and all(y.op not in REDUCTIONS for y in walk(x.args[0]))
            for x in choices
        )
        if chooses or not all(x.free <= operand.free - columns for x in checks):
            return None
        return (
            either(*map(self._unchecked, checks)) if chosen.is_looked_up(operand, columns) else None
        )

    def _moved(self, operand: Node, part: _Guarded, columns: frozenset[str]) -> Node | None:
        """The fault of a whole row, if it can stand for those of the row's elements."""
        if part.fault is const(False):
            return part.fault
        if part.exact:
            return self._of_row(operand, part.fault, columns)
        return self._of_looked_up(operand, columns)

    def _scores(self, node: Node, parts: list[_Guarded], _: Node) -> _Guarded | None:
        """A NaN in a hidden row of Q or K would reach the gradients of others.

        And rows that are gathered as they are read can't be made NaN.
        """
        may_hide = any(self._sites.get(x.attr) for x in walk(node) if x.op == "checked")
        are_rows = any(chosen.is_looked_up(x, node.args[0].free) for x in node.args[1:3])
        if not (may_hide or are_rows):
            return None
        own = [self._moved(*pair, node.args[0].free) for pair in zip(node.args, parts, strict=True)]
        if None in own:
            return None
        moved = either(*filter(None, own))
        return _Guarded(_nan_if(moved, self._unchecked(node)), moved)

    def _head_sum(self, node: Node) -> _Guarded | None:
        """Tests a key or a query once, and not for each head."""
        var, term = node.args
        parts = list(walk(term, lambda x: x.op not in ("scores", "load")))
        if any(x.op == "select" and x.per_score and not x.args[0].per_score for x in parts):
            return None  # a mask may hide the fault
        reads = [self._visit(x) for x in parts if x.op in ("scores", "load", "checked")]
        fault = either(*(x.fault for x in reads))
        if var.attr in fault.free or not all(x.exact for x in reads):
            return None
        return _Guarded(_nan_if(fault, self._unchecked(node)), fault)

    def _mix(self, node: Node, parts: list[_Guarded], _: Node) -> _Guarded | None:
        """A NaN in a hidden row of V would reach the other rows of its tile."""
        var, weights, values, precision = node.args
        if parts[2].fault is const(False):
            return None
        columns = values.free - weights.free
        if not uses.shown(weights, 0.0) and not chosen.is_looked_up(values, columns):
            return None
        moved = self._moved(values, parts[2], columns)
        if moved is None:
            return None
        spoiled = self.value(_on_each_score(weights, moved, var, var))
        return _summed(rebuild(node, (var, spoiled, self._unchecked(values), precision)))


def guarded(root: Node) -> Node:
    """`root` as a float with no `checked` node."""
    root = convert(root, "float")
    return biases.guarded_rows(Faults(root).value(root) if root.has_checks else root)


def guarded_integer(root: Node) -> Node:
    """An integer has no NaN, so it is past the end of any table instead. A boolean is true."""
    if not root.has_checks:
        return root
    value, fault = Faults(root).value_and_fault(root)
    return apply("select", fault, convert(const(INT32[1]), root.kind), value)
