"""Builds formulas in their simplest form, and substitutes into them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attnc._ir import integers
from attnc._ir.nodes import (
    BINDERS,
    HOST,
    Kind,
    Node,
    Place,
    const,
    current,
    intern,
    variable,
    walk,
)

_COMPARISONS = ("lt", "le", "eq", "ne")
_MAX_CASES = 8
_INTEGER = {name: getattr(integers, name) for name in ("add", "sub", "mul", "floordiv", "mod")}
_NEUTRAL = {"and": True, "or": False, "xor": False, "add": 0.0, "mul": 1.0}


def apply(op: str, *args: Node) -> Node:
    """A scalar op on operands of one kind."""
    kind: Kind = "bool" if op in _COMPARISONS else args[-1].kind
    kind = "float" if op == "to_float" else "int" if op in ("to_int", "round_down") else kind
    if op in HOST and all(arg.op == "const" for arg in args):
        with contextlib.suppress(ArithmeticError, ValueError):
            return const(HOST[op](*(arg.attr for arg in args)))
    if kind == "int" and op in _INTEGER:
        result: Node = _INTEGER[op](*args)
        return result
    if kind == "int" and op == "neg":
        return integers.mul(args[0], -1)
    if op == "select" and (args[0].op == "const" or args[1] is args[2]):
        chosen = args[1] if args[0].attr else args[2]
        if chosen.per_score == (args[1].per_score or args[2].per_score):  # scores stay scores
            return chosen
    if op in _COMPARISONS and (condition := _as_logic(op, args)):
        return condition
    if op == "div" and args[1].uniform and _is_data(args[0]):
        return apply("mul", args[0], apply("div", const(1.0), args[1]))
    if op == "add" and (joined := _one_product(*args)):
        return joined
    if op in _NEUTRAL:
        for a, b in args, args[::-1]:
            if b is const(_NEUTRAL[op]):
                return a
            if op in ("and", "or") and b is const(not _NEUTRAL[op]):
                return b
    return intern(op, kind, args)


def _cases(node: Node, depth: int = 4) -> list[tuple[tuple[Node, ...], Any]] | None:
    """The conditions for each value of a formula that chooses among a few small whole numbers."""
    if node.op == "const":
        return [((), node.attr)] if node.attr in range(-8, 9) else None
    if not depth or node.op not in ("select", "add", "sub", "mul"):
        return None
    left, right = (_cases(arg, depth - 1) for arg in node.args[-2:])
    if not left or not right or len(left) * len(right) > _MAX_CASES:
        return None
    if node.op != "select":
        return [(a + b, HOST[node.op](x, y)) for a, x in left for b, y in right]
    arms = (node.args[0], left), (negation(node.args[0]), right)
    return [((test, *tests), x) for test, arm in arms for tests, x in arm]


def _as_logic(op: str, args: Sequence[Node]) -> Node | None:
    """A comparison such as `ones.tril().triu(-w) == 0` as logic, in which tiles can be skipped."""
    if args[0].kind == "bool" or all(arg.op != "const" for arg in args):
        return None
    left, right = ([((), x.attr)] if x.op == "const" else _cases(x) for x in args)
    if not left or not right:
        return None
    paths: dict[bool, list[Node]] = {True: [], False: []}
    for (a, x), (b, y) in itertools.product(left, right):
        paths[HOST[op](x, y)].append(
            functools.reduce(functools.partial(apply, "and"), (*a, *b), const(True))
        )
    rarer = len(paths[True]) <= len(paths[False])
    either = functools.reduce(functools.partial(apply, "or"), paths[rarer], const(False))
    return either if rarer else negation(either)


def _is_data(node: Node) -> bool:
    """Not arithmetic on indices, where a last bit can decide a `floor` or a comparison."""
    return any(x.op in BINDERS or (x.op == "load" and x.kind == "float") for x in walk(node))


def negation(node: Node) -> Node:
    if node.op in ("lt", "le") and node.args[0].kind == "int":
        return apply("le" if node.op == "lt" else "lt", *node.args[::-1])
    if node.op in ("eq", "ne"):
        return apply("ne" if node.op == "eq" else "eq", *node.args)
    if node.op == "xor" and node.args[1] is const(True):
        return node.args[0]
    return apply("xor", node, const(True))


def convert(node: Node, kind: Kind) -> Node:
    if node.kind == kind:
        return node
    if kind == "bool":
        return apply("ne", node, convert(const(0), node.kind))
    if node.kind == "bool":
        return apply("select", node, convert(const(1), kind), convert(const(0), kind))
    return apply(f"to_{kind}", node)


def concat(index: Node, ends: Sequence[Node], pieces: Sequence[Node]) -> Node:
    """The first piece whose end is above `index`. Leaves out the pieces that it can't be."""
    kept = [
        n
        for n, end in enumerate(ends)
        if not integers.is_nonnegative(integers.sub(index, end))
        and not (n and integers.is_nonnegative(integers.sub(integers.sub(ends[n - 1], 1), index)))
    ] or [0]
    if len(kept) == 1:
        return pieces[kept[0]]
    return intern(
        "concat", pieces[0].kind, [index, *(ends[n] for n in kept), *(pieces[n] for n in kept)]
    )


