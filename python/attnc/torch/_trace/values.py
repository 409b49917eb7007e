"""Tensors as formulas, with PyTorch's rules for broadcasting and for promoting types."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc._errors import Error, InvalidArgumentError
from attnc._ir import sizes
from attnc._ir.algebra import apply, at_place, convert, resolve
from attnc._ir.narrowing import rounded, scores_before_rounding
from attnc._ir.nodes import (
    Kind,
    Node,
    Source,
    Symbol,
    const,
    current,
    intern,
    new_symbol,
    refusal,
    variable,
)
from attnc.torch._trace.dtypes import LEAST_FLOAT32, TYPES, stored_as
from attnc.torch._trace.numbers import concrete, node_of

Index = tuple[Node, ...]
HALVES = (torch.float16, torch.bfloat16)


class Value:
    """A shape, a type, and the formula for the element at an index."""

    def __init__(
        self, shape: Sequence[Node], dtype: torch.dtype, formula: Callable[[Index], Node]
    ) -> None:
        self._shape = tuple(shape)
        self._formula = formula
        self._elements: dict[tuple[int, Index], Node] = {}
        self.dtype = dtype
        self.name = ""  # of the tensor that it is, if the function was given it
        self.rank = len(self._shape)
        self.trace = current()
        self.place = self.trace.place
        self.order: Sequence[int] = range(self.rank)  # of a result's axes in memory
        self.recipe: Any = None  # a Recipe, or else the slot or the tensor that it is
        self.detaches: Value | None = None  # it is that one, detached
        self.stored: Value | None = None  # the table that is read in its place

    @property
    def shape(self) -> tuple[Node, ...]:
        return tuple(resolve(size) for size in self._shape)

    def at(self, index: Sequence[Node]) -> Node:
        key = self.trace.revision, tuple(index)
        if key not in self._elements:
            with at_place(self.place):
                self._elements[key] = (self.stored.at if self.stored else self._formula)(key[1])
        return self._elements[key]

    def anywhere(self) -> Node:
        """The element at new variables."""
        return self.broadcast_at(tuple(map(variable, self.shape)))

    def broadcast_at(self, index: Index) -> Node:
        own = zip(index[len(index) - self.rank :], self.shape, strict=True)
        return self.at([const(0) if size is const(1) else i for i, size in own])

    def axis(self, dim: Any, extra: int = 0) -> int:
        """Counts a negative `dim` from the end."""
        axis, rank = int(concrete(dim)), max(self.rank + extra, 1)
        if not -rank <= axis < rank:
            raise mistake(f"dimension {axis} is out of range for a tensor of shape {self}")
        return axis % rank

    def __str__(self) -> str:
        return str([sizes.example(size) for size in self._shape])


def mistake(reason: str) -> Error:
    """For code that PyTorch would refuse too."""
    return refusal(reason, kind=InvalidArgumentError)


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_complex:
        raise refusal("complex numbers are not supported; write out the real and imaginary parts")
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def load_from(number: int, kind: Kind, index: Sequence[Node]) -> Node:
    """An element of one of the trace's sources, whose axes of size 1 broadcast."""
    shape = map(resolve, current().sources[number].shape)
    own = [const(0) if size is const(1) else i for i, size in zip(index, shape, strict=True)]
    return intern("load", kind, own, number)


def table_value(source: Source, kind: Kind) -> Value:
    """Adds a source that is computed before the kernel runs."""
    sources = current().sources
    sources.append(source)
    number = len(sources) - 1
    return Value(source.shape, source.dtype, lambda index: load_from(number, kind, index))


def source_value(name: str, tensor: torch.Tensor, slot: int | None) -> Value:
    """A tensor that the kernel reads. One in no slot is held by the trace, and has fixed sizes."""
    trace = current()
    if tensor.is_nested or tensor.layout != torch.strided:
        raise refusal(f"{name} is nested or sparse; pass a dense tensor")
    shape = [const(size) for size in tensor.shape]
    if slot is not None:
        shape = [new_symbol(Symbol(f"{name}_size", slot, n), "int") for n in range(tensor.ndim)]
        trace.sizes.update(size.attr for size in shape)
    held = tensor if slot is None else None
    number, dtype = len(trace.sources), tensor.dtype
    element, is_converted = TYPES[stored_as(dtype)], dtype not in TYPES
    trace.sources.append(Source(name, slot or 0, tuple(shape), dtype, element, is_converted, held))

    def load(index: Index) -> Node:
        own = [const(0) if s is const(1) else i for i, s in zip(index, value.shape, strict=True)]
        if dtype == torch.uint64:
            raise refusal(f"{name} is torch.uint64, which no kernel reads; pass it as torch.int64")
        node = intern("load", kind_of(dtype), own, number)
        return narrowed(node, dtype) if dtype == torch.uint32 else node  # it is read as an int32

    value = Value([sizes.as_size(size) for size in shape], dtype, load)
    value.name, value.recipe = name, tensor if slot is None else slot
    return value


