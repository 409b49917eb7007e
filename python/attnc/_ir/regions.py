"""Writes a pointwise formula as the scalar ops of a region."""

from collections.abc import Callable
from typing import NamedTuple

from attnc._ir import sizes
from attnc._ir.algebra import apply, resolve
from attnc._ir.graph import Graph, Tensor, fixed, float_literal
from attnc._ir.nodes import AXES, ROUNDINGS, Node, Place, const, current, refusal
from attnc._ir.ranges import INT32, INT64, MAX_SIZE, Range, range_of, within

_FLOAT_OPS = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg")},
    **{name: f"math.{name}f" for name in ("abs", "pow")},
    "quotient": "arith.divf",
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "fmin": "arith.minnumf",
}
_INTEGER_OPS = {
    **{name: f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{name: f"arith.{name}si" for name in ("floordiv", "min", "max", "shr")},
    "mod": "attn.remainder",
    "abs": "math.absi",
}
_PREDICATES = {"lt": ("slt", "olt"), "le": ("sle", "ole"), "eq": ("eq", "oeq"), "ne": ("ne", "une")}
_LARGEST_SCALAR = 2**28  # leaves room for a few sums in 32 bits
_POSITIVE = 2.0**-126, 2.0**127


class Operand(NamedTuple):
    name: str
    type: str
    range: Range = (0, 1)


def _element_of(tensor: Tensor, name: str) -> Operand:
    kind = tensor.element if tensor.element[0] == "i" else "f32"
    return Operand(name, kind, {"i32": INT32, "i64": INT64}.get(kind, (0, 1)))


class Region:
    """`outside` gives the tensor that holds a node, or a formula to use in its place, or None."""

    def __init__(self, graph: Graph, outside: Callable[[Node], Tensor | Node | None]) -> None:
        self._graph, self._outside = graph, outside
        self._values: dict[Node, Operand] = {}
        self._ops: dict[str, str] = {}
        self._lines: list[tuple[str, Place | None]] = []
        self._place: Place | None = None
        self._stem = "x"
        self.inputs: dict[Tensor, Operand] = {}

    def write(self, node: Node, kind: str | None = None) -> list[tuple[str, Place | None]]:
        """An integer may be given as `kind`."""
        result = self._value(node)
        result = self._as(result, kind or result.type)
        arguments = ", ".join(f"{x.name}: {x.type}" for x in self.inputs.values())
        label = [(f"^bb0({arguments}):", None)] if arguments else []
        return [*label, *self._lines, (f"  attn.yield {result.name} : {result.type}", None)]

    def write_place(self, *place: Node) -> list[tuple[str, Place | None]]:
        """The region of a gather."""
        self._ops |= {f"attn.index {n}": f"%{self._stem}{n}" for n in range(3)}
        arguments = ", ".join(f"{name}: i32" for name in self._ops.values())
        names = ", ".join(self._index(self._value(x), lowest=-1).name for x in place)
        return [(f"^bb0({arguments}):", None), *self._lines, (f"  attn.place {names}", None)]

    def write_in_graph(self, node: Node) -> str:
        """Writes a uniform integer outside any region, and gives its name."""
        self._stem = self._graph.unique("rank") + "."
        name = self._index(self._value(node)).name
        self._graph.lines += [(line.strip(), place) for line, place in self._lines]
        return name

    def _fresh(self) -> str:
        return f"%{self._stem}{len(self._ops) + len(self.inputs)}"

    def _op(self, text: str, kind: str, values: Range = (0, 1)) -> Operand:
        if text not in self._ops:
            self._ops[text] = self._fresh()
            self._lines.append((f"  {self._ops[text]} = {text}", self._place))
        return Operand(self._ops[text], kind, values)

    def _constant(self, value: int, kind: str) -> Operand:
        return self._op(f"arith.constant {value} : {kind}", kind, (value, value))

    def _as(self, x: Operand, kind: str) -> Operand:
        if x.type == kind:
            return x
        name = "extsi" if kind == "i64" else "trunci"
        values = x.range if kind == "i64" or within(x.range, INT32) else INT32
        return self._op(f"arith.{name} {x.name} : {x.type} to {kind}", kind, values)

    def _integer(self, op: str, *operands: Operand) -> Operand:
        """In 32 bits wherever that is sure to give the same result."""
        values = range_of(op, [x.range for x in operands])
        fits_i32 = all(within(r, INT32) for r in (values, *(x.range for x in operands)))
        if op in ("shl", "shr"):
            fits_i32 = fits_i32 and operands[1].range[1] < 32
        kind = "i32" if fits_i32 else "i64"
        names = ", ".join(self._as(x, kind).name for x in operands)
        return self._op(f"{_INTEGER_OPS[op]} {names} : {kind}", kind, values)

    def _alike(self, a: Operand, b: Operand) -> tuple[Operand, Operand]:
        if a.type in ("f32", "i1"):
            return a, b
        kind = "i32" if within(a.range, INT32) and within(b.range, INT32) else "i64"
        return self._as(a, kind), self._as(b, kind)

    def _index(self, x: Operand, lowest: int = 0) -> Operand:
        if not within(x.range, INT32):
            x = self._integer("max", x, self._constant(lowest, "i64"))
            x = self._integer("min", x, self._constant(MAX_SIZE, "i64"))
        return self._as(x, "i32")

    def _value(self, node: Node) -> Operand:
        if node not in self._values:
            outer, self._place = self._place, node.place
            self._values[node] = self._compute(node)
            self._place = outer
        return self._values[node]

    def _uniform(self, node: Node, positive: bool = False) -> Operand | None:
        """A size, or a scalar that the host computes. None if it is to be computed from sizes."""
        limits = (resolve(site.size) for site in current().checks.values())
        if self._graph.exact and node.op == "symbol" and node in limits:
            self._graph.dim(node, "T")  # a saved graph checks against the table that it is given
        for name, extent in self._graph.symbols.items():
            if extent is node:
                return self._op(f'attn.dim "{name}"', "i32", (0, MAX_SIZE))
        named = {size.attr for size in self._graph.symbols.values() if size.op == "symbol"}
        if not named.isdisjoint(node.symbols) or node.kind == "bool":
            return None
        if self._graph.exact and node.op != "symbol":
            return None  # whoever runs a saved graph sets each number once
        if node.kind == "float":
            low, high = (const(limit) for limit in _POSITIVE)
            test = apply("and", apply("le", low, node), apply("le", node, high))
            return Operand(self._graph.scalar(node, positive and sizes.decide(test)), "f32")
        if not sizes.decide(apply("le", apply("abs", node), const(_LARGEST_SCALAR))):
            fixed(node)
        return Operand(self._graph.scalar(node, False), "i32", (-_LARGEST_SCALAR, _LARGEST_SCALAR))

    def _leaf(self, node: Node) -> Operand | None:
        if node.op == "const" and node.kind == "int":
            value = (node.attr - INT64[0]) % 2**64 + INT64[0]
            return self._constant(value, "i32" if within((value, value), INT32) else "i64")
        if node.op == "const" and node.kind == "bool":
            return self._op(f"arith.constant {str(node.attr).lower()}", "i1")
        if node.op == "const":
            return self._op(f"arith.constant {float_literal(node.attr)} : f32", "f32")
        if node.op == "var":
            last = node.args[0].attr - 1 if node.args[0].op == "const" else MAX_SIZE
            return self._op(f"attn.index {AXES.index(node.attr)}", "i32", (0, last))
        if node.uniform:
            return self._uniform(node)
        found = self._outside(node)
        if isinstance(found, Tensor):
            if found not in self.inputs:
                self.inputs[found] = _element_of(found, self._fresh())
            return self.inputs[found]
        return None if found is None else self._value(found)

    def _lookup(self, node: Node) -> Operand:
        """A `load` reads a source, and a `read` a tensor that the graph computes."""
        table = node.attr
        if node.op == "load":
            shape = [resolve(size) for size in current().sources[node.attr].shape]
            if len(shape) > 6:
                raise refusal("a table may have at most 6 dimensions", node)
            table = self._graph.table(node.attr, shape)
        names = ", ".join(self._index(self._value(x)).name for x in node.args or [const(0)])
        _, kind, values = _element_of(table, "")
        return self._op(f"attn.lookup {table.name}[{names}] : {table.type}", kind, values)

    def _wrap(self, node: Node) -> Operand:
        low, high = node.attr
        x = self._value(node.args[0])
        if (within(x.range, node.attr) and within(node.attr, INT32)) or node.attr == INT32:
            return self._as(x, "i32")
        start = self._constant(low, "i32")
        mask = self._constant(high - low, "i32" if high <= INT32[1] else "i64")
        return self._integer(
            "add", self._integer("and", self._integer("sub", x, start), mask), start
        )

    def _compute(self, node: Node) -> Operand:
        if leaf := self._leaf(node):
            return leaf
        op, args = node.op, node.args
        if op in ("load", "read", "wrap"):
            return self._wrap(node) if op == "wrap" else self._lookup(node)
        if op == "torch.float32":  # a number that the host rounds, in a graph that is saved
            fixed(node)
        if op == "round_down":
            whole = self._value(apply("to_int", apply("floor", args[0])))
            return self._as(whole._replace(range=(-_LARGEST_SCALAR, _LARGEST_SCALAR)), "i32")
        if op in ("floordiv", "mod") and args[1].uniform:
            named = {s for size in self._graph.symbols.values() for s in size.symbols}
            if named.isdisjoint(args[1].symbols) and fixed(args[1]) == 0:
                raise refusal("divides an integer by zero", node)
        if op == "mul" and node.kind == "float" and node.per_score:
            scales = any(
                x.op in ("scores", "select", "add", "nan_if") for x in args
            )  # maybe after a mask
            for arg in args:
                if scales and arg.uniform and arg.op != "const":
                    self._uniform(arg, positive=True)
        if op == "nan_if":
            self._value(args[1])  # declares the table, whose size the condition can then name
        operands = [self._value(arg) for arg in args]
        names = ", ".join(x.name for x in operands)
        first = operands[0]
        if op in _PREDICATES:
            a, b = self._alike(*operands)
            name, predicate = ("cmpf", 1) if a.type == "f32" else ("cmpi", 0)
            test = _PREDICATES[op][predicate]
            return self._op(f"arith.{name} {test}, {a.name}, {b.name} : {a.type}", "i1")
        if op == "select":
            a, b = self._alike(*operands[1:])
            text = f"arith.select {first.name}, {a.name}, {b.name} : {a.type}"
            return self._op(text, a.type, range_of(op, [a.range, b.range]))
        if op == "random":
            key, counter = self._as(first, "i32"), self._as(operands[1], "i32")
            return self._op(f"attn.random {key.name}, {counter.name}", "i32", (0, INT32[1]))
        if op in ("nan_if", "detach"):
            return self._op(f"attn.{op} {names}", "f32")
        if op in ROUNDINGS:
            return self._op(f"{ROUNDINGS[op]} {names}", "f32")
        if op == "to_float":
            return self._op(f"arith.sitofp {names} : {first.type} to f32", "f32")
        if op == "to_int":
            return self._op(f"arith.fptosi {names} : f32 to i64", "i64", INT64)
        if node.kind == "float":
            return self._op(f"{_FLOAT_OPS.get(op, f'math.{op}')} {names} : f32", "f32")
        if node.kind == "bool":
            return self._op(f"{_INTEGER_OPS[op]} {names} : i1", "i1")
        return self._integer(op, *operands)
