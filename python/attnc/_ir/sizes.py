"""What a trace assumes about sizes and captured numbers. Each assumption leaves a guard."""

from typing import Any

from attnc._ir import integers
from attnc._ir.algebra import apply, resolve
from attnc._ir.nodes import Node, Symbol, const, current, intern, new_symbol, walk


def example(node: Node) -> Any:
    """The value in the call being traced. Looking leaves no guard."""
    return current().example(node)


def decide(condition: Node) -> bool:
    """The truth of a uniform condition, which later calls must share."""
    condition = resolve(condition)
    outcome = bool(example(condition))
    if condition.op != "const":
        current().guards[condition] = outcome
    return outcome


def at_most(a: Node, b: Node) -> bool:
    gap = resolve(integers.sub(b, a))
    if integers.is_nonnegative(gap):
        return True
    holds = decide(apply("le", const(0), gap))
    if gap.op != "const":
        current().facts.add(gap if holds else integers.sub(const(-1), gap))
    return holds


def _bind(symbol: Node, value: Node) -> None:
    trace = current()
    trace.bindings[symbol.attr] = value
    facts = map(resolve, sorted(trace.facts, key=lambda fact: fact.serial))
    trace.facts = {fact for fact in facts if fact.op != "const"}


def specialize(node: Node) -> Any:
    """The value of a uniform formula, whose symbols are from now on constants."""
    for leaf in walk(resolve(node)):
        if leaf.op == "symbol":
            value = const(example(leaf))
            current().guards[intern("eq", "bool", (leaf, value))] = True
            _bind(leaf, value)
    return example(node)


def _assume_exact(division: Node) -> bool:
    """Makes x a multiple of k, if x // k divides a symbol and leaves nothing over in this call."""
    x, k = division.args
    if x.op != "symbol" or x.attr in k.symbols or example(k) <= 0 or example(x) % example(k):
        return False
    trace = current()
    trace.guards[intern("eq", "bool", (intern("mod", "int", (x, k)), const(0)))] = True
    quotient = new_symbol(Symbol(trace.symbols[x.attr].name, formula=division), "int")
    if x.attr in trace.sizes:
        trace.sizes.add(quotient.attr)
    _bind(x, integers.mul(quotient, k))
    return True


def equate(a: Node, b: Node) -> bool:
    """Whether two sizes are equal. If they are, the trace goes on with one formula for both."""
    if example(a) != example(b):
        return decide(apply("eq", a, b))
    while (gap := resolve(integers.sub(a, b))) is not const(0):
        if any(node.op == "floordiv" and _assume_exact(node) for node in walk(gap)):
            continue
        unit = integers.common_factor(gap)
        poly = {key: factor // unit for key, factor in integers.terms(gap).items()}
        lone = [
            key[0]
            for key, factor in poly.items()
            if len(key) == 1 and key[0].op == "symbol" and abs(factor) == 1
            if sum(key[0].attr in atom.symbols for other in poly for atom in other) == 1
        ]
        if not lone:
            specialize(gap)
            break
        # Sizes stay, since a graph can name them, and so do the earlier symbols.
        symbol = max(lone, key=lambda node: (node.attr not in current().sizes, node.attr))
        sign = poly.pop((symbol,))
        decide(apply("eq", gap, const(0)))
        _bind(symbol, integers.mul(integers.from_terms(poly), -sign))
    return True


def exact_quotient(x: Node, k: Node) -> Node | None:
    """x / k, if that is whole."""
    if example(k) == 0 or example(x) % example(k):
        return None
    quotient = integers.floordiv(resolve(x), resolve(k))
    equate(integers.mul(quotient, k), x)
    return resolve(quotient)


def as_size(node: Node) -> Node:
    """A size of 1 broadcasts, and so is a class of its own."""
    node = resolve(node)
    if example(node) == 1:
        equate(node, const(1))
        return const(1)
    if at_most(const(0), node) and node.op == "symbol":
        current().sizes.add(node.attr)
    return node
