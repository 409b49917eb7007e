"""Where a formula uses each index that may be beyond its table, and whether it then is.

A `checked` node is its first argument, which means nothing where its second holds. Its third is
the index.
"""

import math
from collections.abc import Iterator, Sequence

from attnc._errors import InvalidArgumentError
from attnc._ir import proofs, sizes
from attnc._ir.algebra import apply, at_place, negation, parts_of, resolve, substitute
from attnc._ir.nodes import BINDERS, ROUNDINGS, Node, Site, const, current, intern, refusal, walk
from attnc._ir.proofs import conjuncts

Context = tuple[Node, ...]  # conditions that hold wherever a value counts
HIDING = {"add": -math.inf, "mul": 0.0}  # the operand beside which the other doesn't count


def unknown() -> Node:
    """Stands in a context for what only the tensors' contents decide."""
    return intern("unknown", "bool")


def new_site(size: Node, what: str) -> Site:
    trace = current()
    trace.sites += 1
    return Site(trace.sites, trace.place, size, what)


def other_site(fault: str, remedy: str) -> Site:
    return new_site(const(0), fault)._replace(remedy=remedy)


def checked(value: Node, beyond: Node, index: Node, site: Site | None) -> Node:
    return intern("checked", value.kind, (value, beyond, index), site)


def is_const(node: Node, value: float) -> bool:
    return node.op == "const" and node.attr == value


def hidden_by(select: Node) -> tuple[float, bool] | None:
    """If a choice of floats is a mask: what it hides with, and the outcome that doesn't hide."""
    for value in HIDING.values():
        for arm in 2, 1:
            if select.kind == "float" and is_const(select.args[arm], value):
                return value, arm == 2
    return None


def shown(node: Node, hidden: float) -> list[Node]:
    """Conditions that hold wherever a float is not `hidden`, which is 0 or minus infinity."""
    op, args = node.op, node.args
    if op == "select" and (is_const(args[1], hidden) or is_const(args[2], hidden)):
        keeps = is_const(args[2], hidden)
        return [args[0] if keeps else negation(args[0]), *shown(args[1 if keeps else 2], hidden)]
    if HIDING.get(op) == hidden:
        return [*shown(args[0], hidden), *shown(args[1], hidden)]
    if hidden == 0 and op in ("exp", "exp2", "softmax"):
        return shown(args[0], -math.inf)
    if op == "div" and hidden == 0:
        return [*shown(args[0], hidden), *_by_contents(args[1])]
    if (op == "sub" and hidden) or (op == "mul" and args[1].uniform):
        return shown(args[0], hidden)
    if op in ROUNDINGS:
        return shown(args[0], hidden)
    if op == "mul" and args[0].uniform:
        return shown(args[1], hidden)
    return _by_contents(node)


def _by_contents(node: Node) -> list[Node]:
    for part in walk(node, lambda part: part.op not in BINDERS):
        if part.kind == "float" and (
            part.op == "load" or (part.op == "select" and hidden_by(part))
        ):
            return [unknown()]
    return []


def _operands(node: Node) -> Iterator[tuple[Node, Sequence[Node]]]:
    """Each argument, with what holds where it counts."""
    op, args = node.op, node.args
    if op == "select":
        mask = hidden_by(node)
        yield args[0], shown(args[1 if mask[1] else 2], mask[0]) if mask else ()
        yield args[1], [args[0]]
        yield args[2], [negation(args[0])]
    elif op in ("and", "or") and node.kind == "bool":
        yield from ((a, [b if op == "and" else negation(b)]) for a, b in (args, args[::-1]))
    elif op in HIDING and node.kind == "float":
        yield from ((a, shown(b, HIDING[op])) for a, b in (args, args[::-1]))
    elif op == "mix":
        yield from ((args[1], ()), (args[2], shown(args[1], 0.0)))
    elif op == "concat":
        index, ends, pieces = parts_of(node)
        yield index, ()
        for n, piece in enumerate(pieces):
            after = [apply("le", ends[n - 1], index)] if n else []
            yield piece, [*after, apply("lt", index, ends[n])]
    else:
        yield from ((arg, ()) for arg in args)


def _refuse(node: Node, at: dict[str, Node]) -> None:
    site: Site = node.attr
    index = sizes.example(resolve(substitute(node.args[2], at)))
    with at_place(site.place):
        if site.remedy:
            raise refusal(f"{site.what}; {site.remedy}", kind=InvalidArgumentError)
        raise refusal(
            f"index {index} is beyond {site.what}, whose size is {sizes.example(site.size)}; "
            "clamp the index, make the table larger, or hide the scores that use it",
            kind=InvalidArgumentError,
        )


def doubtful(root: Node, given: Sequence[Node] = ()) -> dict[Site, bool]:
    """The sites that the device must check, each with whether tensors may hide its index.

    Refuses an index that is sure to be beyond its table at a place that counts.
    """
    found: dict[Site, bool] = {}
    seen: set[tuple[Node, Context]] = set()
    pending = [(root, tuple(given))]
    while pending:
        node, context = entry = pending.pop()
        if not node.has_checks or entry in seen:
            continue
        seen.add(entry)
        for arg, more in _operands(node):
            terms = (term for condition in more for term in conjuncts(condition))
            pending.append((arg, tuple(dict.fromkeys((*context, *terms)))))
        if node.op != "checked":
            continue
        beyond = node.args[1]
        if proofs.never(beyond, [x for x in context if not x.has_checks]):
            continue
        if (at := proofs.witness([beyond, *context])) is not None:
            _refuse(node, at)
        by_data = any(x.op in ("load", "unknown") for part in context for x in walk(part))
        found[node.attr] = found.get(node.attr, False) or by_data
    return found
