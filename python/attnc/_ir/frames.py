"""The four axes of a tensor in the graph, and the views of sources that run along them."""

from typing import NamedTuple

from attnc._ir import integers, sizes
from attnc._ir.algebra import apply, resolve
from attnc._ir.graph import View
from attnc._ir.integers import flat_index
from attnc._ir.nodes import AXES, Node, Source, Symbol, const, current, new_symbol, variable, walk

BATCH, HEAD, ROW, COLUMN = range(4)
MAX_WIDTH = 1024


class Frame(NamedTuple):
    """Formulas in a frame use the variables of `AXES`."""

    extents: tuple[Node, ...]
    dims: tuple[str, ...]
    keys: bool = False  # the columns are keys
    is_partial: bool = False  # the columns are a part of a row

    def var(self, axis: int) -> Node:
        return variable(self.extents[axis], AXES[axis])

    def along(self, axis: int, extent: Node, dim: str) -> "Frame":
        extents, dims = list(self.extents), list(self.dims)
        extents[axis], dims[axis] = extent, dim
        return self._replace(extents=tuple(extents), dims=tuple(dims))

    def with_width(self, width: int, is_partial: bool = False) -> "Frame":
        return self.along(COLUMN, const(width), str(width))._replace(
            keys=False, is_partial=is_partial
        )

    def dims_of(self, axes: frozenset[str]) -> tuple[str, ...]:
        """The others broadcast."""
        return tuple(dim if x in axes else "1" for x, dim in zip(AXES, self.dims, strict=True))


def _merges_with_next(source: Source, axis: int, index: list[Node]) -> bool:
    """Whether a reshape has cut one index in two, for axes that one stride steps over."""
    if source.held is not None or source.is_converted or axis + 1 == len(index):
        return False
    if not any(node.op == "mod" for node in walk(index[axis + 1])):
        return False
    outer, inner = (
        new_symbol(Symbol("stride", source.slot, n, is_stride=True), "int")
        for n in (axis, axis + 1)
    )
    return sizes.decide(apply("eq", outer, integers.mul(inner, source.shape[axis + 1])))


def view_of(load: Node, frame: Frame, axes: frozenset[str]) -> View | None:
    """The strided view that a load reads along these axes, if it is one and is within bounds."""
    source = current().sources[load.attr]
    shape, index = [resolve(size) for size in source.shape], list(load.args)
    if not all(i is const(0) or integers.is_below(i, n) for i, n in zip(index, shape, strict=True)):
        return None
    forms = []
    for axis in range(len(index)):
        form = integers.linear(index[axis])
        if form is None and _merges_with_next(source, axis, index):
            index[axis + 1] = flat_index(index[axis : axis + 2], shape[axis : axis + 2])
            form = {}, const(0)
        if form is None:
            return None
        forms.append(form)
    return View(
        load.attr,
        tuple(e if x in axes else const(1) for x, e in zip(AXES, frame.extents, strict=True)),
        tuple(tuple(slopes.get(x, const(0)) for slopes, _ in forms) for x in AXES),
        tuple(start for _, start in forms),
    )


def whole_rows(view: View) -> tuple[View, int, int] | None:
    """The view of whole rows of which `view` is a slice, and the slice's start and step."""
    moving = [n for n, step in enumerate(view.steps[COLUMN]) if step is not const(0)]
    if len(moving) != 1:
        return None
    axis = moving[0]
    size = resolve(current().sources[view.source].shape[axis])
    others = [steps[axis] for steps in view.steps[:COLUMN] if steps[axis] is not const(0)]
    start, step, count = view.start[axis], view.steps[COLUMN][axis], view.shape[COLUMN]
    if any(node.op != "const" for node in (step, *(others or [size]))) or step.attr < 1:
        return None
    width = min(abs(node.attr) for node in others or [size])
    first = integers.mod(start, width)
    if (
        first.op != "const"
        or width > MAX_WIDTH
        or first.attr + step.attr * (count.attr - 1) >= width
    ):
        return None
    if any(integers.mod(node, width) is not const(0) for node in (size, *others)):
        return None
    unit = tuple(const(int(n == axis)) for n in range(len(view.start)))
    origin = tuple(integers.sub(s, first) if n == axis else s for n, s in enumerate(view.start))
    whole = View(view.source, (*view.shape[:3], const(width)), (*view.steps[:3], unit), origin)
    return whole, first.attr, step.attr
