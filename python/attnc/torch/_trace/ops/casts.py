"""Casts and copies. A kernel has one device, and no memory in which a layout could show."""

import functools
from typing import Any

import torch

from attnc._ir.nodes import refusal
from attnc.torch._trace.ops.registry import check_placement, op
from attnc.torch._trace.values import Value, written_cast


@op("to type_as", view=True)
def to(input: Value, *targets: Any, dtype: Any = None, **placement: Any) -> Value:
    for name in "other", "tensor":
        targets += (placement.pop(name),) if name in placement else ()
    check_placement(placement, "non_blocking", "copy")
    for target in *targets, dtype:
        if isinstance(target, Value | torch.dtype):
            dtype = target.dtype if isinstance(target, Value) else target
        elif not _is_placement(target):
            raise refusal(f"can't be traced with the type {target!r}; pass a torch.dtype")
    return written_cast(input, dtype or input.dtype)


def _is_placement(target: Any) -> bool:
    if isinstance(target, str):
        return not target.startswith("torch.")
    return target is None or isinstance(target, torch.device | torch.memory_format | int)


@op("type", view=True)
def with_type(input: Value, dtype: Any, non_blocking: bool = False) -> Value:
    return to(input, dtype)


for _name in ["float", "double", "half", "bfloat16", "long", "int", "short", "bool"]:
    op(_name, view=True)(functools.partial(to, dtype=getattr(torch, _name)))
op("contiguous detach cpu cuda positive __pos__", view=True)(to)
op("copy")(lambda input, src, non_blocking=False: src)
op("clone")(lambda input, memory_format=None: input)
