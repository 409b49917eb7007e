"""The text of a stage 1 graph, and where each of its inputs comes from."""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from attnc._ir import integers, sizes
from attnc._ir.nodes import Node, Place, const, current
from attnc._ir.rounding import to_float32


class Stale(Exception):
    """A symbol has become a constant, so the graph must be written again."""


def fixed(node: Node) -> int:
    """The value of a formula that must be compiled in."""
    if node.op != "const":
        sizes.specialize(node)
        raise Stale
    return int(node.attr)


class Tensor(NamedTuple):
    """A value of the graph."""

    name: str
    dims: tuple[str, ...]
    element: str

    @property
    def type(self) -> str:
        return f"[{', '.join(self.dims)}] {self.element}"


class View(NamedTuple):
    """Element n of the view is at index `start + n @ steps` of its source."""

    source: int
    shape: tuple[Node, ...]
    steps: tuple[tuple[Node, ...], ...]
    start: tuple[Node, ...]


class Scalar(NamedTuple):
    name: str
    positive: bool


def float_literal(value: float) -> str:
    single = to_float32(value)
    if single - single != 0:
        return f"0x{struct.unpack('I', struct.pack('f', single))[0]:08X}"
    digits, mark, exponent = f"{single:.9g}".partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{mark}{exponent}"


class Graph:
    def __init__(self, exact: bool) -> None:
        self.exact = exact  # it is to be saved, and so has the trace's guards as conditions
        self.views: dict[tuple[View, tuple[str, ...]], Tensor] = {}
        self.scalars: dict[Node, Scalar] = {}
        self.symbols: dict[str, Node] = {}
        self.lengths: list[str] = []
        self.lines: list[tuple[str, Place | None]] = []
        # For each: whether it gives scores, and the sizes whose product counts its terms.
        self.matmuls: dict[Tensor, tuple[bool, tuple[Node, ...]]] = {}
        # The batch, heads and queries of each attention whose keys or values are chosen.
        self.listing: set[tuple[str, ...]] = set()
        self.multiplies_floats = False  # as float32
        self._names = {"out", "lse"}
        self._ops: dict[tuple[str, ...], Tensor] = {}

    def unique(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", wanted).lstrip("_0123456789") or "input"
        name, count = stem, 1
        while name in self._names or re.fullmatch(r"(out|[tx])\d+", name):
            count += 1
            name = f"{stem}_{count}"
        self._names.add(name)
        return name

    def _symbol(self, extent: Node, letter: str) -> str:
        for name, known in self.symbols.items():
            if known is extent and (extent.op != "const" or name[0] == letter):
                return name
        count = sum(name[0] == letter for name in self.symbols)
        name = f"{letter}{count + 1 if count else ''}"
        self.symbols[name] = extent
        return name

    def dim(self, extent: Node, letter: str) -> str:
        """A size as a type has it. Heads keep their factor, so that groups of them line up."""
        if extent.op == "const" and extent.attr > 0:
            return str(extent.attr)
        factor = integers.common_factor(extent) if letter == "H" and extent is not const(0) else 1
        name = self._symbol(integers.floordiv(extent, factor), letter)
        return name if factor == 1 else f"{factor}*{name}"

    def length(self, extent: Node, letter: str) -> str:
        """The number of queries or keys, which stays out of the kernel even if it is known."""
        if self.exact and extent.op == "const" and extent.attr > 0:
            return str(extent.attr)
        name = self._symbol(extent, letter)
        if name not in self.lengths:
            self.lengths.append(name)
        return name

    def input(self, view: View, dims: Sequence[str]) -> Tensor:
        key = view, tuple(dims)
        if key not in self.views:
            source = current().sources[view.source]
            name = "%" + self.unique(source.name)
            self.views[key] = Tensor(name, key[1], source.element)
        return self.views[key]

    def table(self, source: int, shape: Sequence[Node]) -> Tensor:
        """A whole source, to be read by attn.lookup."""
        axes = range(len(shape))
        steps = tuple(tuple(const(int(m == n)) for m in axes) for n in axes) or ((),)
        view = View(source, tuple(shape) or (const(1),), steps, (const(0),) * len(shape))
        return self.input(view, [self.dim(size, "T") for size in view.shape])

    def scalar(self, node: Node, positive: bool) -> str:
        if node not in self.scalars:
            name = "%" + self.unique(current().symbols[min(node.symbols)].name)
            self.scalars[node] = Scalar(name, positive)
        elif positive:
            self.scalars[node] = self.scalars[node]._replace(positive=True)
        return self.scalars[node].name

    def op(
        self,
        text: str,
        dims: Sequence[str],
        element: str,
        node: Node,
        region: Sequence[tuple[str, Place | None]] = (),
    ) -> Tensor:
        """Adds an op, unless there is one just like it."""
        key = text, *(line for line, _ in region)
        if key not in self._ops:
            result = self._ops[key] = Tensor(f"%t{len(self._ops)}", tuple(dims), element)
            if region:
                self.lines += [(f"{result.name} = {text} {{", None), *region, ("}", node.place)]
            else:
                self.lines.append((f"{result.name} = {text}", node.place))
        return self._ops[key]

    def declare_loose_symbols(self) -> None:
        """A symbol takes its value from an input, so one that none has gets an input of its own."""
        used = {dim.rpartition("*")[2] for tensor in self.views.values() for dim in tensor.dims}
        for name, extent in self.symbols.items():
            if name not in used:
                source = next(iter(self.views))[0].source
                origin = (const(0),) * len(current().sources[source].shape)
                self.input(View(source, (extent,), (origin,), origin), [name])
