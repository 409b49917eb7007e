"""The ops whose result would show that a kernel holds every float as a float32.

A product of rounded numbers is as good as they are. A difference, a comparison or a sine may be
anything, so on float64 those are done in integers or in two parts, or else refused.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnc._ir import biases, proofs, sizes
from attnc._ir.algebra import apply, convert, parts_of
from attnc._ir.nodes import BINDERS, ROUNDINGS, Node, const, current, intern, refusal, walk
from attnc.torch._trace.numbers import concrete, is_number
from attnc.torch._trace.ops import casts, elementwise, layers, reductions  # noqa: F401 (they fill OPS)
from attnc.torch._trace.ops.registry import OPS
from attnc.torch._trace.values import HALVES, Value, as_value, cast, kind_of, promoted

_SUMS = ["add", "sub", "subtract", "__add__", "__radd__", "__sub__", "__rsub__"]
_ORDERS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS = {
    spelling: name
    for name, long in (_ORDERS | {"eq": "eq", "ne": "not_equal"}).items()
    for spelling in (name, f"__{name}__", long)
}
_UNSTABLE = (
    *("floor", "ceil", "round", "trunc", "sin", "cos", "tan", "threshold", "_threshold"),
    *("fmod", "remainder", "floor_divide", "__mod__", "__rmod__", "__floordiv__", "__rfloordiv__"),
    *("lerp", "addcmul", "var", "std", "layer_norm", "topk", "kthvalue", "sort"),
    *("sum", "mean", "softmax", "softmin", "log_softmax"),
)
_CASTS = ["to", "type", "type_as", "long", "int", "short"]
_LOGARITHMS = ["log", "log2", "log10", "log1p"]
_EXACT = -(2**24), 2**24
_SMALL_EXPONENT = 1024


def _whole(node: Node) -> Node | None:
    """The same in integers, if that is where it comes from and no cast has rounded it since."""
    whole = _before_rounding(node)
    if whole and node in current().rounded and not proofs.stays_within(whole, _EXACT):
        return None
    return whole


def _before_rounding(node: Node) -> Node | None:
    if node.kind != "float":
        return convert(node, "int")
    if node.op == "to_float":
        return node.args[0]
    if node.op == "const":
        return const(int(node.attr)) if abs(node.attr) <= 2**53 and node.attr % 1 == 0 else None
    if node.op not in ("add", "sub", "mul", "neg", "abs", "min", "max", "select"):
        return None
    given = node.args[:1] if node.op == "select" else ()
    parts = [part for arg in node.args[len(given) :] if (part := _whole(arg))]
    return apply(node.op, *given, *parts) if len(given) + len(parts) == len(node.args) else None


def _is_coarse(node: Node) -> bool:
    """It comes from scores or 16-bit floats, beside whose error float32's is nothing."""
    sources = current().sources
    return any(
        x.op in ("score", "scores") or (x.op == "load" and sources[x.attr].dtype in HALVES)
        for x in walk(node)
    )


def _is_exact(node: Node) -> bool:
    """float32 holds each of its values."""
    if node.op == "const":
        return math.isnan(node.attr) or bool(ctypes.c_float(node.attr).value == node.attr)
    if whole := _whole(node):
        return proofs.stays_within(whole, _EXACT)
    if node.op in ROUNDINGS:
        return True
    if node.op == "load":
        return current().sources[node.attr].dtype is not torch.float64
    if node.op in ("neg", "abs", "checked"):
        return _is_exact(node.args[0])
    if node.op in ("select", "min", "max", "concat"):
        return all(map(_is_exact, parts_of(node)[2] if node.op == "concat" else node.args[-2:]))
    return False


def _terms(node: Node) -> Iterator[Node]:
    """Takes apart a sum that has coarse terms."""
    scales = node.op == "mul" and any(arg.uniform for arg in node.args)
    if (node.op in ("add", "sub", "neg", "select") or scales) and _is_coarse(node):
        for arg in node.args[-2:]:
            yield from _terms(arg)
    else:
        yield node


def _refuse_rounding(operands: list[Any], sums: bool = False) -> None:
    """One rounded term may join the scores, as a bias does. Two might cancel."""
    nodes = [as_value(x).anywhere() for x in operands]
    terms = [term for node in nodes for term in (_terms(node) if sums else [node])]
    rounded = [x for x in terms if not _is_coarse(x) and not _is_exact(x)]
    if any(map(_is_coarse, terms)):
        rounded = [x for x in rounded if not x.uniform][1 if sums else len(rounded) :]
    if rounded:
        raise refusal(
            "kernels compute in float32, where this work on float64 numbers may come out wrong; "
            "keep times and positions as int64, cast to float32 first, or do it outside "
            "the function"
        )


