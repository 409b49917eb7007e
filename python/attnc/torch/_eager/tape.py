"""Records what a call does to memory, so that a like call can do it with none of its Python.

A tape holds the launches, and those of PyTorch's ops that compute. Views leave no step: each
operand is known by its place in a buffer, which is one of the call's tensors or a step's result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

Launch = Callable[[list[int], bool], list[Tensor]]  # from the addresses, and if all are aligned
_Action = Callable[[list[Any]], Sequence[Tensor]]  # from the buffers

_native: Any = torch._C
_reinterpreted: Callable[..., Tensor] = _native._dynamo.guards._reinterpret_tensor
_READS_CONTENTS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements


class _Operand(NamedTuple):
    buffer: int
    view: _Geometry | None  # its offset is from the buffer's. None for the buffer as it is


class _Step(NamedTuple):
    action: _Action
    reads: set[int]
    fills: slice  # of the buffers
    has_effects: bool = False


def _geometry_of(tensor: Tensor) -> _Geometry:
    return _Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _tensors_in(item: Any) -> list[Tensor]:
    if isinstance(item, tuple | list):
        return [x for part in item for x in _tensors_in(part)]
    return [item] if isinstance(item, Tensor) else []


def _filled(item: Any, buffers: list[Any]) -> Any:
    if type(item) is _Operand:
        buffer, view = item
        return buffers[buffer] if view is None else _reinterpreted(buffers[buffer], *view)
    return [_filled(x, buffers) for x in item] if type(item) is list else item


def _run_op(op: Any, args: list[Any], options: dict[str, Any], buffers: list[Any]) -> list[Tensor]:
    named = {name: _filled(item, buffers) for name, item in options.items()}
    with _native._DisableAutocast():  # its casts are steps
        return _tensors_in(op(*_filled(args, buffers), **named))


def _run_launch(launch: Launch, places: list[tuple[int, int]], buffers: list[Any]) -> list[Tensor]:
    addresses, bits = [], 0
    for buffer, offset in places:
        addresses.append(address := buffers[buffer].data_ptr() + offset)
        bits |= address
    return launch(addresses, bits & 15 == 0)


class Tape:
    """It holds no tensor of the call that it was recorded from."""

    def __init__(self, steps: list[_Step], results: list[_Operand], added: int) -> None:
        used = {x.buffer for x in results}
        self._steps: list[tuple[_Action, slice]] = []
        for action, reads, fills, has_effects in reversed(steps):
            if has_effects or not used.isdisjoint(range(fills.start, fills.stop)):
                used |= reads
                self._steps.insert(0, (action, fills))
        self._results, self._blanks = results, [None] * added

    def play(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """They must have the recorded ones' layouts, and share their storages as those did."""
        buffers: list[Any] = [*tensors, *self._blanks]
        for action, fills in self._steps:
            buffers[fills] = action(buffers)
        return [
            buffers[n] if view is None else _reinterpreted(buffers[n], *view)
            for n, view in self._results
        ]


class _Buffer(NamedTuple):
    tensor: Tensor  # kept, so that no other gets its address
    geometry: _Geometry  # as it was made, which an op such as `squeeze_` may change
    address: int
    storage: range


class Recorder(TorchDispatchMode):
    """Must be the only mode. A call that a tape can't repeat runs all the same."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: list[_Buffer] = []
        self._steps: list[_Step] = []
        self._given, self._is_whole = len(tensors), True
        self._add(tensors)

    def _add(self, tensors: Sequence[Tensor]) -> slice:
        for tensor in tensors:
            start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
            storage = range(start, start + size)
            self._buffers.append(_Buffer(tensor, _geometry_of(tensor), tensor.data_ptr(), storage))
            self._is_whole &= bool(tensor.data_ptr())  # an empty or meta tensor has no place
        return slice(len(self._buffers) - len(tensors), len(self._buffers))

    def _sharers_of(self, tensor: Tensor) -> list[int]:
        start = tensor.untyped_storage().data_ptr()
        return [n for n, x in enumerate(self._buffers) if x.storage.start == start]

    def _operand(self, tensor: Tensor) -> _Operand:
        own = _geometry_of(tensor)
        found = [
            n for n in self._sharers_of(tensor) if self._buffers[n].tensor.dtype == tensor.dtype
        ]
        if not found or tensor.is_neg():
            self._is_whole = False
            return _Operand(0, None)
        for n in found:
            if self._buffers[n].geometry == own:
                return _Operand(n, None)
        offset = own.offset - self._buffers[found[0]].geometry.offset
        return _Operand(found[0], own._replace(offset=offset))

    def _place(self, address: int) -> tuple[int, int]:
        found = {x.storage.start: n for n, x in enumerate(self._buffers) if address in x.storage}
        self._is_whole &= len(found) == 1
        buffer = next(iter(found.values()), 0)
        return buffer, address - self._buffers[buffer].address

    def _noted(self, item: Any, reads: set[int]) -> Any:
        if isinstance(item, Tensor):
            reads.add((operand := self._operand(item)).buffer)
            return operand
        return [self._noted(x, reads) for x in item] if isinstance(item, tuple | list) else item

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads: set[int] = set()
        operands = self._noted(args, reads)
        options = {name: self._noted(item, reads) for name, item in (kwargs or {}).items()}
        result = func(*args, **kwargs or {})
        made = _tensors_in(result)
        self._is_whole &= _READS_CONTENTS.isdisjoint(func.tags)
        reshapes = torch.Tag.inplace_view in func.tags
        has_effects = func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags
        has_effects = (has_effects and not reshapes) or not made  # the last may be an assertion
        if has_effects or not all(map(self._sharers_of, made)):
            self._is_whole &= not reshapes  # `resize_` or `set_` has given it other memory
            action = functools.partial(_run_op, func, operands, options)
            self._steps.append(_Step(action, reads, self._add(made), has_effects))
        return result

    def launch(self, launch: Launch, addresses: list[int], aligned: bool) -> list[Tensor]:
        """It must write only the tensors that it returns."""
        places = [*map(self._place, addresses)]
        with _pop_mode_temporarily():
            results = launch(addresses, aligned)
        action = functools.partial(_run_launch, launch, places)
        self._steps.append(_Step(action, {n for n, _ in places}, self._add(results)))
        return results

    def supply(self, source: Callable[[], Tensor]) -> Tensor:
        with _pop_mode_temporarily():
            tensor = source()
        self._steps.append(_Step(lambda _: [source()], set(), self._add([tensor])))
        return tensor

    def tape(self, results: Sequence[Tensor]) -> Tape | None:
        """None if the call read a tensor's contents, or memory that is no buffer's."""
        operands = [*map(self._operand, results)]
        added = len(self._buffers) - self._given
        return Tape(self._steps, operands, added) if self._is_whole else None


def recorder() -> Recorder | None:
    """The mode stack, unlike a context variable, follows a backward pass to autograd's threads."""
    if _native._len_torch_dispatch_stack() != 1:
        return None
    mode = _native._get_dispatch_stack_at(0)
    return mode if type(mode) is Recorder else None


def supplied(source: Callable[[], Tensor]) -> Tensor:
    """A constant, for which a tape asks `source` again at each call."""
    active = recorder()
    return active.supply(source) if active else source()
