"""Integer formulas as polynomials in one normal form, so that a reshape and its inverse cancel."""

import functools
import math
from collections.abc import Iterable, Sequence

from attnc._ir.nodes import Node, const, current, intern
from attnc._ir.ranges import INT64, MAX_SIZE, Range, range_of

Monomial = tuple[Node, ...]
Terms = dict[Monomial, int]


def terms(node: Node) -> Terms:
    """The coefficient of each product of atoms."""
    if node.terms is None:
        node.terms = _expand(node)
    return node.terms


def _expand(node: Node) -> Terms:
    if node.op == "const":
        return {(): node.attr} if node.attr else {}
    if node.op in ("add", "sub"):
        return _sum(terms(node.args[0]), terms(node.args[1]), 1 if node.op == "add" else -1)
    if node.op == "mul" and node.attr is None:
        return _product(terms(node.args[0]), terms(node.args[1]))
    return {(node,): 1}


def _sum(a: Terms, b: Terms, sign: int = 1) -> Terms:
    total = {key: a.get(key, 0) + sign * b.get(key, 0) for key in a | b}
    return {key: factor for key, factor in total.items() if factor}


def _product(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for left, factor in a.items():
        row = {tuple(sorted(left + right, key=lambda n: n.serial)): f for right, f in b.items()}
        total = _sum(total, row, factor)
    return total


def _join_remainders(poly: Terms) -> Terms:
    """x // k * k + x % k = x"""
    for monomial, factor in poly.items():
        for n, atom in enumerate(monomial):
            if atom.op == "mod" and atom.args[1].uniform:
                x, k = atom.args
                rest = {monomial[:n] + monomial[n + 1 :]: factor}
                whole = _product(rest, _product(terms(floordiv(x, k)), terms(k)))
                if whole and all(poly.get(key) == f for key, f in whole.items()):
                    others = _sum(poly, whole | {monomial: factor}, -1)
                    return _join_remainders(_sum(others, _product(rest, terms(x))))
    return poly


def from_terms(poly: Terms) -> Node:
    """What the host can compute comes last, as one operand."""

    def chain(first: Node | None, part: Terms) -> Node | None:
        for key in sorted(part, key=lambda k: (part[k] < 0, not k, [n.serial for n in k])):
            factor = part[key] if first is None and not key else abs(part[key])
            factors = [*key, const(factor)] if factor != 1 or not key else key
            term = functools.reduce(lambda a, b: intern("mul", "int", (a, b)), factors)
            if first is None and factor == part[key]:
                first = term
            else:
                first = intern("add" if part[key] > 0 else "sub", "int", (first or const(0), term))
        return first

    poly = _join_remainders(poly)
    fixed = {key: f for key, f in poly.items() if all(atom.uniform for atom in key)}
    varying = chain(None, _sum(poly, fixed, -1))
    if varying and len(fixed) > 1:
        return intern("add", "int", (varying, from_terms(fixed)))
    return chain(varying, fixed) or const(0)


def _node(value: Node | int) -> Node:
    return const(value) if isinstance(value, int) else value


def add(a: Node, b: Node | int) -> Node:
    return from_terms(_sum(terms(a), terms(_node(b))))


def sub(a: Node, b: Node | int) -> Node:
    return from_terms(_sum(terms(a), terms(_node(b)), -1))


def mul(a: Node, b: Node | int) -> Node:
    b = _node(b)
    if a.uniform or b.uniform:
        return from_terms(_product(terms(a), terms(b)))
    return intern("mul", "int", (a, b), "atom")  # multiplied out, such products grow without end


def product(factors: Iterable[Node]) -> Node:
    return functools.reduce(mul, factors, const(1))


def _divide(x: Node, k: Node) -> tuple[Node, Node]:
    """Splits x into a multiple of k, given as the quotient, and the rest."""
    if len(terms(k)) != 1 or not k.uniform or not is_nonnegative(k):
        return (const(1), const(0)) if x is k and is_nonnegative(sub(k, 1)) else (const(0), x)
    [(divisor, scale)] = terms(k).items()
    quotient: Terms = {}
    rest: Terms = {}
    for monomial, factor in terms(x).items():
        atoms = list(monomial)
        for atom in divisor:
            if atom in atoms:
                atoms.remove(atom)
        if factor % scale == 0 and len(atoms) + len(divisor) == len(monomial):
            quotient[tuple(atoms)] = factor // scale
        else:
            rest[monomial] = factor
    whole, left = from_terms(quotient), from_terms(rest)
    carry = rest.get((), 0) // scale if not divisor else -int(rest == {(): -1})
    if carry and (divisor or is_below(sub(left, mul(k, carry)), k)):
        return add(whole, carry), sub(left, mul(k, carry))
    return whole, left


def _cancelled(x: Node, k: Node) -> tuple[Node, Node] | None:
    """(m a + r) // (m c) is a // c, where r is below m. Gives a and c."""
    if len(terms(k)) != 1 or not k.uniform or not is_nonnegative(k):
        return None
    [(divisor, scale)] = terms(k).items()
    for monomial, factor in terms(x).items():
        shared = tuple(atom for atom in dict.fromkeys(divisor) if atom in monomial)
        m = from_terms({shared: math.gcd(factor, scale)})
        if m is not const(1) and monomial != shared:
            (a, r), (c, left) = _divide(x, m), _divide(k, m)
            if left is const(0) and a is not const(0) and is_below(r, m):
                return a, c
    return None


def floordiv(x: Node, k: Node | int) -> Node:
    k = _node(k)
    whole, rest = _divide(x, k)
    if rest is const(0) or is_below(rest, k) or (rest is sub(k, 1) and is_nonnegative(k)):
        return whole
    if rest.op == "floordiv" and is_nonnegative(k) and is_nonnegative(rest.args[1]):
        return add(whole, floordiv(rest.args[0], mul(rest.args[1], k)))
    if smaller := _cancelled(rest, k):
        return add(whole, floordiv(*smaller))
    return add(whole, intern("floordiv", "int", (rest, k)))


def mod(x: Node, k: Node | int) -> Node:
    k = _node(k)
    rest = _divide(x, k)[1]
    return rest if rest is const(0) or is_below(rest, k) else intern("mod", "int", (rest, k))


def bounds(node: Node) -> Range:
    """Numbers between which an integer formula stays."""
    if node.op == "const":
        return node.attr, node.attr
    if node.op == "var" or (node.op == "symbol" and node.attr in current().sizes):
        return 0, MAX_SIZE
    if node.op == "load" and (dtype := current().sources[node.attr].dtype).itemsize < 4:
        count = 256**dtype.itemsize
        return (-count // 2, count // 2 - 1) if dtype.is_signed else (0, count - 1)
    known = current().bounds
    if node not in known:
        operands = [bounds(arg) for arg in node.args if arg.kind == "int"]
        known[node] = range_of(node.op, operands) if operands else INT64
    return known[node]


def extreme(node: Node, highest: bool) -> Node | None:
    """A uniform formula that bounds `node` on one side."""
    known = current().extremes
    if (node, highest) not in known:
        known[node, highest] = node if node.uniform else _find_extreme(node, highest)
    return known[node, highest]


def _find_extreme(node: Node, highest: bool) -> Node | None:
    total = const(0)
    for monomial, factor in terms(node).items():
        if len(monomial) > 1 and any(bounds(atom)[0] < 0 for atom in monomial):
            return None
        term = const(factor)
        for atom in monomial:
            term = mul(term, _extreme_of_atom(atom, highest == (factor > 0)))
        total = add(total, term)
    return total


def _extreme_of_atom(atom: Node, highest: bool) -> Node:
    if atom.uniform:
        return atom
    if highest and atom.op == "var":
        return sub(atom.args[0], 1)
    if atom.op in ("mod", "floordiv") and atom.args[1].uniform and bounds(atom.args[1])[0] >= 0:
        if atom.op == "mod":
            return sub(atom.args[1], 1) if highest else const(0)
        if end := extreme(atom.args[0], highest):
            return floordiv(end, atom.args[1])
    return const(bounds(atom)[highest])


def is_nonnegative(node: Node) -> bool:
    """Whether that follows from the indices' extents and from what the trace has assumed."""

    def plainly(poly: Terms) -> bool:
        return all(f > 0 and all(bounds(atom)[0] >= 0 for atom in key) for key, f in poly.items())

    lowest = extreme(node, highest=False)
    if lowest is None:
        return False
    poly = terms(lowest)
    return plainly(poly) or any(plainly(_sum(poly, terms(f), -1)) for f in current().facts)


def is_below(index: Node, size: Node) -> bool:
    """Whether 0 <= index < size is certain."""
    return is_nonnegative(index) and is_nonnegative(sub(sub(size, 1), index))


def common_factor(node: Node) -> int:
    return math.gcd(*terms(node).values())


def linear(node: Node) -> tuple[dict[str, Node], Node] | None:
    """The uniform coefficient of each variable, and the rest, if that is all there is."""
    slopes: dict[str, Node] = {}
    offset = const(0)
    for monomial, factor in terms(node).items():
        varying = [atom for atom in monomial if not atom.uniform]
        rest = from_terms({tuple(atom for atom in monomial if atom.uniform): factor})
        if not varying:
            offset = add(offset, rest)
        elif len(varying) == 1 and varying[0].op == "var":
            slopes[varying[0].attr] = add(rest, slopes.get(varying[0].attr, 0))
        else:
            return None
    return slopes, offset


def flat_index(index: Sequence[Node], shape: Sequence[Node]) -> Node:
    flat = const(0)
    for position, extent in zip(index, shape, strict=True):
        flat = add(mul(flat, extent), position)
    return flat


def split_index(flat: Node, shape: Sequence[Node]) -> list[Node]:
    parts: list[Node] = []
    for extent in reversed(shape[1:]):
        parts.insert(0, mod(flat, extent))
        flat = floordiv(flat, extent)
    return [flat, *parts] if shape else []
