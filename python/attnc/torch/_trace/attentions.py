"""The functions that attnc traces for its own entry points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc._ir import integers, sizes, uses
from attnc._ir.algebra import apply, at_place, resolve, substitute
from attnc._ir.nodes import Node, Place, const, current, intern, refusal, variable, walk
from attnc._ir.proofs import both
from attnc._ir.ranges import MAX_SIZE
from attnc._ir.uses import unknown
from attnc.torch._eager.block_mask import FULL, Blocks, as_mask_mod, row_entry
from attnc.torch._eager.extents import HAS_SCORES, IS_EXACT, WINDOW_LEFT, WINDOW_RIGHT
from attnc.torch._eager.layouts import attention_shapes
from attnc.torch._trace.detaching import as_in_this_mode, detached
from attnc.torch._trace.dispatch import place_of, unwrap, wrap
from attnc.torch._trace.numbers import concrete, is_number, node_of
from attnc.torch._trace.ops import elementwise, layers, layout, reductions
from attnc.torch._trace.values import Index, Value, as_value, cast, mistake, pointwise

Mod = Callable[..., Any]


def _each_score(mod: Mod, scores: Value, takes_score: bool) -> Value:
    """Calls a function of single elements once, with variables for the indices."""
    names = [variable(size).attr for size in scores.shape]

    def own() -> list[Node]:
        return [variable(size, name) for size, name in zip(scores.shape, names, strict=True)]

    def index(axis: int) -> Value:
        return Value((), torch.int64, lambda _: own()[axis])

    score = [Value((), scores.dtype, lambda _: scores.at(own()))] if takes_score else []
    known = len(current().sources)
    result = unwrap(mod(*map(wrap, (*score, *map(index, range(4))))))
    code = getattr(mod, "__code__", None)
    role = "score_mod" if takes_score else "mask_mod"
    with at_place(Place(code.co_filename, code.co_firstlineno, role) if code else place_of(role)):
        if any(source.is_seed for source in current().sources[known:]):
            raise refusal("dropout can't be part of a mod; use dropout_p, or F.dropout in fuse")
        if not isinstance(result, Value) and not is_number(result):
            raise mistake(f"must return a tensor, not {type(result).__name__}")
        value = layout.squeeze(as_value(result))
        if value.rank:
            raise mistake(f"must return one element, not a tensor of shape {value}")
        if not takes_score and value.dtype != torch.bool:
            raise mistake(f"must return booleans, not {value.dtype}")

        def element(at: Index) -> Node:
            return substitute(resolve(value.at(())), dict(zip(names, at, strict=True)))

        return Value(scores.shape, value.dtype, element)


def unless_corrupt(score: Any, table: Any, b: Any, h: Any, row: Any) -> Any:
    """NaN in a row of blocks whose lists make no sense."""
    entry = row_entry(table, b, h, row)
    with at_place(place_of("block_mask")):
        site = uses.other_site(
            "a row lists a block twice or outside the keys, or counts more than its list holds",
            "mend the BlockMask's lists",
        )

        def element(x: Node, own: Node) -> Node:
            return uses.checked(x, apply("lt", const(FULL), own), own, site)

        value = as_value(unwrap(score))
        return wrap(pointwise(element, value.dtype, value, unwrap(entry)))


def _operands(query: Any, key: Any, value: Any, grouped: bool) -> list[Value]:
    """The three, checked, and with a head of key and value for each of the query's."""
    operands: list[Value] = unwrap([query, key, value])
    shapes = [tuple(map(sizes.example, operand.shape)) for operand in operands]
    attention_shapes(shapes[0], shapes[1], shapes[2], grouped)
    if grouped:
        operands[1:] = (layers.share_heads(operands[0], other) for other in operands[1:])
    return operands


def _results(
    scores: Value,
    value: Value,
    order: Sequence[int] | None,
    extras: Sequence[bool],
    dropout_p: Any = 0.0,
) -> Any:
    out = layers.weighted_values(scores, value, dropout_p)
    out.order = concrete(order) or out.order
    # As in PyTorch, the maximum has no gradient.
    reducers: list[Callable[..., Value]] = [
        reductions.logsumexp,
        lambda *args: detached(reductions.amax(*args)),
    ]
    statistics = zip(reducers, extras, strict=False)
    results = out, *(reduce(scores, -1) if wanted else None for reduce, wanted in statistics)
    return tuple(wrap(as_in_this_mode(x)) for x in results)


