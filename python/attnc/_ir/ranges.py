"""The values that integer ops can give."""

from collections.abc import Sequence

Range = tuple[int, int]

INT32: Range = (-(2**31), 2**31 - 1)
INT64: Range = (-(2**63), 2**63 - 1)
MAX_SIZE = 2**29  # the most that a launch accepts


def within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def range_of(op: str, operands: Sequence[Range]) -> Range:
    """Holds every result of `op` on 64-bit operands from these ranges."""
    ends = _ends(op, operands[0], operands[-1])
    result = min(ends), max(ends)
    return result if within(result, INT64) else INT64


def _ends(op: str, a: Range, b: Range) -> Sequence[int]:
    corners = [(x, y) for x in a for y in b]
    match op:
        case "add":
            return [x + y for x, y in corners]
        case "sub":
            return [x - y for x, y in corners]
        case "mul":
            return [x * y for x, y in corners]
        case "min":
            return [min(pair) for pair in corners]
        case "max":
            return [max(pair) for pair in corners]
        case "select":
            return [*a, *b]
        case "abs":
            return [0, abs(a[0]), abs(a[1])]
        case "floordiv" if b[0] > 0:
            return [x // y for x, y in corners]
        case "floordiv":
            return [*a, -a[0], -a[1]]
        case "mod":
            return [min(0, b[0] + 1), max(0, b[1] - 1)]
        case "shl" if within(b, (0, 63)):
            return [x << y for x, y in corners]
        case "shr" if within(b, (0, 63)):
            return [x >> y for x, y in corners]
        case "and" if a[0] >= 0 or b[0] >= 0:
            return [0, min(high for low, high in (a, b) if low >= 0)]
        case "and" | "or" | "xor":
            limit = 1 << max((~end if end < 0 else end).bit_length() for end in (*a, *b))
            return [0 if min(a[0], b[0]) >= 0 else -limit, limit - 1]
    return INT64
