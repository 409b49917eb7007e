"""Arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from attnc._ir import proofs, sizes, uses
from attnc._ir.algebra import apply, negation
from attnc._ir.narrowing import rounded, rounded_fill, scores_before_rounding
from attnc._ir.nodes import BINDERS, Node, const, refusal, walk
from attnc.torch._trace.numbers import concrete, node_of, number
from attnc.torch._trace.ops.division import divided
from attnc.torch._trace.ops.registry import op
from attnc.torch._trace.values import (
    HALVES,
    Value,
    cast,
    kind_of,
    mistake,
    narrowed,
    pointwise,
    promoted,
)

_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_LEAST_FILL = 1000.0
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def _floating(*operands: Any) -> torch.dtype:
    dtype = promoted(operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def as_float(input: Any) -> Value:
    return cast(input, _floating(input))


def _in(dtype: torch.dtype, formula: Callable[..., Node], *operands: Any) -> Value:
    return pointwise(formula, dtype, *(cast(operand, dtype) for operand in operands))


def _wrapped(operand: Any, dtype: torch.dtype) -> Any:
    """An operand of an op on narrow integers, which PyTorch first wraps into their type."""
    if kind_of(dtype) != "int" or dtype == torch.int64:
        return operand
    if isinstance(operand, Value):
        return cast(operand, dtype)
    node, limits = node_of(operand), torch.iinfo(dtype)
    end = limits.max + 1
    if node.kind != "int" or not sizes.decide(proofs.outside(node, const(limits.min), const(end))):
        return operand
    return (concrete(operand) - limits.min) % (end - limits.min) + limits.min


def _may_be_zero(divisor: Node) -> bool:
    if divisor.uniform:
        return False  # the host refuses that
    sides = (divisor, const(0)), (const(0), divisor)
    return not any(proofs.never(apply("le", *side)) for side in sides)


def _has_scores(node: Node) -> bool:
    return any(x.op in ("score", *BINDERS) for x in walk(node))


def _as_fill(node: Node, dtype: torch.dtype) -> Node:
    """A number in a 16-bit tensor is rounded, so that fills tie as they do in PyTorch."""
    return rounded_fill(node, dtype) if dtype in HALVES and node.uniform else node


def _factors(a: Node, b: Node, dtype: torch.dtype) -> tuple[Node, Node]:
    """In `(1 - mask) * -1e9`, the number is a fill too."""
    for x, fill in (a, b), (b, a):
        is_large = apply("le", const(_LEAST_FILL), apply("abs", fill))
        if fill.uniform and not x.uniform and not _has_scores(x) and sizes.decide(is_large):
            return x, _as_fill(fill, dtype)
    return a, b


def arithmetic(name: str, input: Any, other: Any) -> Value:
    dtype = _floating(input, other) if name == "div" else promoted((input, other))
    kind = kind_of(dtype)
    name = _ON_BOOLS.get(name, name) if kind == "bool" else name
    logical = name in ("and", "or", "xor")
    if (kind == "bool" and not logical) or (kind == "float" and (logical or name[:2] == "sh")):
        raise mistake(f"is not defined for {dtype}")
    if name in ("floordiv", "mod", "or", "xor"):  # the others' results are wrapped
        input, other = _wrapped(input, dtype), _wrapped(other, dtype)
    site = None
    if kind == "int" and name in ("floordiv", "mod") and isinstance(other, Value):
        site = uses.other_site(
            "divides an integer by zero", "clamp the divisor, or hide the scores that use it"
        )

    def formula(a: Node, b: Node) -> Node:
        if kind == "float" and name in ("floordiv", "mod"):
            return divided(a, b)[name == "mod"]
        if name == "mul" and dtype in HALVES:
            a, b = _factors(a, b, dtype)
        result = apply(name, a, b)
        if site and _may_be_zero(b):
            return uses.checked(result, apply("eq", b, const(0)), b, site)
        if name in ("shl", "shr") and not proofs.stays_within(b, (0, 63)):
            rest = const(0) if name == "shl" else apply("shr", a, const(63))
            result = apply("select", proofs.outside(b, const(0), const(64)), rest, result)
        return narrowed(result, dtype) if name in ("add", "sub", "mul", "shl") else result

    return _in(dtype, formula, input, other)


def _reflected(function: Callable[[Any, Any], Value]) -> Callable[[Any, Any], Value]:
    return lambda input, other: function(other, input)


for _name, _operator, _functions in (
    ("add", "add", ""),
    ("sub", "sub", ""),
    ("mul", "mul", "mul multiply"),
    ("div", "truediv", "true_divide"),
    ("floordiv", "floordiv", "floor_divide"),
    ("mod", "mod", "remainder"),
    ("and", "and", "bitwise_and"),
    ("or", "or", "bitwise_or"),
    ("xor", "xor", "bitwise_xor"),
    ("shl", "lshift", "bitwise_left_shift"),
    ("shr", "rshift", "bitwise_right_shift"),
):
    op(f"__{_operator}__ {_functions}")(functools.partial(arithmetic, _name))
    op(f"__r{_operator}__")(_reflected(functools.partial(arithmetic, _name)))

mul = functools.partial(arithmetic, "mul")
maximum = op("maximum")(functools.partial(arithmetic, "max"))
minimum = op("minimum")(functools.partial(arithmetic, "min"))


def _passing_over_nan(order: str, input: Value, other: Value) -> Value:
    wins = logical("or", compare(order, input, other), compare("ne", other, other))
    return where(wins, input, other)


op("fmax")(functools.partial(_passing_over_nan, "ge"))
op("fmin")(functools.partial(_passing_over_nan, "le"))


def _sum(name: str, input: Any, other: Any, *, alpha: Any = None) -> Value:
    if alpha is not None:
        dtype = promoted((input, other))
        other = mul(cast(other, dtype), cast(alpha, dtype))
    return arithmetic(name, input, other)


add = op("add")(functools.partial(_sum, "add"))
sub = op("sub subtract")(functools.partial(_sum, "sub"))


@op("div divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "trunc", "floor"):
        raise mistake(f"rounding_mode is {rounding_mode!r}; it must be 'trunc' or 'floor'")
    if rounding_mode == "trunc" and promoted((input, other)).is_floating_point:
        return trunc(
            _in(promoted((input, other)), functools.partial(apply, "quotient"), input, other)
        )
    if rounding_mode == "trunc":
        magnitude = arithmetic("floordiv", absolute(input), absolute(other))
        return mul(magnitude, mul(sign(input), sign(other)))
    return arithmetic("floordiv" if rounding_mode == "floor" else "div", input, other)


@op("fmod")
def fmod(input: Any, other: Any) -> Value:
    side = cast(where(compare("lt", input, 0), -1, 1), promoted([input]))
    return mul(arithmetic("mod", mul(input, side), absolute(other)), side)


def _whole_limit(name: str, limit: Any) -> Any:
    """An integer with which integers compare as with `limit`. Only such comparisons skip tiles."""
    if name in ("eq", "ne") or not isinstance(limit, float) or not abs(limit) < 2**24:
        return limit
    sign = -1 if name in ("lt", "ge") else 1
    return sign * number(apply("round_down", node_of(sign * limit)))


def compare(name: str, input: Any, other: Any) -> Value:
    input, other = (_wrapped(x, promoted((input, other))) for x in (input, other))
    if kind_of(promoted([input])) == "int":
        other = _whole_limit(name, other)
    common = promoted((input, other))
    dtype = torch.float32 if common.is_floating_point else torch.int64
    if name in ("gt", "ge"):
        name, input, other = name.replace("g", "l"), other, input
    operands = cast(input, dtype), cast(other, dtype)

    def side(node: Node) -> Node:
        if common not in HALVES or _has_scores(node):
            return node
        return rounded(node, common)

    return pointwise(lambda a, b: apply(name, side(a), side(b)), torch.bool, *operands)


def logical(name: str, input: Any, other: Any) -> Value:
    return _in(torch.bool, functools.partial(apply, name), input, other)


for _name in "and", "or", "xor":
    op(f"logical_{_name}")(functools.partial(logical, _name))


@op("logical_not")
def logical_not(input: Any) -> Value:
    return _in(torch.bool, negation, input)


@op("__invert__ bitwise_not")
def invert(input: Value) -> Value:
    return logical_not(input) if input.dtype == torch.bool else sub(-1, input)


@op("__neg__ neg negative")
def neg(input: Value) -> Value:
    if input.dtype.is_floating_point:
        return _in(input.dtype, functools.partial(apply, "neg"), input)
    return sub(0, input)


@op("__abs__ abs absolute")
def absolute(input: Any) -> Value:
    return _in(promoted([input]), functools.partial(apply, "abs"), input)


@op("where")
def where(condition: Value, input: Any, other: Any) -> Value:
    if condition.dtype != torch.bool:
        raise mistake(f"the condition is {condition.dtype}; it must be boolean")
    dtype = promoted((input, other))
    operands = condition, cast(input, dtype), cast(other, dtype)

    def formula(test: Node, *arms: Node) -> Node:
        return apply("select", test, *(_as_fill(arm, dtype) for arm in arms))

    return pointwise(formula, dtype, *operands)


@op("masked_fill")
def masked_fill(input: Value, mask: Value, value: Any) -> Value:
    return where(mask, cast(value, input.dtype), input)


@op("clamp clip")
def clamp(input: Value, min: Any = None, max: Any = None) -> Value:
    if input.dtype.is_floating_point:  # at a bound its slope is 1, and a maximum's is a half
        for name, bound in ("lt", min), ("gt", max):
            if bound is not None:
                beyond = compare(name, input, bound)
                if isinstance(bound, Value) or bound != bound:
                    beyond = logical("or", beyond, compare("ne", bound, bound))
                input = where(beyond, bound, input)
        return input
    result = input if min is None else maximum(input, min)
    return result if max is None else minimum(result, max)


op("clamp_min")(lambda input, min: clamp(input, min=min))
op("clamp_max")(lambda input, max: clamp(input, max=max))


@op("sign sgn")
def sign(input: Any) -> Value:
    result = where(compare("gt", input, 0), 1, where(compare("lt", input, 0), -1, 0))
    return cast(result, promoted([input]))


@op("__pow__ pow")
def power(input: Any, exponent: Any) -> Value:
    dtype = promoted((input, exponent))
    if not isinstance(exponent, Value):
        exponent = concrete(exponent)
        if exponent in (0.5, -0.5):
            return function("sqrt" if exponent > 0 else "rsqrt", input)
        if exponent in (-1, -2) and dtype.is_floating_point:  # a quotient's slope stays finite
            return power(div(1, cast(input, dtype)), -exponent)
        if exponent in range(64 if kind_of(dtype) == "int" else 9):
            ones = Value(input.shape, dtype, lambda _: cast(1, dtype).at(()))
            return functools.reduce(mul, [input] * int(exponent), ones)
    if not isinstance(input, Value) and 0 < concrete(input) != 1 and dtype.is_floating_point:
        return function("exp2", mul(exponent, math.log2(concrete(input))))
    if not isinstance(input, Value) and concrete(input) == 2:
        return arithmetic("shl", 1, exponent)
    if not dtype.is_floating_point:
        raise refusal("this power of integers is not supported; cast one operand to float")
    return _in(dtype, functools.partial(apply, "pow"), input, exponent)


op("__rpow__")(_reflected(power))


def function(name: str, input: Any) -> Value:
    if name in ("floor", "ceil") and not input.dtype.is_floating_point:
        return cast(input, input.dtype)
    dtype = _floating(input)

    def formula(x: Node) -> Node:
        is_shifted = name == "exp" and x.op == str(dtype) and x.args[0].op == "sub"
        return apply(name, scores_before_rounding(x, dtype) if is_shifted else x)

    return _in(dtype, formula, input)


for _name in [
    "exp",
    "exp2",
    "log",
    "log2",
    "sqrt",
    "rsqrt",
    "tanh",
    "sin",
    "cos",
    "erf",
    "floor",
    "ceil",
]:
    op(_name)(functools.partial(function, _name))
exp, log, tanh = (functools.partial(function, name) for name in ("exp", "log", "tanh"))

op("approx.tanh")(tanh)  # the custom op of attention-gym's soft cap
op("square")(lambda input: power(input, 2))
op("reciprocal")(lambda input: div(1, input))
op("log10")(lambda input: mul(log(input), 1 / math.log(10)))
op("tan")(lambda input: div(function("sin", input), function("cos", input)))
op("cosh")(lambda input: mul(add(exp(input), exp(neg(as_float(input)))), 0.5))
op("lerp")(lambda input, end, weight: add(input, mul(weight, sub(end, input))))
op("addcmul")(
    lambda input, tensor1, tensor2, value=1: add(input, mul(tensor1, tensor2), alpha=value)
)
op("isnan")(lambda input: compare("ne", input, input))
op("isinf")(lambda input: compare("eq", absolute(input), math.inf))
op("isneginf")(lambda input: compare("eq", input, -math.inf))
op("isposinf")(lambda input: compare("eq", input, math.inf))
op("isfinite")(lambda input: compare("lt", absolute(input), math.inf))


@op("trunc")
def trunc(input: Value) -> Value:
    return mul(function("floor", absolute(input)), sign(input))


@op("log1p")
def log1p(input: Value) -> Value:
    input = as_float(input)
    series = mul(input, sub(1, mul(input, 0.5)))
    return where(compare("lt", absolute(input), 2e-3), series, log(add(input, 1)))


@op("expm1")
def expm1(input: Value) -> Value:
    input = as_float(input)
    series = mul(input, add(1, mul(input, 0.5)))
    return where(compare("lt", absolute(input), 2e-3), series, sub(exp(input), 1))


@op("sinh")
def sinh(input: Value) -> Value:
    return mul(sub(expm1(input), expm1(neg(as_float(input)))), 0.5)


@op("round")
def round_to_even(input: Value) -> Value:
    if not input.dtype.is_floating_point:
        return input
    low = function("floor", input)
    rest = sub(input, low)
    tie = where(compare("eq", rest, 0.5), arithmetic("mod", low, 2), 0)
    return add(low, where(compare("gt", rest, 0.5), 1, tie))


@op("logaddexp")
def logaddexp(input: Value, other: Value) -> Value:
    gap = where(compare("eq", input, other), 0, absolute(sub(input, other)))
    return add(maximum(input, other), log1p(exp(neg(gap))))


@op("nan_to_num")
def nan_to_num(input: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    largest = min(torch.finfo(input.dtype).max, _LARGEST_FLOAT)
    for condition, given, default in (
        (compare("ne", input, input), nan, 0.0),
        (compare("eq", input, math.inf), posinf, largest),
        (compare("eq", input, -math.inf), neginf, -largest),
    ):
        input = masked_fill(input, condition, default if given is None else given)
    return input
