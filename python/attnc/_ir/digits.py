"""Exact reductions of integers. Kernels reduce in float32, so a large one goes digit by digit."""

from attnc._ir import integers, proofs, sizes
from attnc._ir.algebra import apply, convert, reduce
from attnc._ir.nodes import Node, const, current, refusal
from attnc._ir.ranges import INT32

_EXACT_BITS = 24  # of a float32


def _width(body: Node, least: int) -> int:
    """Bits that hold each of its values, apart from the sign."""
    if proofs.stays_within(body, (-(2**least), 2**least)):
        return least
    is_int32 = body.op == "load" and current().sources[body.attr].dtype.itemsize <= 4
    is_int32 |= body.op == "wrap" and body.attr == INT32
    return 31 if is_int32 or proofs.stays_within(body, INT32) else 63


def _digits(body: Node, bits: int) -> list[tuple[int, Node]]:
    """Each with its place, from the top. Only the first may be negative."""
    digits: list[tuple[int, Node]] = []
    for place in reversed(range(0, _width(body, bits), bits)):
        digit = apply("shr", body, const(place)) if place else body
        digits.append((place, apply("and", digit, const(2**bits - 1)) if digits else digit))
    return digits


def _reduced(op: str, var: Node, digit: Node) -> Node:
    return convert(reduce(op, var, convert(digit, "float")), "int")


def _joined(digits: list[tuple[int, Node]]) -> Node:
    result = const(0)
    for place, digit in digits:
        result = apply("add", result, apply("shl", digit, const(place)) if place else digit)
    return result


def total(var: Node, body: Node) -> Node:
    """No partial sum of digits passes 2^24."""
    count = var.args[0]
    low, high = integers.bounds(body)
    bits = (
        0 if -1 <= low <= high <= 1 else _EXACT_BITS - max(sizes.example(count), 2**10).bit_length()
    )
    if (bits < 1 and max(-low, high) > 1) or not sizes.decide(
        apply("le", count, const(2 ** (_EXACT_BITS - bits)))
    ):
        raise refusal("a sum of so many integers would be rounded; compute it outside the function")
    digits = _digits(body, bits) if bits else [(0, body)]
    return _joined([(place, _reduced("sum", var, digit)) for place, digit in digits])


def largest(var: Node, body: Node) -> Node:
    """Each digit is the largest among the numbers that have all the digits before it."""
    found, leads = [], const(True)
    for place, digit in _digits(body, _EXACT_BITS):
        best = _reduced("amax", var, apply("select", leads, digit, const(-1)))
        leads = apply("and", leads, apply("eq", digit, best))
        found.append((place, best))
    return _joined(found)
