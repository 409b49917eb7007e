"""Formulas for one element of a tensor, and the state of the trace that makes them."""

import contextvars
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from attnc._errors import Error, UnsupportedError
from attnc._ir.rounding import to_bfloat16, to_float16, to_float32

Kind = Literal["bool", "int", "float"]
Scalar = bool | int | float
# The array library's own objects. Only a type's `itemsize` and `is_signed` are read here.
Array = Any
Device = Any
DType = Any

AXES = "bhrc"  # the names of the variables for batch, head, row and column

# Their arguments are the variable that they run over, then the formulas that use it.
REDUCTIONS = frozenset({"sum", "amax", "any", "logsumexp", "kth"})
BINDERS = REDUCTIONS | {"scores", "mix", "top"}
ROUNDINGS = {"torch.float16": "attn.round_f16", "torch.bfloat16": "attn.round_bf16"}


def _extremum(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: choose(a, b) if a == a and b == b else math.nan


# The ops that the host can compute.
HOST: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "div": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
    "min": _extremum(min),
    "max": _extremum(max),
    "abs": abs,
    "pow": math.pow,
    "to_float": float,
    "round_down": lambda a: math.floor(to_float32(a)),  # a float32 to an integer
    "torch.float16": to_float16,
    "torch.bfloat16": to_bfloat16,
    "torch.float32": to_float32,
    "select": lambda condition, a, b: a if condition else b,
}


class Place(NamedTuple):
    """An op in the user's code."""

    file: str
    line: int
    op: str


class Node:
    """Equal formulas of one trace are one object.

    The leaves are `const`, `symbol` (a size or a captured number) and `var` (an index, whose
    argument is its extent). `load` reads the source that `attr` numbers. `scores` is a product of
    queries and keys, and `mix` one of weights and values.
    """

    def __init__(self, op: str, kind: Kind, args: "tuple[Node, ...]", attr: Any) -> None:
        trace = current()
        self.op, self.kind, self.args, self.attr = op, kind, args, attr
        self.serial = len(trace.nodes)
        self.place = trace.place
        self.terms: dict[tuple[Node, ...], int] | None = None  # kept by `integers`
        self.free: frozenset[str] = frozenset().union(*(arg.free for arg in args))
        self.symbols: frozenset[int] = frozenset().union(*(arg.symbols for arg in args))
        # The host can compute it.
        self.uniform: bool = (op in HOST or op in ("const", "symbol")) and all(
            arg.uniform for arg in args
        )
        # It depends on a single score, not only on reductions of rows of them.
        self.per_score: bool = op == "scores" or (
            op not in BINDERS and any(arg.per_score for arg in args)
        )
        # It holds an index that may be beyond its table: see `uses`.
        self.has_checks: bool = op == "checked" or any(arg.has_checks for arg in args)
        if op == "var":
            self.free = frozenset({attr})
        elif op == "symbol":
            self.symbols = frozenset({attr})
        elif op in BINDERS:
            self.free -= args[0].free


class Symbol(NamedTuple):
    """A captured number, the size of an axis of a captured tensor, or a formula of others."""

    name: str
    slot: int = -1
    axis: int | None = None
    formula: Node | None = None
    is_stride: bool = False  # of the axis, in the place of its size


class Source(NamedTuple):
    """A tensor that the function reads: a captured one, or else `held`."""

    name: str
    slot: int
    shape: tuple[Node, ...]
    dtype: DType
    element: str  # the type in which the kernel reads it
    is_converted: bool  # to that type, in a copy
    held: Array | None = None
    is_seed: bool = False  # each call draws another in the place of `held`
    is_low_part: bool = False  # it is what rounding the float64 tensor to float32 takes away
    twin_of: int | None = None  # it is that source, detached
    compute: Any = None  # a function or a program, which gives it from a call's slots


class Site(NamedTuple):
    """An op that indexes an axis by a tensor, or that has some other operand to check."""

    number: int
    place: Place
    size: Node
    what: str  # the axis in words, or else all that is wrong
    remedy: str | None = None  # only where the operand is no index