def parts_of(node: Node) -> tuple[Node, tuple[Node, ...], tuple[Node, ...]]:
    """The arguments of `concat`."""
    count = len(node.args) // 2
    return node.args[0], node.args[1 : count + 1], node.args[count + 1 :]


def dot(var: Node, a: Node, b: Node, rows: Sequence[Node], precision: Node) -> Node:
    """The sum of a * b over `var`. `rows` holds the index of each operand's own axis."""
    for x, y, order in (a, b, 1), (b, a, -1):
        if x.op == "mul" and not x.per_score:
            for rest, factor in x.args, x.args[::-1]:
                if factor.uniform:  # costs nothing on the product
                    left, right = (rest, y)[::order]
                    return apply("mul", dot(var, left, right, rows, precision), factor)
    if a.per_score or b.per_score:
        return intern("mix", "float", (var, *((a, b) if a.per_score else (b, a)), precision))
    return intern("scores", "float", (var, a, b, *rows, precision))


def _one_product(first: Node, second: Node) -> Node | None:
    """a . b + c . d = cat(a, c) . cat(b, d), where each product may have a uniform factor."""
    products, factors = [], []
    for node in first, second:
        scaled = node.op == "mul" and node.args[1].uniform
        products.append(node.args[0] if scaled else node)
        factors.append(node.args[1] if scaled else const(1.0))
    if any(x.op != "scores" for x in products) or products[0].args[3:] != products[1].args[3:]:
        return None
    if factors[0] is not factors[1] and products[0].args[-1].op == "widened":
        return None  # the queries would be rounded after all
    middle = products[0].args[0].args[0]
    var = variable(integers.add(middle, products[1].args[0].args[0]))
    outer = factors[0] if factors[0] is factors[1] else const(1.0)
    left, right = [], []
    for product, factor, start in zip(products, factors, (const(0), middle), strict=True):
        own, a, b = product.args[:3]
        moved = {own.attr: integers.sub(var, start)}
        left.append(substitute(a if factor is outer else apply("mul", a, factor), moved))
        right.append(substitute(b, moved))
    sides = (concat(var, (middle, var.args[0]), pieces) for pieces in (left, right))
    return apply("mul", intern("scores", "float", (var, *sides, *products[0].args[3:])), outer)


def _pieces(var: Node, body: Node) -> list[tuple[Node, Node]] | None:
    """Cuts a row of scores where other columns were joined to it."""
    for node in walk(body, lambda node: node.op not in BINDERS):
        if node.op == "concat" and node.args[0] is var and node.per_score:
            ends = parts_of(node)[1]
            pieces = []
            for start, end in zip((const(0), *ends), ends, strict=False):
                inner = variable(integers.sub(end, start))
                pieces.append((inner, substitute(body, {var.attr: integers.add(inner, start)})))
            return pieces
    return None


