"""Tells `FlopCounterMode` of a launch, which PyTorch's dispatcher doesn't see.

It counts as PyTorch does for its own attention: the matmuls alone, hidden scores included.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc._errors import UnsupportedError
from attnc._handles import Layout

_native: Any = torch._C


class Launch(NamedTuple):
    """Its inputs, under the graph's names."""

    tensors: Mapping[str, tuple[Layout, int]]  # with their addresses
    scalars: Mapping[str, float]
    device: torch.device


class Work(NamedTuple):
    """The multiplications of a forward pass."""

    scores: int
    values: int


Counter = Callable[[Launch], Work]


def _entries(launch: Launch, name: str) -> Tensor:
    """Of an int32 for each request. It waits for the device."""
    if launch.device.type == "meta":
        raise UnsupportedError(
            "FlopCounterMode needs the requests' lengths, which meta tensors don't hold"
        )
    ((count,), (step,)), address = launch.tensors[name]
    size = 4 * (1 + (count - 1) * step) if count else 0
    memory = _native._construct_storage_from_data_pointer(address, launch.device, size)
    view = torch.empty(0, dtype=torch.int32, device=launch.device)
    return view.set_(memory, 0, (count,), (step,)).cpu().long()


def _lengths(launch: Launch, stem: str, used: str, otherwise: int) -> Tensor | int:
    if used in launch.tensors:
        return _entries(launch, used)
    if f"{stem}_ends" in launch.tensors:
        return _entries(launch, f"{stem}_ends") - _entries(launch, f"{stem}_starts")
    return otherwise


def standard_work(value_size: int, launch: Launch) -> Work:
    """Of the standard graph: each request's queries, times its own keys."""
    shapes = {name: layout.shape for name, (layout, _) in launch.tensors.items()}
    batch, heads, rows, size = shapes["q"]
    queries = _lengths(launch, "query", "queries_used", rows)
    used = "key_lengths" if "key_lengths" in shapes else "keys_used"
    keys = _lengths(launch, "key", used, int(launch.scalars.get("key_length", shapes["k"][2])))
    if "k_new" in shapes:
        is_packed = "query_ends" in shapes and shapes["k_new"][::2] == (1, rows)
        keys += queries if is_packed and "new_ends" not in shapes else 0
        keys += _lengths(launch, "new", "", 0 if is_packed else shapes["k_new"][2])
    if "left_pads" in shapes:
        keys -= _entries(launch, "left_pads")
    each = queries * keys
    scores = heads * (int(each.sum()) if isinstance(each, Tensor) else batch * each)
    return Work(scores * size, scores * value_size)


def work_of(matmuls: Mapping[Any, tuple[bool, Any]], evaluate: Callable[[Any], int]) -> Work:
    """Each matmul is whether it gives scores, and its sizes."""
    totals = {True: 0, False: 0}
    for gives_scores, sizes in matmuls.values():
        totals[gives_scores] += math.prod(map(evaluate, sizes))
    return Work(totals[True], totals[False])


def report(counter: Counter, launch: Launch, is_backward: bool) -> None:
    modes = map(_native._get_dispatch_stack_at, range(_native._len_torch_dispatch_stack()))
    for mode in modes:
        if type(mode).__name__ != "_FlopCounterMode":
            continue
        with _native._DisableTorchDispatch():
            scores, values = counter(launch)
        # A backward pass has the scores again, dQ and dK, and then dP and dV.
        count = 2 * (3 * scores + 2 * values if is_backward else scores + values)
        name = "attnc.attention" + "_backward" * is_backward
        for module in set(mode.counter.mod_tracker.parents):
            mode.counter.flop_counts[module][name] += count