def mods(score_mod: Mod | None, mask_mod: Mod | None, extents: Any = None) -> Any:
    """The two functions alone, on scores of any sizes that some other graph computes.

    Before them comes that graph's own mask, with the scores' sizes, as far as `extents` has them
    and an index needs them.
    """
    scores = Value([const(MAX_SIZE)] * 4, torch.float32, lambda _: intern("score", "float"))
    results = (
        score_mod and cast(_each_score(score_mod, scores, takes_score=True), torch.float32),
        mask_mod and _each_score(mask_mod, scores, takes_score=False),
    )
    index = [variable(size, name) for size, name in zip(scores.shape, "bhij", strict=True)]
    parts = (part for x in results if x for part in walk(x.at(index), lambda x: x.has_checks))
    used = {name for part in parts if part.op == "checked" for name in part.args[1].free}
    return wrap(_reach(extents, used)), *map(wrap, results)


def _reach(extents: Any, used: set[str]) -> Value:
    """`extents` is what `extents_of` gives. A number that is read here becomes a guard."""
    shape = [const(MAX_SIZE)] * 4
    used = used | {"i", "j"} if used & {"i", "j"} else used
    for axis, name in enumerate("bhij"):
        if name in used and extents is not None:
            shape[axis] = node_of(extents[axis])
            current().sizes.update(shape[axis].symbols)
    if not used or extents is None or not extents[IS_EXACT]:
        return Value(shape, torch.bool, lambda _: unknown())
    if "i" not in used:  # the last query sees the last key, if there are any
        some = extents[HAS_SCORES]
        return Value(shape, torch.bool, lambda _: const(True) if some else unknown())
    window = extents[WINDOW_LEFT], extents[WINDOW_RIGHT]
    sides = [node_of(side) if side >= 0 else None for side in window]

    def visible(at: Index) -> Node:
        own = integers.add(at[2], integers.sub(shape[3], shape[2]))
        gaps = integers.sub(own, at[3]), integers.sub(at[3], own)
        return both(*(apply("le", gap, x) for gap, x in zip(gaps, sides, strict=True) if x))

    return Value(shape, torch.bool, visible)


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    blocks: Blocks | None,
    scale: float | None,
    grouped: bool,
    heads_inside: bool,
    return_lse: bool,
    return_max: bool,
) -> Any:
    query, key, value = _operands(query, key, value, grouped)
    if not layout.size(query, 1) == layout.size(key, 1) == layout.size(value, 1):
        raise mistake(
            f"query is {query}, key {key} and value {value}: for grouped heads, set enable_gqa"
        )
    scores = layers.scaled_scores(query, key, scale)
    masks = [mask_mod] if mask_mod else []
    if blocks:
        table, rows, _, _ = blocks

        def sound(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            return unless_corrupt(s, table, b, h, i // rows)

        masks.append(as_mask_mod(blocks))
    if score_mod:
        changed = cast(_each_score(score_mod, scores, takes_score=True), torch.float32)
        scores = elementwise.where(as_value(True), changed, scores)  # it may ignore the score
    if blocks:
        scores = _each_score(sound, scores, takes_score=True)
    for mask in masks:
        scores = elementwise.where(_each_score(mask, scores, takes_score=False), scores, -math.inf)
    return _results(scores, value, (0, 2, 1, 3) if heads_inside else None, (return_lse, return_max))


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    heads_inside: bool,
    return_lse: bool,
) -> Any:
    query, key, value = _operands(query, key, value, grouped)
    scores = layers.masked_scores(query, key, unwrap(attn_mask), causal, scale)
    order = (0, 2, 1, 3) if heads_inside and scores.rank == 4 and value.rank <= 4 else None
    results = _results(scores, value, order, (return_lse,), dropout_p)
    return results if return_lse else results[0]


def sum_in_order() -> None:
    """A nested call that is deterministic makes all of the fused function so."""
    current().deterministic = True


def nested_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: bool = False,
    deterministic: bool = False,
    schedule: str | None = None,
) -> Any:
    """attnc's scaled_dot_product_attention, as a fused function calls it."""
    with at_place(place_of("scaled_dot_product_attention")):
        if schedule:
            raise refusal("inside a fused function, give fuse the schedule")
        if deterministic:
            sum_in_order()
        options = dropout_p, is_causal, scale, enable_gqa, False, return_lse
        return scaled_dot_product_attention(query, key, value, attn_mask, *options)


def refuse_flash(name: str, /, *_: Any, **__: Any) -> None:
    with at_place(place_of(name)):
        raise refusal("can't be traced; write the math out, or call scaled_dot_product_attention")
