"""Dropout, whose pattern follows from a seed and each element's index, and is never stored."""

from typing import Any

import torch

from attnc._ir.algebra import apply, convert
from attnc._ir.nodes import Node, const, current, intern
from attnc.torch._eager.dropout import SEED
from attnc.torch._trace.numbers import concrete, node_of
from attnc.torch._trace.ops.registry import op
from attnc.torch._trace.values import Index, Value, mistake, narrowed, source_value

_RANGE = 2147483520.0  # of attn.random: the last float32 below 2^31


def _new_seed() -> Value:
    dtype, layout = SEED
    with torch._C.DisableTorchFunction():
        seed = source_value("seed", torch.empty(layout.shape, dtype=dtype, device="cpu"), None)
    sources = current().sources
    sources[-1] = sources[-1]._replace(is_seed=True)
    return seed


@op("dropout", view=True)
def dropout(input: Value, p: Any = 0.5, training: bool = True, train: bool = True) -> Value:
    share = convert(node_of(p), "float")
    if not 0 <= p <= 1:
        raise mistake(f"the share to drop is {concrete(p)}; it must be from 0 to 1")
    if not (training and train and p):
        return input
    if not input.dtype.is_floating_point:
        raise mistake(f"needs floats, not {input.dtype}")
    seed, zero, one = _new_seed(), const(0.0), const(1.0)
    least = narrowed(convert(apply("mul", share, const(_RANGE)), "int"), torch.int32)
    inverse = apply("div", one, apply("sub", one, share))
    gain = apply("select", apply("lt", share, one), inverse, zero)

    def element(index: Index) -> Node:
        number = seed.at([const(0)])
        for counter in seed.at([const(1)]), *index:
            number = intern("random", "int", [number, counter])
        factor = apply("select", apply("le", least, number), gain, zero)
        return apply("mul", input.at(index), factor)

    return Value(input.shape, input.dtype, element)
