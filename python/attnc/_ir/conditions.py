"""What a trace assumed, as conditions on the sizes and scalars of its saved graph.

The trace's symbols are the sizes of whole tensors and the captured numbers, where a graph names
the sizes of the views that it reads. So each symbol is first solved for in the graph's terms. One
that the graph has no name for stays as it was in the traced call.
"""

import math

from attnc._ir import integers, sizes
from attnc._ir.algebra import apply, resolve
from attnc._ir.graph import Graph
from attnc._ir.nodes import Node, Symbol, const, current, new_symbol, walk

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_LEAST_POSITIVE = 2.0**-126
_CALLS = ("min", "max", "abs", "pow")
_SIGNS = {"eq": ("==", "!="), "ne": ("!=", "=="), "le": ("<=", ">"), "lt": ("<", ">=")}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class _Inexpressible(Exception):
    pass


def _leaves(node: Node) -> list[Node]:
    return sorted((x for x in walk(node) if x.op == "symbol"), key=lambda x: x.attr)


def _needs_no_condition(guard: Node) -> bool:
    """Strides are the caller's to get right, and a scalar says by itself that it is `positive`."""
    is_sign = guard.op == "and" and guard.args[0].args[:1] == (const(_LEAST_POSITIVE),)
    return is_sign or any(current().symbols[n].is_stride for n in guard.symbols)


