"""A graph's parameters, and how a call's arguments are matched to them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from attnc import _library as c
from attnc._arrays.dlpack import ELEMENT_TYPES
from attnc._errors import InvalidArgumentError, InvalidGraphError
from attnc._handles import Kernel

Role = Literal["input", "updated", "output", "scalar"]

_ROLES: tuple[Role, ...] = ("input", "updated", "output", "scalar")
_TYPE_NAMES = {dtype: name for name, dtype in ELEMENT_TYPES.items()}
_RESERVED = ("stream", "workspace")


class Parameter(NamedTuple):
    """A tensor or scalar of a graph. An `updated` tensor is an input that a call also writes to."""

    name: str
    role: Role
    dtype: str
    shape: tuple[tuple[int, str | None], ...]  # each size is a factor, times a symbol if it has one
    default: float | None


def _read(kernel: Kernel, index: int) -> Parameter:
    read = kernel.parameter(index)
    return Parameter(
        read.name.decode(),
        _ROLES[read.role],
        _TYPE_NAMES[read.dtype.code, read.dtype.bits, read.dtype.lanes],
        tuple((e.factor, e.symbol.decode() if e.symbol else None) for e in read.shape[: read.ndim]),
        read.default_value if read.has_default else None,
    )


def _names(parameters: Sequence[Parameter]) -> str:
    return ", ".join(parameter.name for parameter in parameters)


def _scalar(parameter: Parameter, given: Any) -> float:
    value = parameter.default if given is None else given
    if value is None:
        raise InvalidArgumentError(
            f"scalar '{parameter.name}' has no default; pass it as {parameter.name}=..."
        )
    if not isinstance(value, numbers.Real):
        raise InvalidArgumentError(
            f"scalar '{parameter.name}' is of type {type(value).__name__}; pass a number"
        )
    return float(value)


class Signature:
    def __init__(self, kernel: Kernel) -> None:
        count = c.library.attnc_kernel_parameter_count(kernel.pointer)
        self.parameters = tuple(_read(kernel, index) for index in range(count))
        self.inputs = [p for p in self.parameters if p.role in ("input", "updated")]
        self.outputs = [p for p in self.parameters if p.role == "output"]
        self._scalars = [p for p in self.parameters if p.role == "scalar"]
        self._names = {parameter.name for parameter in self.parameters}
        for name in self._names.intersection(_RESERVED):
            raise InvalidGraphError(
                f"the graph has a parameter named '{name}', which is an option of every call; "
                "rename it"
            )

    def match(
        self, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[dict[str, Any], tuple[float, ...]]:
        """All the inputs and then the outputs that were given, by name; and all the scalars."""
        if len(positional) > len(self.inputs):
            raise InvalidArgumentError(
                f"got {len(positional)} arguments by position, but the graph's inputs are "
                f"{_names(self.inputs)}; pass outputs and scalars by name"
            )
        given = {p.name: array for p, array in zip(self.inputs, positional, strict=False)}
        for name, value in named.items():
            if name not in self._names:
                raise InvalidArgumentError(
                    f"the graph has no parameter '{name}'; it has {_names(self.parameters)}"
                )
            if name in given:
                raise InvalidArgumentError(f"'{name}' is given both by position and by name")
            given[name] = value
        if missing := [p for p in self.inputs if given.get(p.name) is None]:
            raise InvalidArgumentError(
                f"the call lacks {_names(missing)}; the graph's inputs are {_names(self.inputs)}"
            )
        tensors = self.inputs + self.outputs
        arrays = {p.name: given[p.name] for p in tensors if given.get(p.name) is not None}
        return arrays, tuple(_scalar(p, given.get(p.name)) for p in self._scalars)

    def output_shapes(self, input_shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Inputs that disagree with the graph give any shapes; the library then refuses them."""
        symbols: dict[str | None, int] = {None: 1}
        for parameter, shape in zip(self.inputs, input_shapes, strict=True):
            for (factor, symbol), size in zip(parameter.shape, shape, strict=False):
                if symbol not in symbols:
                    symbols[symbol] = size // factor
        return [
            tuple(factor * symbols.get(symbol, 0) for factor, symbol in output.shape)
            for output in self.outputs
        ]
