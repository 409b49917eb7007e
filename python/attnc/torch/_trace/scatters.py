"""Turns lists of keys that are scattered into a mask into gathers of those keys."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from attnc._errors import UnsupportedError
from attnc._ir import integers, listed, proofs, sizes, uses
from attnc._ir.algebra import apply, at_place, negation, resolve, substitute
from attnc._ir.frames import ROW
from attnc._ir.nodes import Node, Source, const, current, evaluate, refusal, walk
from attnc.torch._trace import recipes
from attnc.torch._trace.ops.lookups import MAX_SCATTERED, Scatter
from attnc.torch._trace.roles import arrange, element_of, index_of
from attnc.torch._trace.stored_tops import Earlier
from attnc.torch._trace.values import Index, Value, load_from

# A gather for one query of one head fills one row of a tile, where a mask fills about so many.
_TILE_ROWS = 64
_MOST = torch.iinfo(torch.int32).max


def _distinct(lists: torch.Tensor, size: int) -> torch.Tensor:
    """Each list's places once, in order, then -1. One with a bad index starts with such a one."""
    ordered = lists.clamp(-_MOST, _MOST).int().sort().values
    ranks = (ordered.diff(prepend=ordered[..., :1]) != 0).cumsum(-1)
    result = torch.full_like(ordered, -1).scatter_(-1, ranks, ordered)
    result[..., 0] = torch.where(ordered[..., -1] >= size, ordered[..., -1], ordered[..., 0])
    return result.contiguous()


def _is_short(count: Node) -> bool:
    return sizes.at_most(count, const(MAX_SCATTERED))


class _Lists:
    """Those of one scatter. A place that a list names twice counts once, as under the mask."""

    def __init__(self, scatter: Scatter, exact: bool) -> None:
        self._scatter, self._axis = scatter, scatter.axis
        self.count = scatter.lists.shape[scatter.axis]
        # A saved graph reads the lists as they are given, if it can compare their entries.
        self._table = None if exact and _is_short(self.count) else self._sorted()

    def _sorted(self) -> int:
        """The source that PyTorch computes before each call, with the lists' axis last."""
        trace, lists, axis = current(), self._scatter.lists, self._axis
        given, size, symbols = recipes.computing(lists), self._scatter.size, trace.symbols

        def compute(slots: recipes.Slots) -> torch.Tensor:
            return _distinct(given(slots).movedim(axis, -1), evaluate(size, symbols, slots))

        shape = (*lists.shape[:axis], *lists.shape[axis + 1 :], self.count)
        trace.sources.append(
            Source("distinct", 0, shape, torch.int32, "i32", True, compute=compute)
        )
        return len(trace.sources) - 1

    def _placed(self, index: Sequence[Node], n: Node) -> Index:
        return (*index[: self._axis], n, *index[self._axis :])

    def _read(self, index: Sequence[Node], n: Node) -> Node:
        if self._table is None:
            return self._scatter.lists.at(self._placed(index, n))
        return load_from(self._table, "int", (*index, n))

    def _each(self, index: Sequence[Node]) -> list[Node]:
        return [self._read(index, const(n)) for n in range(sizes.specialize(self.count))]

    def entry(self, index: Sequence[Node], n: Node) -> tuple[Node, Node]:
        entry = self._read(index, n)
        if self._table is not None:
            return entry, apply("le", const(0), entry)
        repeats = (
            proofs.both(apply("lt", const(m), n), apply("eq", other, entry))
            for m, other in enumerate(self._each(index)[:-1])
        )
        return entry, negation(proofs.either(*repeats))

    def checked(self, index: Sequence[Node], result: Node) -> Node:
        size = resolve(self._scatter.size)
        if proofs.never(proofs.outside(self._scatter.lists.anywhere(), const(0), size)):
            return result
        entries = self._each(index) if self._table is None else [self._read(index, const(0))]
        beyond = proofs.either(*(proofs.outside(x, const(0), size) for x in entries))
        return uses.checked(result, beyond, entries[0], self._scatter.site)

    def as_mask(self, index: Sequence[Node], place: Node) -> Node:
        return self._scatter.mask.at(self._placed(index, place))


def _can_be_listed(scatter: Scatter) -> bool:
    """Lists that follow from positions alone leave a mask whose tiles are skipped as they are."""
    lists = scatter.lists
    if not sizes.at_most(const(1), lists.shape[scatter.axis]):
        return False
    entry = lists.anywhere()
    ops = {x.op for x in walk(entry)}
    is_data = "load" in ops or not _is_short(lists.shape[scatter.axis])
    sources = [current().sources[x.attr] for x in walk(entry) if x.op == "load"]
    is_ranked = "scores" in ops or any(isinstance(x.compute, Earlier) for x in sources)
    return is_data and not is_ranked and not entry.has_checks


def _mark(number: int, scatter: Scatter) -> Value:
    def element(at: Index) -> Node:
        return listed.listed(
            number, at[scatter.axis], (*at[: scatter.axis], *at[scatter.axis + 1 :])
        )

    return Value(scatter.mask.shape, torch.bool, element)


def _marked(results: Sequence[Value], scatters: Sequence[Scatter]) -> list[Node]:
    """The results' elements, with a `listed` node for each element of these scatters."""
    for number, scatter in enumerate(scatters):
        scatter.hits.stored = _mark(number, scatter)
    current().revision += 1
    try:
        return list(map(element_of, results))
    finally:
        for scatter in scatters:
            scatter.hits.stored = None
        current().revision += 1


def _with_element(value: Value, element: Node) -> Value:
    own = index_of(value)

    def formula(index: Index) -> Node:
        pairs = zip(own, index, strict=True)
        return substitute(element, {var.attr: at for var, at in pairs if var.op == "var"})

    new = Value(value.shape, value.dtype, formula)
    new.place, new.order = value.place, value.order
    return new


def _pays(choice: listed.Choice, heads_share: Callable[[], bool]) -> bool:
    """A short list of blocks is also a cheap mask, whose tiles hold many queries."""
    if choice.block is const(1) or not _is_short(choice.entries):
        return True
    alone = integers.product([choice.entries, choice.block, const(_TILE_ROWS)])
    return choice.by_query and (heads_share() or sizes.at_most(alone, choice.keys))


def as_gathers(results: Sequence[Value], exact: bool) -> list[Value] | None:
    """The same results from the listed keys alone, if those are all that count."""
    scatters: list[Scatter] = list(filter(_can_be_listed, current().scatters))
    if not scatters:
        return None
    try:
        each = [_Lists(scatter, exact) for scatter in scatters]
        rewriting = listed.Rewriting(each)
        elements = list(map(rewriting, _marked(results, scatters)))
    except (listed.NotListedError, recipes.UnknownError):
        return None
    values = list(map(_with_element, results, elements))

    @functools.cache
    def heads_share() -> bool:
        return arrange(values[0]).extents[ROW] is not const(1)

    return values if all(_pays(x, heads_share) for x in rewriting.choices) else None


@contextlib.contextmanager
def as_masks() -> Iterator[None]:
    """Says why a long list, which no gather has taken, is refused."""
    try:
        yield
    except UnsupportedError as error:
        for lists, axis, _, site, _, _ in current().scatters:
            count = sizes.example(lists.shape[axis])
            with at_place(site.place):
                if count > MAX_SCATTERED and str(error).startswith(
                    "{}:{}: {}:".format(*site.place)
                ):
                    raise refusal(
                        f"these lists have {count} entries, and a mask takes {MAX_SCATTERED}; hide "
                        "every key that they don't name by minus infinity, so that the keys can "
                        "be gathered, or scatter outside the function"
                    ) from error
        raise