def _low_part(node: Node) -> Node | None:
    """What rounding to float32 takes from a number, or from an element of a table."""
    if _is_exact(node):
        return const(0.0)
    if node.uniform:
        return apply("sub", node, apply("torch.float32", node))
    if node.op == "checked":
        return _low_part(node.args[0])
    if node.op != "load":
        return None
    sources = current().sources
    whole = sources[node.attr]
    for number_, source in enumerate(sources):
        if source.is_low_part and source.slot == whole.slot and source.held is whole.held:
            return intern("load", "float", node.args, number_)
    sources.append(whole._replace(name=f"{whole.name}_low", is_low_part=True))
    return _low_part(node)


def _signed_terms(node: Node, sign: str = "add") -> Iterator[tuple[str, Node]]:
    for n, arg in enumerate(node.args):
        own = sign if (node.op, n) != ("sub", 1) else "sub" if sign == "add" else "add"
        is_sum = arg.op in ("add", "sub") and _is_coarse(arg)
        term = arg.args[1] if arg.op == "nan_if" else arg  # see `_unless_huge`
        yield from _signed_terms(arg, own) if is_sum else [(own, term)]


def _in_two_parts(total: Node) -> Node | None:
    """A sum with two fine terms, whose leading parts cancel before anything else joins them."""
    terms = list(_signed_terms(total)) if total.op in ("add", "sub") else []
    coarse = [term for term in terms if _is_coarse(term[1])]
    fine = [term for term in terms if term not in coarse]
    lows = [(sign, low) for sign, x in fine if len(fine) == 2 and (low := _low_part(x))]
    if len(lows) != 2 or any(_has_rounded_term(x) for _, x in coarse):
        return None

    def summed(parts: list[tuple[str, Node]]) -> Node:
        return functools.reduce(lambda a, part: apply(part[0], a, part[1]), parts, const(0.0))

    return apply("add", summed(coarse), apply("add", summed(fine), summed(lows)))


def _factors(node: Node) -> Iterator[Node]:
    if node.op not in ("mul", "div", "neg", "checked"):
        yield node
        return
    for arg in node.args[: 2 if node.op == "mul" else 1]:
        yield from _factors(arg)


def _is_huge(bias: Node) -> Node:
    """One far below zero is a mask, unless it is a multiple of a huge element, like a time."""
    factors, limit = list(_factors(bias)), const(biases.HUGE)
    is_plain = all(x.op != "select" for x in factors)
    elements = (x for x in factors if is_plain and x.op == "load" and not _is_exact(x))
    is_time = proofs.either(*(apply("lt", limit, x) for x in elements))
    is_low = proofs.both(is_time, apply("lt", bias, const(-biases.HUGE)))
    return proofs.either(apply("lt", limit, bias), is_low)


def _unless_huge(total: Node) -> Node:
    """A bias that float32 leaves no fraction of is NaN."""
    if total.op not in ("add", "sub"):
        return total
    terms = []
    for sign, x in zip(("add", total.op), total.args, strict=True):
        is_huge = _is_huge(x if sign == "add" else apply("neg", x))
        is_rounded = not (x.uniform or _is_coarse(x) or _is_exact(x))
        terms.append(biases.rounded(x, is_huge, sign) if is_rounded else x)
    return apply(total.op, *terms)


def _has_rounded_term(node: Node) -> bool:
    return any(not (x.uniform or _is_coarse(x) or _is_exact(x)) for x in _terms(node))


def _in_integers(operand: Any) -> Any:
    """The operand as int64, or None."""
    if not isinstance(operand, Value):
        return int(concrete(operand)) if _whole(const(concrete(operand))) else None
    if operand.dtype.is_floating_point:
        operand = cast(operand, torch.float64)
    if not _whole(operand.anywhere()):
        return None

    def element(index: tuple[Node, ...]) -> Node:
        node = operand.at(index)
        return _whole(node) or convert(node, "int")

    return Value(operand.shape, torch.int64, element)