class _Conditions:
    def __init__(self, graph: Graph) -> None:
        self._trace = trace = current()
        self._names = {node: scalar.name for node, scalar in graph.scalars.items()}
        self._guards = [
            (x, holds) for x, holds in trace.guards.items() if not _needs_no_condition(x)
        ]
        self._read = {trace.sources[view.source].slot for view, _ in graph.views}
        self._extents = {}  # of each of the graph's sizes, by a new symbol for it
        for name, extent in graph.symbols.items():
            if extent.op == "symbol" and extent not in self._names:
                self._names[extent] = name
            else:
                size = new_symbol(Symbol(name, formula=extent), "int")
                trace.sizes.add(size.attr)
                self._names[size], self._extents[size] = name, extent

    def lines(self) -> list[str]:
        while self._extents:
            self._solve_next()
        self._guards = [(resolve(guard), holds) for guard, holds in self._guards]
        for symbol in dict.fromkeys(x for guard, _ in self._guards for x in self._unknown(guard)):
            if self._is_room(symbol):
                self._guards = [x for x in self._guards if symbol.attr not in x[0].symbols]
            else:
                self._fix(symbol)
        lines = (line for guard, holds in self._guards for line in self._lines(guard, holds))
        return list(dict.fromkeys(lines))

    def _unknown(self, node: Node) -> list[Node]:
        return [x for x in _leaves(resolve(node)) if x not in self._names]

    def _fix(self, symbol: Node) -> None:
        self._trace.bindings[symbol.attr] = const(sizes.example(symbol))

    def _solve_next(self) -> None:
        size = min(self._extents, key=lambda x: len(self._unknown(self._extents[x])))
        extent = resolve(self._extents.pop(size))
        others = [*self._extents.values(), *(guard for guard, _ in self._guards)]
        used = {x for node in others for x in self._unknown(node)}
        unknown, monomials = self._unknown(extent), list(integers.terms(extent))
        if len(unknown) > 1 and len(monomials) == 1 and set(monomials[0]) == set(unknown):
            # Axes that were merged, such as batch and heads: one takes up all the others.
            loose = [x for x in unknown if x not in used and x.attr in self._trace.sizes]
            for symbol in loose if len(loose) < len(unknown) else loose[1:]:
                self._trace.bindings[symbol.attr] = const(1)
        while not self._solve(resolve(extent), size):
            # Numbers give way first, and then the later sizes.
            unknown = self._unknown(extent)
            self._fix(max(unknown, key=lambda x: (x.attr not in self._trace.sizes, x.attr)))

    def _solve(self, formula: Node, value: Node) -> bool:
        """Binds the one unknown of `formula` so that it has this value, if that is simple."""
        unknown = self._unknown(formula)
        if not unknown:
            self._guards.append((apply("eq", value, formula), True))
            return True
        symbol = unknown[0]
        if formula is symbol:
            self._trace.bindings[symbol.attr] = value
            if symbol.attr in self._trace.sizes:
                self._guards.append((apply("le", const(0), value), True))
            return True
        terms = integers.terms(formula)
        atoms = [(key, x) for key in terms for x in key if symbol.attr in x.symbols]
        if len(unknown) > 1 or len(atoms) > 1:
            return False
        [(key, atom)] = atoms
        factor = integers.from_terms({tuple(x for x in key if x is not atom): abs(terms[key])})
        rest = integers.from_terms({k: f for k, f in terms.items() if k != key})
        multiple = integers.mul(integers.sub(value, rest), int(math.copysign(1, terms[key])))
        value = integers.floordiv(multiple, factor)
        if atom.op == "floordiv" and not self._unknown(atom.args[1]):
            left = sizes.example(
                integers.mod(*atom.args)
            )  # any dividend with this quotient will do
            atom, value = atom.args[0], integers.add(integers.mul(value, atom.args[1]), left)
        elif atom is not symbol:
            return False
        if not self._solve(atom, value):
            return False
        self._guards.append((apply("eq", integers.mod(multiple, factor), const(0)), True))
        return True

    def _is_room(self, symbol: Node) -> bool:
        """Whether it is a size of a table that the graph reads part of, and need only be big."""
        about = self._trace.symbols[symbol.attr]
        if about.axis is None or about.slot not in self._read:
            return False
        for guard, holds in self._guards:
            if symbol.attr in guard.symbols:
                if guard.op not in ("le", "lt") or guard.args[0].kind != "int":
                    return False
                terms = integers.terms(integers.sub(*guard.args[::-1]))
                slopes = {
                    k: f for k, f in terms.items() if any(symbol.attr in x.symbols for x in k)
                }
                if list(slopes) != [(symbol,)] or (slopes[symbol,] > 0) != holds:
                    return False
        return True

    def _lines(self, guard: Node, holds: bool) -> list[str]:
        guard = resolve(guard)
        if guard.op == "const":
            return []
        if guard.op == ("and" if holds else "or"):
            return [line for part in guard.args for line in self._lines(part, holds)]
        try:
            return self._comparison(guard, holds)
        except _Inexpressible:
            return [f"{self._names[x]} == {sizes.example(x)!r}" for x in _leaves(guard)]

    def _comparison(self, guard: Node, holds: bool) -> list[str]:
        if guard.op not in _SIGNS:
            raise _Inexpressible
        sign, (left, right) = _SIGNS[guard.op][not holds], guard.args
        if left.kind == "int":
            gap = integers.sub(left, right)
            least = {">=": gap, ">": integers.sub(gap, 1), "<=": integers.mul(gap, -1)}
            if gap.op == "const" or (sign in least and integers.is_nonnegative(least[sign])):
                return []
            terms = integers.terms(gap)
            left = integers.from_terms({k: f for k, f in terms.items() if f > 0})
            right = integers.from_terms({k: -f for k, f in terms.items() if f < 0})
        if left.op == "const":
            left, right, sign = right, left, _MIRRORED.get(sign, sign)
        return [f"{self._text(left)} {sign} {self._text(right)}"]

    def _text(self, node: Node, is_operand: bool = False) -> str:
        if node in self._names:
            return self._names[node]
        if node.op == "const" and node.kind != "bool" and math.isfinite(node.attr):
            return repr(node.attr)
        if node.op == "const" and math.isinf(node.attr):
            return "(1 / 0)" if node.attr > 0 else "(-1 / 0)"
        if node.op == "to_float":
            return self._text(node.args[0], is_operand)
        if node.op == "neg":
            return f"-{self._text(node.args[0], True)}"
        if node.op in _CALLS:
            return f"{node.op}({', '.join(map(self._text, node.args))})"
        if node.op not in _INFIX:
            raise _Inexpressible
        text = f" {_INFIX[node.op]} ".join(self._text(arg, True) for arg in node.args)
        return f"({text})" if is_operand else text


def conditions_of(graph: Graph) -> list[str]:
    """In the syntax of `requires`. The graph is complete, and the trace is still active."""
    trace = current()
    outer = trace.bindings, trace.facts
    trace.bindings, trace.facts = dict(trace.bindings), set()  # a fact would prove itself
    try:
        return _Conditions(graph).lines()
    finally:
        trace.bindings, trace.facts = outer
