"""Stand-ins for sizes and captured numbers, which note when Python needs their value."""

import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

from attnc._ir import sizes
from attnc._ir.algebra import apply, convert, resolve
from attnc._ir.nodes import Node, const, current, refusal

# Python's operators that have a reflected and an in-place form.
BINARY_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)


class Number:
    """No subclass of int, since C code would then read its value and leave no guard."""

    def __init__(self, node: Node, original: Any = None) -> None:
        self.node = node
        self.example = sizes.example(node)
        self.original = self.example if original is None else original  # may be one of NumPy's
        self.trace = current()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def value(self) -> Any:
        return sizes.specialize(self.node) if self.trace is current(None) else self.example

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.original, name)  # a probe for what numbers lack leaves no guard
        self.value()
        return member

    def __deepcopy__(self, memo: Any = None) -> "Number":
        return self

    __copy__ = __deepcopy__

    def __bool__(self) -> bool:
        return bool(_compute("ne", self, 0))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].array(self.value(), dtype)

    def __pos__(self) -> "Number":
        return self

    def __neg__(self) -> Any:
        return number(apply("neg", self.node))

    def __abs__(self) -> Any:
        return number(apply("abs", self.node))

    @classmethod
    def __torch_function__(cls, *_: object) -> Any:
        """Gets a Number past PyTorch's argument parser, to the tracer's mode."""
        return NotImplemented


def number(node: Node) -> Any:
    node = resolve(node)
    return node.attr if node.op == "const" else Number(node)


def is_number(value: object) -> bool:
    return type(value) is Number or isinstance(value, numbers.Real)


def node_of(value: Any) -> Node:
    if type(value) is Number:
        return resolve(value.node) if value.trace is current() else const(value.example)
    if not is_number(value):
        raise refusal(f"needs a Python number here, not a {type(value).__name__.lower()}")
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return const(int(value))
    return const(value if isinstance(value, bool) else float(value))


def concrete(value: Any) -> Any:
    """`value`, with the numbers in it compiled in."""
    if type(value) is Number:
        return value.value()
    if isinstance(value, tuple | list):
        return [concrete(item) for item in value]
    return value


def _compute(name: str, left: Any, right: Any) -> Any:
    python = getattr(operator, f"__{name}__")
    if any(type(x) is Number and x.trace is not current(None) for x in (left, right)):
        return python(concrete(left), concrete(right))
    a, b = node_of(left), node_of(right)
    result = python(sizes.example(a), sizes.example(b))  # raises what Python would
    whole = "float" not in (a.kind, b.kind)
    a, b = (convert(x, "int" if whole and type(result) is not float else "float") for x in (a, b))
    if name in ("eq", "ne"):
        equal = sizes.equate(a, b) if whole else sizes.decide(apply("eq", a, b))
        return equal == (name == "eq")
    if name in ("lt", "le", "gt", "ge"):
        low, high = (a, b) if name in ("le", "gt") else (b, a)
        holds = sizes.at_most(low, high) if whole else sizes.decide(apply("le", low, high))
        return holds == (name in ("le", "ge"))
    if name in ("add", "sub", "mul", "truediv") or (whole and name in ("floordiv", "mod")):
        return number(apply(name.removeprefix("true"), a, b))
    if name == "pow" and type(result) is float:
        return number(apply("pow", a, b))
    return python(concrete(left), concrete(right))


def _binary(name: str, reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if not is_number(other):
            return NotImplemented
        return _compute(name, other, self) if reflected else _compute(name, self, other)

    return method


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.value(), *args)


for _name in BINARY_OPERATORS:
    setattr(Number, f"__{_name}__", _binary(_name, reflected=False))
    setattr(Number, f"__r{_name}__", _binary(_name, reflected=True))
for _name in "lt", "le", "gt", "ge", "eq", "ne":
    setattr(Number, f"__{_name}__", _binary(_name, reflected=False))
for _function in (
    *(int, float, str, repr, format, hash, round, divmod),
    *(operator.index, operator.invert, math.floor, math.ceil, math.trunc),
):
    setattr(Number, f"__{_function.__name__}__", _on_value(_function))