def _operands(args: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    return [x for x in (*args, *options.values()) if isinstance(x, Value) or is_number(x)]


def _are_doubles(operands: list[Any]) -> bool:
    return any(isinstance(x, Value) for x in operands) and promoted(operands) == torch.float64


def _sum(function: Callable[..., Value], *args: Any, **options: Any) -> Value:
    operands = _operands(args, options)
    if _are_doubles(operands):
        tensors = [_in_integers(x) for x in operands if isinstance(x, Value)]
        if (
            not options
            and None not in tensors
            and None not in (whole := list(map(_in_integers, args)))
        ):
            return cast(function(*whole), torch.float64)
        total = function(*args, **options)
        if _in_two_parts(total.anywhere()):
            return Value(total.shape, total.dtype, lambda at: _in_two_parts(x := total.at(at)) or x)
        _refuse_rounding(operands, sums=True)
        return Value(total.shape, total.dtype, lambda at: _unless_huge(total.at(at)))
    return function(*args, **options)


def _compare(name: str, input: Any, other: Any) -> Value:
    dtype = promoted((input, other))
    if dtype == torch.float64 and isinstance(input, Value):
        if left := _in_integers(input):
            if name in _ORDERS and is_number(other) and math.isfinite(concrete(other)):
                other = (math.ceil if name in ("lt", "ge") else math.floor)(concrete(other))
            if (right := _in_integers(other)) is not None:
                return elementwise.compare(name, left, right)
        if not is_number(other) or other not in (0, math.inf, -math.inf):
            _refuse_rounding([input, other])
    return elementwise.compare(name, input, other)


def _unstable(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    operands = _operands(args, options)
    if _are_doubles(operands):
        _refuse_rounding([x for x in operands if isinstance(x, Value)])
    return function(*args, **options)


def _is_difference(node: Node) -> bool:
    """One that `_in_two_parts` took, which has all of float32's digits."""
    sources = current().sources
    lows = walk(node.args[1], lambda x: x.op in ("add", "sub")) if node.op == "add" else ()
    return any(x.op == "load" and sources[x.attr].is_low_part for x in lows)


def _is_out_of_range(number_: Node) -> bool:
    size, limits = apply("abs", number_), torch.finfo(torch.float32)
    spans = (0.0, limits.tiny), (limits.max, math.inf)
    return any(
        sizes.decide(proofs.both(apply("lt", const(low), size), apply("lt", size, const(high))))
        for low, high in spans
    )


def _spoils_a_logarithm(operand: Node) -> bool:
    """Near 1 a logarithm shows the digits that float32 drops, and near 0 the range it lacks."""

    def is_leaf(x: Node) -> bool:
        ends = x.op in (*BINDERS, "softmax", "load", "to_float")
        return ends or x.uniform or _is_difference(x)

    parts = [x for x in walk(operand, lambda x: not is_leaf(x)) if x.kind == "float"]
    if any(x.uniform and _is_out_of_range(x) for x in parts):
        return True
    if _is_coarse(operand) or _whole(operand):
        return False
    doubtful = (*BINDERS, "load", "to_float", "exp", "exp2", "pow")
    return any(x.op in doubtful and not x.uniform and not _is_exact(x) for x in parts)


def _logarithm(function: Callable[..., Value], input: Value) -> Value:
    if input.dtype == torch.float64 and _spoils_a_logarithm(input.anywhere()):
        raise refusal(
            "kernels compute in float32, which may lack the range or the digits for a logarithm "
            "of these float64 numbers; take it outside the function, or cast to float32 first"
        )
    return function(input)


def _power(function: Callable[..., Any], input: Any, exponent: Any) -> Any:
    """It multiplies its base's rounding error by the exponent."""
    is_double = isinstance(input, Value) and input.dtype == torch.float64
    if (
        is_double
        and _spoils_a_logarithm(input.anywhere())
        and not (is_number(exponent) and abs(exponent) <= _SMALL_EXPONENT)
    ):
        raise refusal(
            "kernels compute in float32, which may lack the digits for a power of these float64 "
            "numbers; take it outside the function, or cast to float32 first"
        )
    return function(input, exponent)


def _divide(function: Callable[..., Value], *args: Any, **options: Any) -> Any:
    run = functools.partial(_unstable, function) if options.get("rounding_mode") else function
    return run(*args, **options)


def _cast(function: Callable[..., Value], input: Value, *args: Any, **options: Any) -> Value:
    result = function(input, *args, **options)
    if input.dtype == torch.float64 and kind_of(result.dtype) == "int":
        if whole := _in_integers(input):
            return cast(whole, result.dtype)
        _refuse_rounding([input])
    return result


for _names, _check in (
    (_SUMS, _sum),
    (_UNSTABLE, _unstable),
    (("div", "divide"), _divide),
    (_CASTS, _cast),
    (_LOGARITHMS, _logarithm),
    (("pow", "__pow__"), _power),
):
    OPS.update({name: functools.partial(_check, OPS[name]) for name in _names})
OPS.update({spelling: functools.partial(_compare, name) for spelling, name in _COMPARISONS.items()})
