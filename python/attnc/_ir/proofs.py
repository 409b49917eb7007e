"""What the host can say of a condition on indices, from the sizes of a call.

A proof ends in inequalities between sizes. They become guards, so a later call that breaks one is
traced, and judged, anew.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from attnc._ir import integers, reals, sizes
from attnc._ir.algebra import apply, negation, parts_of, resolve, substitute
from attnc._ir.nodes import Node, const, current, walk
from attnc._ir.ranges import MAX_SIZE, Range

_MAX_STEPS = 200  # of splitting one goal into cases
_MAX_VARIABLES = 5  # whose ends are tried in every combination


def both(*conditions: Node) -> Node:
    return functools.reduce(
        lambda a, b: a if a is b else apply("and", a, b), conditions, const(True)
    )


def either(*conditions: Node) -> Node:
    return functools.reduce(
        lambda a, b: a if a is b else apply("or", a, b), conditions, const(False)
    )


def conjuncts(condition: Node, holds: bool = True) -> list[Node]:
    """The conditions that all hold where `condition` does, or where it doesn't."""
    if condition.op == ("and" if holds else "or"):
        return [part for arg in condition.args for part in conjuncts(arg, holds)]
    if condition.op == "xor" and condition.args[1] is const(True):
        return conjuncts(condition.args[0], not holds)
    return [condition if holds else negation(condition)]


def _gaps(condition: Node) -> list[Node]:
    """Formulas that aren't negative just where an integer comparison holds."""
    if condition.op not in ("lt", "le", "eq") or condition.args[0].kind != "int":
        return []
    gap = integers.sub(*condition.args[::-1])
    if condition.op == "eq":
        return [gap, integers.mul(gap, -1)]
    return [integers.sub(gap, int(condition.op == "lt"))]


def _cases(atom: Node) -> list[tuple[Node, Node]]:
    """The formulas that an atom chooses among, each with what is known where it does."""
    if atom.op == "select":
        return [(atom.args[1], atom.args[0]), (atom.args[2], negation(atom.args[0]))]
    if atom.op == "concat":
        return [(piece, const(True)) for piece in parts_of(atom)[2]]
    if atom.op not in ("abs", "min", "max"):
        return []
    a, b = atom.args if atom.op != "abs" else (atom.args[0], integers.mul(atom.args[0], -1))
    order = -1 if atom.op != "min" else 1
    return [(x, apply("le", *(x, y)[::order])) for x, y in ((a, b), (b, a))]


def _atoms(gap: Node) -> Iterator[tuple[Node, int]]:
    """Those that vary, and are a term by themselves, with their coefficients."""
    for monomial, factor in integers.terms(gap).items():
        if len(monomial) == 1 and not monomial[0].uniform:
            yield monomial[0], factor


def _with(gap: Node, atom: Node, value: Node) -> Node:
    factor = integers.terms(gap).get((atom,), 0)
    return integers.add(gap, integers.mul(integers.sub(value, atom), factor))


def _known(conditions: Iterable[Node]) -> list[Node]:
    """Their gaps. A bound on a maximum, as in `abs(x) < 8`, is one on each of its operands."""
    gaps = [gap for whole in conditions for part in conjuncts(whole) for gap in _gaps(part)]
    for gap in gaps:
        for atom, factor in _atoms(gap):
            if atom.op in (("min",) if factor > 0 else ("abs", "max")) and len(gaps) < _MAX_STEPS:
                gaps += [_with(gap, atom, value) for value, _ in _cases(atom)]
    return gaps


def _truncated(real: Node, known: Sequence[Node]) -> tuple[Range, list[Node]] | None:
    """Its range as an integer, and the conditions that pin the numbers which that relies on."""
    pins = []

    def value(node: Node) -> float:
        found: float = sizes.example(node)
        pins.append(apply("eq", node, const(found)))
        return found

    def leaf(node: Node) -> reals.Span:
        if node.uniform:
            return (value(node),) * 2
        floors = [rest for gap in known if (rest := integers.sub(node, gap)).uniform]
        low, high = integers.bounds(node)
        return max([low, *map(value, floors)]), high

    limits = reals.truncated(real, leaf)
    return limits and (limits, pins)


def _premises(goal: Node, known: Sequence[Node], steps: Iterator[int]) -> list[Node] | None:
    """Uniform conditions that hold in this call. As long as they do, `goal` isn't negative."""
    if next(steps, None) is None:
        return None
    for gap in const(0), *known:
        least = integers.extreme(integers.sub(goal, gap), highest=False)
        if least is not None and sizes.example(least) >= 0:
            return [] if integers.is_nonnegative(least) else [apply("le", const(0), least)]
    for atom, factor in _atoms(goal):
        if atom.op == "to_int" and (limits := _truncated(atom.args[0], known)):
            rest = _premises(_with(goal, atom, const(limits[0][factor < 0])), known, steps)
            return None if rest is None else [*limits[1], *rest]
        parts = [
            (_with(goal, atom, value), [*known, *_known([condition])])
            for value, condition in _cases(atom)
        ]
        if atom.op == "wrap":  # it does nothing to a number that fits
            x, (low, high) = atom.args[0], atom.attr
            goals = _with(goal, atom, x), integers.sub(x, low), integers.sub(const(high), x)
            parts = [(part, list(known)) for part in goals]
        found = [_premises(*part, steps) for part in parts]
        if found and None not in found:
            return [premise for premises in found for premise in premises or ()]
    return None


def never(condition: Node, given: Iterable[Node] = ()) -> bool:
    """Whether `condition` is false wherever all of `given` hold. It may say no wrongly."""
    for x in walk(resolve(condition)):  # a kernel has such a divisor compiled in anyway
        if (
            x.op in ("floordiv", "mod")
            and not x.uniform
            and x.args[1].uniform
            and x.args[1].symbols.isdisjoint(current().sizes)
        ):
            sizes.specialize(x.args[1])
    known, premises = _known(map(resolve, given)), []
    for part in conjuncts(resolve(condition), holds=False):
        goals = _gaps(part)
        if not goals and part is not const(True):
            return False
        for goal in goals:
            found = _premises(goal, known, iter(range(_MAX_STEPS)))
            if found is None:
                return False
            premises += found
    for premise in premises:
        sizes.decide(premise)
    return True


def outside(x: Node, low: Node, end: Node) -> Node:
    return apply("or", apply("lt", x, low), apply("le", end, x))


def stays_within(x: Node, limits: Range) -> bool:
    return never(outside(x, const(limits[0]), const(limits[1] + 1)))


def witness(conditions: Sequence[Node]) -> dict[str, Node] | None:
    """Indices at which all the conditions hold whatever the tensors do, if their ends give any.

    An extent of `MAX_SIZE` is one that isn't known.
    """
    whole = resolve(both(*conditions))
    variables = {x.attr: x.args[0] for x in walk(whole) if x.op == "var" and x.attr in whole.free}
    if len(variables) > _MAX_VARIABLES:
        return None
    exist = [apply("lt", const(0), extent) for extent in variables.values()]
    lasts = [() if n is const(MAX_SIZE) else (integers.sub(n, 1),) for n in variables.values()]
    for ends in itertools.product(*((const(0), *last) for last in lasts)):
        at = dict(zip(variables, ends, strict=True))
        there = both(*exist, substitute(whole, at))
        if there.uniform and all(map(_can_divide, walk(there))) and sizes.decide(there):
            return at
    return None


def _can_divide(node: Node) -> bool:
    if node.op not in ("floordiv", "mod"):
        return True
    return all(map(_can_divide, walk(node.args[1]))) and current().example(node.args[1]) != 0
