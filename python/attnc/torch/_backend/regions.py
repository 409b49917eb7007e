"""Finds the nodes that hold one attention's scores, and those around them that may join."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Node

from attnc.torch._backend import nodes
from attnc.torch._backend.memory import Memory
from attnc.torch._backend.nodes import count_of, name_of, operands_of, value_of
from attnc.torch._compile.examples import hint

_PROJECTIONS = {"linear", "conv1d", "conv2d", "conv3d", "addmm", "mm", "embedding"}


@dataclass
class Region:
    """`scores` have an element for each query and key, and `ends` reduce them."""

    seeds: list[Node]
    scores: set[Node] = field(default_factory=set)
    ends: set[Node] = field(default_factory=set)

    @property
    def is_attention(self) -> bool:
        """As a reader would say, whether or not it fuses. A mere chain of products isn't."""
        names = {name_of(x) for x in self.scores | self.ends}
        names |= {name_of(x) for end in self.ends for x in nodes.nodes_within(end)}
        if nodes.SDPA in names:
            return True
        # A product with one matrix is more often a classifier's, or a loss's.
        has_batches = all(value_of(x).ndim > 2 for x in nodes.factors_of(self.seeds[0]))
        if "softmax" in names:
            return has_batches or self.meets_values
        plain = nodes.PRODUCTS | nodes.VIEWS | nodes.CASTS | {"div", "truediv", "size"}
        return has_batches and self.meets_values and not names <= plain

    @property
    def meets_values(self) -> bool:
        return any(name_of(x) == nodes.SDPA or nodes.multiplies_activations(x) for x in self.ends)


def _closure(first: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(first)
    pending = list(found)
    while pending:
        new = set(following(pending.pop())) - found
        found |= new
        pending += new
    return found


def _multiplies(node: Node) -> bool:
    return name_of(node) in nodes.PRODUCTS | _PROJECTIONS | {nodes.SDPA}


def is_seed(node: Node) -> bool:
    return name_of(node) == nodes.SDPA or nodes.multiplies_activations(node)


def after(seed: Node) -> set[Node]:
    return _closure([seed], lambda node: node.users)


def region_of(seed: Node) -> Region:
    """All that follows from the product, and from others of its size whose scores join them."""
    region, count = Region([seed]), count_of(seed)
    if name_of(seed) == nodes.SDPA:
        region.ends.add(seed)
        return region

    def mixes_heads(node: Node) -> bool:
        weights = value_of(operands_of(node)[1]) if name_of(node) in ("linear", "conv2d") else None
        return weights is not None and hint(weights.shape[1]) == hint(value_of(seed).shape[1])

    def is_some_heads(node: Node) -> bool:
        shapes = [[*map(hint, x.shape[-2:])] for y in (seed, node) for x in nodes.tensors_of(y)]
        return len(shapes) > 1 and 1 not in shapes[0] and all(x == shapes[0] for x in shapes)

    def holds_scores(node: Node) -> bool:
        if (count_of(node) < count and not is_some_heads(node)) or nodes.is_opaque(node):
            return False
        return not _multiplies(node) or (value_of(seed).ndim == 4 and mixes_heads(node))

    def neighbours(node: Node) -> list[Node]:
        return [x for x in node.users if holds_scores(x)]

    def sources(node: Node) -> list[Node]:
        return [x for x in operands_of(node) if count_of(x) >= count] if holds_scores(node) else []

    region.scores = _closure([seed], neighbours)
    joined = _closure(region.scores, sources) - region.scores
    region.seeds += [x for x in joined if nodes.multiplies_activations(x)]
    region.scores = _closure(region.seeds, neighbours)
    region.ends = {user for x in region.scores for user in x.users} - region.scores
    return region


def core_of(region: Region, memory: Memory) -> set[Node]:
    """With all that lies between its nodes, as a row's maximum does."""
    members = region.scores | region.ends
    last = max(map(memory.order.__getitem__, members))
    after = _closure(members, lambda x: (y for y in x.users if memory.order[y] <= last))
    return members | _closure(members, lambda x: after.intersection(x.all_input_nodes))


def statistic_of(end: Node, region: Region, memory: Memory) -> tuple[set[Node], set[Node]] | None:
    """The nodes that give one end, and those that serve it alone, unless the attention needs it."""
    core, moved = core_of(region, memory), with_layouts_after({end}, memory)
    if is_seed(end) or nodes.is_opaque(end) or any(core.intersection(x.users) for x in moved):
        return None
    writers = (x for x in core if x in memory.writes and memory.order[x] < memory.order[end])
    members = _closure([*moved, *writers], lambda x: core.intersection(x.all_input_nodes))
    return (members, moved) if all(map(nodes.is_repeatable, members)) else None


def with_layouts_after(core: set[Node], memory: Memory) -> set[Node]:
    """The kernel then writes the layout that is read next, and divides by a late row sum."""
    members = set(core)
    for node in memory.nodes[min(map(memory.order.__getitem__, core)) :]:
        operands, value = operands_of(node), value_of(node)
        if (
            name_of(node) in nodes.VIEWS | nodes.CASTS | nodes.SCALINGS | {"add", "clamp", "detach"}
            and isinstance(value, Tensor)
            and value.is_floating_point()
            and operands
            and all(x in members and set(x.users) <= {node, *members} for x in operands)
            and count_of(node) == max(map(count_of, operands))
            and all(memory.shares_modes(x, node) for x in operands)
        ):
            members.add(node)
    return members


def with_sources(members: set[Node], memory: Memory, masks: bool) -> set[Node]:
    """Adds the views and scalings of Q, K and V, and with `masks` all that makes the other inputs.

    Those are then never stored, and a mask's bounds are seen. Others may still need them.
    """
    place = memory.in_order(members)[-1]

    def is_view(node: Node) -> bool:
        name, operands = name_of(node), operands_of(node)
        if len(operands) != 1 or not isinstance(source := value_of(operands[0]), Tensor):
            return False
        # Inductor joins the gradients of a tensor's parts in one pass, as for a packed Q, K and V.
        if source.requires_grad and count_of(node) < count_of(operands[0]):
            return False
        is_cheap = name in nodes.VIEWS | nodes.CASTS | nodes.SCALINGS
        return is_cheap and source.dtype.itemsize == 2 and memory.may_repeat(node, place)

    def is_formula(node: Node) -> bool:
        return not _multiplies(node) and memory.may_repeat(node, place)

    def grown(first: Iterable[Node], joins: Callable[[Node], bool]) -> set[Node]:
        return _closure(
            filter(joins, set(first) - members), lambda x: filter(joins, operands_of(x))
        )

    factors = {
        x
        for node in filter(is_seed, members)
        for x in (operands_of(node)[:3] if name_of(node) == nodes.SDPA else nodes.factors_of(node))
    }
    others = {x for node in members for x in operands_of(node)} - factors
    return members | grown(factors, is_view) | (grown(others, is_formula) if masks else set())
