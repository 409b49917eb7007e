"""An op's second call with one signature is recorded, and the later ones play that tape."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc._handles import forgetters
from attnc.torch._eager.tape import Recorder, Tape
from attnc.torch._trace.modes import ambient_modes

_MAX_SIGNATURES = 2048
_native: Any = torch._C
_tapes: dict[Hashable, Tape | None] = {}  # None for a call that no tape can repeat
_seen: set[Hashable] = set()  # a growing cache has each signature once, and isn't worth recording
forgetters.extend((_tapes.clear, _seen.clear))


def _signature(settings: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    signature = [settings, ambient_modes(), _native._get_deterministic_algorithms()]
    owners: dict[Any, int] = {}  # for each storage, the first tensor in it
    for x in tensors:
        offset, dtype = x.storage_offset(), x.dtype
        owner = owners.setdefault(x.data_ptr() - offset * dtype.itemsize, len(signature))
        signature += x.shape, x.stride(), dtype, x.device, offset, owner
    return tuple(signature)


def repeated(
    function: Callable[[], Sequence[Tensor]], settings: Hashable, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`function()`, which depends on nothing but `settings` and `tensors`, and changes none."""
    if _native._len_torch_dispatch_stack() or _native._len_torch_function_stack():
        return function()
    signature = _signature(settings, tensors)
    if tape := _tapes.get(signature):
        return tape.play(tensors)
    if signature in _tapes:
        return function()
    if signature not in _seen:
        if len(_seen) >= _MAX_SIGNATURES:
            _seen.clear()
            _tapes.clear()
        _seen.add(signature)
        return function()
    with (recorder := Recorder(tensors)):
        results = function()
    _tapes[signature] = recorder.tape(results)
    return results