def reduce(op: str, var: Node, body: Node) -> Node:
    ranked = body.args[0] if body.op == "neg" else body
    is_top = ranked.op == "top" and ranked.kind == "float" and ranked.args[1].per_score
    if op == "amax" and is_top and ranked.args[2:] == (var, var.args[0]):  # the first, or the last
        rank = const(1) if ranked is body else var.args[0]
        end = intern("kth", "float", (*ranked.args[:2], rank), "first")
        return end if ranked is body else apply("neg", end)
    if var.args[0] is const(1) and not body.per_score:
        return substitute(body, {var.attr: const(0)})
    if op == "amax" and ranked.op == "kth" and ranked.args[2] is integers.add(var, 1):
        end = const(0) if ranked is body else integers.sub(var.args[0], 1)  # top-k is in order
        return substitute(body, {var.attr: end})
    pieces = _pieces(var, body)
    if pieces is None:
        return intern(op, body.kind, (var, body))
    if op == "logsumexp":
        top, total = _top_and_total(var, body)
        return apply("add", top, apply("log", total))
    return combine(op, [reduce(op, *piece) for piece in pieces])


def combine(op: str, parts: Sequence[Node]) -> Node:
    """The reduction `op` of a few formulas."""
    if op == "logsumexp":
        top = apply("max", combine("amax", parts), const(-math.ldexp(1, 127)))
        total = combine("sum", [apply("exp", apply("sub", part, top)) for part in parts])
        return apply("add", top, apply("log", total))
    step = {"sum": "add", "amax": "max", "any": "or"}[op]
    return functools.reduce(lambda a, b: apply(step, a, b), parts)


def _top_and_total(var: Node, body: Node) -> tuple[Node, Node]:
    top = reduce("amax", var, body)
    return top, reduce("sum", var, apply("exp", apply("sub", body, top)))


def softmax(element: Node, var: Node, row: Node) -> Node:
    if _pieces(var, row) is None:
        return intern("softmax", "float", (element, intern("logsumexp", "float", (var, row))))
    top, total = _top_and_total(var, row)
    return apply("div", apply("exp", apply("sub", element, top)), total)


def selected(concat: Node) -> Node:
    """A concatenation as a choice among its pieces."""
    index, ends, pieces = parts_of(concat)
    result = pieces[-1]
    for end, piece in zip(ends[-2::-1], pieces[-2::-1], strict=True):
        result = apply("select", apply("lt", index, end), piece, result)
    return result


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    if node.op == "concat":
        count = len(args) // 2
        return concat(args[0], args[1 : count + 1], args[count + 1 :])
    if node.op in HOST:
        return apply(node.op, *args)
    return intern(node.op, node.kind, args, node.attr)


def substitute(root: Node, variables: Mapping[str, Node]) -> Node:
    """Replaces these variables, all at once, and each symbol that has been bound."""
    trace = current()
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node.free.isdisjoint(variables) and node.symbols.isdisjoint(trace.bindings):
            return node
        if node not in done:
            if node.op == "symbol":
                done[node] = visit(trace.bindings[node.attr])
            elif node.op == "var" and node.attr in variables:
                done[node] = variables[node.attr]
            else:
                args = [visit(arg) for arg in node.args]
                with at_place(node.place):
                    done[node] = rebuild(node, args)
        return done[node]

    return visit(root)


def resolve(node: Node) -> Node:
    return substitute(node, {})


@contextlib.contextmanager
def at_place(place: Place) -> Iterator[None]:
    """New nodes and errors are put down to this op."""
    trace = current()
    outer, trace.place = trace.place, place
    try:
        yield
    finally:
        trace.place = outer