def as_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    node = node_of(operand)
    dtype = {"bool": torch.bool, "int": torch.int64, "float": torch.get_default_dtype()}[node.kind]
    return Value((), dtype, lambda _: node)


def promoted(operands: Sequence[Any]) -> torch.dtype:
    """Tensors with axes outrank those without, and those numbers, unless of a lower kind."""
    result: torch.dtype | None = None
    kinds = ["bool", "int", "float"]
    for level in range(3):
        dtypes = [
            as_value(x).dtype
            for x in operands
            if level == (2 if not isinstance(x, Value) else 0 if x.rank else 1)
        ]
        if dtypes:
            dtype = functools.reduce(torch.promote_types, dtypes)
            if result is None or kinds.index(kind_of(dtype)) > kinds.index(kind_of(result)):
                result = dtype
    assert result is not None
    return result


def broadcast(shapes: Sequence[Sequence[Node]]) -> list[Node]:
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        given = [shape[axis] for shape in shapes if len(shape) >= -axis]
        given = [size for size in given if sizes.as_size(size) is not const(1)] or [const(1)]
        if not all(sizes.equate(given[0], size) for size in given[1:]):
            shown = (str([sizes.example(size) for size in shape]) for shape in shapes)
            raise mistake(f"the shapes {' and '.join(shown)} don't broadcast")
        result.append(given[0])
    return result


def pointwise(formula: Callable[..., Node], dtype: torch.dtype, *operands: Any) -> Value:
    values = [as_value(operand) for operand in operands]
    shape = broadcast([value.shape for value in values])
    return Value(shape, dtype, lambda index: formula(*(v.broadcast_at(index) for v in values)))


def narrowed(node: Node, dtype: torch.dtype) -> Node:
    """Wraps an integer around as `dtype` does."""
    if node.kind != "int" or dtype == torch.int64:
        return node
    limits = torch.iinfo(dtype)
    return intern("wrap", "int", [node], (limits.min, limits.max))


def _sinks_in_float32(number: Node) -> bool:
    """It would become minus infinity, and hide a score that it only lowers."""
    if number.kind != "float" or number is const(-math.inf):
        return False
    return sizes.decide(apply("lt", number, const(LEAST_FLOAT32)))


def cast(operand: Any, dtype: torch.dtype) -> Value:
    """As an op promotes its operands. Floats keep float32's precision."""
    value = as_value(operand)
    if value.dtype == dtype:
        return value
    kind = kind_of(dtype)
    if (kind == "float" and dtype.itemsize == 1) or dtype == torch.uint64:
        raise refusal(f"a cast to {dtype} is not supported; cast outside the function")
    if kind == "int" and isinstance(operand, float) and math.isfinite(concrete(operand)):
        return cast(int(concrete(operand)), dtype)  # by way of float32, it would lose digits
    if dtype == torch.float64 and value is not operand and _sinks_in_float32(node_of(operand)):
        return Value((), dtype, lambda _: const(LEAST_FLOAT32))
    fits = kind_of(value.dtype) == "bool" or not isinstance(operand, Value)
    if kind == kind_of(value.dtype) == "int" and not fits:
        old, new = torch.iinfo(value.dtype), torch.iinfo(dtype)
        fits = new.min <= old.min and old.max <= new.max

    def element(index: Index) -> Node:
        node = convert(value.at(index), kind)
        if value.dtype in HALVES and dtype not in HALVES:
            current().halves[node] = value.dtype
        if dtype == torch.float64 and value.dtype.is_floating_point and value is operand:
            current().rounded.add(node)
        return node if fits else narrowed(node, dtype)

    return Value(value.shape, dtype, element)


def written_cast(operand: Any, dtype: torch.dtype) -> Value:
    """A cast that the function asks for, which rounds to 16 bits."""
    value = cast(operand, dtype)
    if dtype not in HALVES or value is operand:
        return value
    return Value(value.shape, dtype, lambda index: rounded(value.at(index), dtype))


def unrounded_scores(value: Value) -> Value:
    """For a softmax, which takes scores that were cast as it does a 16-bit product."""
    if value.dtype not in HALVES:
        return value
    return Value(
        value.shape, value.dtype, lambda index: scores_before_rounding(value.at(index), value.dtype)
    )
