"""Python's `//` and `%` on floats, where `floor(a / b)` is off once the quotient is rounded."""

from attnc._ir.algebra import apply, convert
from attnc._ir.nodes import Node, const

_REACH = 2.0**47  # of two divisions; beyond it, a remainder is far below the dividend's last bit


def _rest(a: Node, b: Node) -> Node:
    """For operands that aren't negative."""
    rest, zero = a, const(0.0)
    for _ in range(2):
        whole = apply("floor", apply("quotient", rest, b))
        rest = apply("fma", apply("neg", whole), b, rest)
    rest = apply("select", apply("lt", rest, zero), apply("add", rest, b), rest)
    is_far = apply("and", apply("lt", zero, b), apply("lt", apply("mul", b, const(_REACH)), a))
    rest = apply("select", is_far, apply("mul", apply("quotient", a, b), zero), rest)
    return apply("select", apply("lt", a, b), a, rest)


def divided(a: Node, b: Node) -> tuple[Node, Node]:
    """The quotient, rounded down, and the remainder."""
    zero = const(0.0)
    is_negative = apply("lt", a, zero)
    side = apply("select", is_negative, const(-1.0), const(1.0))
    rest = apply("mul", _rest(apply("mul", a, side), apply("abs", b)), side)
    over = apply("and", apply("ne", rest, zero), apply("xor", is_negative, apply("lt", b, zero)))
    near = apply("quotient", apply("sub", a, rest), b)  # a whole number, but for its rounding
    whole = apply("floor", near)
    up = convert(apply("lt", const(0.5), apply("sub", near, whole)), "float")
    whole = apply("sub", apply("add", whole, up), convert(over, "float"))
    whole = apply("select", apply("eq", b, zero), apply("floor", apply("quotient", a, b)), whole)
    return whole, apply("select", over, apply("add", rest, b), rest)