class Trace:
    """All that one run of the function has made and assumed."""

    def __init__(
        self, device: Device, place: Place, untraced: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._untraced = untraced  # under which the real objects can be read
        self.device = device
        self.place = place
        self.nodes: dict[tuple[object, ...], Node] = {}
        self.slots: list[Any] = []  # the captured objects, as they are in this call
        self.symbols: list[Symbol] = []
        self.sources: list[Source] = []
        self.sizes: set[int] = set()  # the symbols that are never negative
        self.bindings: dict[int, Node] = {}  # symbols that turned out to equal a formula
        self.facts: set[Node] = set()  # formulas that are not negative
        self.guards: dict[Node, bool] = {}  # what a later call must satisfy
        self.bounds: dict[Node, tuple[int, int]] = {}
        self.extremes: dict[tuple[Node, bool], Node | None] = {}
        self.sites = 0  # how many there are
        self.checks: dict[int, Site] = {}  # the sites that are left to the device
        self.halves: dict[Node, DType] = {}  # formulas of 16-bit tensors that were widened
        self.rounded: set[Node] = set()  # formulas of narrower floats that became float64
        self.reusable = True
        self.refused: str | None = None  # the first refusal, which the function may have caught
        self.deterministic = False  # a nested call asked for it
        self.alters_gradients: str | None = None  # by what; the graph holds only the values
        self.records = False  # autograd is on where the call starts
        self.needs_gradient: Callable[[int], bool] = lambda _: False  # of a source; it is a guard
        self.scatters: list[Any] = []  # of numbers at lists of indices
        self.twins: dict[int, int] = {}  # each source's detached one
        self.frozen: dict[Node, Node] = {}  # and each formula's
        self.products: list[Any] = []  # the tensors that matmuls gave
        self.rankings: list[Any] = []  # of each `topk`
        self.revision = 0  # formulas of an earlier one read products that are now stored

    def example(self, node: Node) -> Any:
        with self._untraced():
            return evaluate(node, self.symbols, self.slots)


active: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")
current = active.get


def intern(op: str, kind: Kind, args: Sequence[Node] = (), attr: Any = None) -> Node:
    nodes = current().nodes
    key = op, kind, tuple(args), repr(attr)
    if key not in nodes:
        nodes[key] = Node(op, kind, tuple(args), attr)
    return nodes[key]


def const(value: Scalar) -> Node:
    kind: Kind = "bool" if type(value) is bool else "int" if type(value) is int else "float"
    return intern("const", kind, attr=value)


def variable(extent: Node, name: str | None = None) -> Node:
    return intern("var", "int", [extent], name or f"v{len(current().nodes)}")


def new_symbol(symbol: Symbol, kind: Kind) -> Node:
    symbols = current().symbols
    symbols.append(symbol)
    return intern("symbol", kind, attr=len(symbols) - 1)


def evaluate(node: Node, symbols: Sequence[Symbol], slots: Sequence[Any]) -> Any:
    """The value of a uniform formula, for these captured objects."""
    if node.op == "const":
        return node.attr
    if node.op != "symbol":
        return HOST[node.op](*(evaluate(arg, symbols, slots) for arg in node.args))
    _, slot, axis, formula, is_stride = symbols[node.attr]
    if formula is not None:
        return evaluate(formula, symbols, slots)
    if axis is not None:
        return slots[slot].stride(axis) if is_stride else slots[slot].shape[axis]
    return int(slots[slot]) if node.kind == "int" else float(slots[slot])


def walk(root: Node, enter: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Each node once, parents first. The arguments of a node that fails `enter` are left out."""
    seen, stack = set(), [root]
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if node.op != "var" and enter(node):
                stack.extend(reversed(node.args))


def refusal(reason: str, node: Node | None = None, kind: type[Error] = UnsupportedError) -> Error:
    """An error at the user's line that made `node`, or else at the one that is running."""
    place = node.place if node else current().place
    message = f"{place.file}:{place.line}: {place.op}: {reason}"
    if kind is UnsupportedError and (trace := current(None)):
        trace.refused = trace.refused or message
    return kind(message)
