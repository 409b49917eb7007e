"""A program for one set of shapes, strides and numbers. Calling it only allocates and launches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc._errors import InvalidArgumentError, InvalidGraphError
from attnc._handles import Kernel, Layout, Place, compile_text
from attnc._ir.nodes import Source, evaluate
from attnc.torch._eager.autograd import launch_recorded
from attnc.torch._eager.dropout import draw_seed
from attnc.torch._eager.flops import work_of
from attnc.torch._eager.launcher import Launcher, are_transforms_active, place_of, refuse_gradients
from attnc.torch._eager.layouts import compact
from attnc.torch._eager.subclasses import refuse_wrapper
from attnc.torch._eager.tape import supplied
from attnc.torch._trace.dtypes import CODES, LEAST_FLOAT32, stored_as
from attnc.torch._trace.program import Program, layout_of
from attnc.torch._trace.saved_lse import Trainable
from attnc.torch._trace.stored_tops import Earlier

Fetch = Callable[[Any], torch.Tensor]


def _kernel(program: Program, hints: dict[str, int], place: Place, schedule: str | None) -> Kernel:
    try:
        return compile_text(program.text(hints), place, schedule)
    except InvalidGraphError:
        pass  # once more, for a message that names the user's line
    return compile_text(program.text(hints, locations=True), place, schedule)


class Inputs:
    """A program's input tensors and scalars."""

    def __init__(self, program: Program, slots: Sequence[Any], device: torch.device) -> None:
        value = functools.partial(evaluate, symbols=program.symbols, slots=slots)
        self.program = program
        self.tensors: list[tuple[torch.dtype, Layout]] = []
        self.scalars = [value(node) for node in program.graph.scalars]
        # For each input: the slot of its source, what to do to that first, and the view's offset.
        self._inputs: list[tuple[int, Fetch | None, int]] = []
        self._slots: set[int] = set()
        self._held_trains = False
        self.computed: dict[Any, int] = {}  # what gives each stored product, and its slot
        for view in program.views:
            source = program.sources[view.source]
            if source.compute:  # after the call's own slots
                self.computed.setdefault(source.compute, -1 - len(self.computed))
                shape = [value(size) for size in source.shape]
                layout, offset = layout_of(view, compact(shape).strides, value)
                self.tensors.append((source.dtype, layout))
                self._add(
                    source, self.computed[source.compute], None, offset * source.dtype.itemsize
                )
                continue
            tensor = slots[source.slot] if source.held is None else source.held
            refuse_wrapper(source.name, tensor)
            dtype = source.dtype if source.element in CODES.values() else stored_as(tensor.dtype)
            fetch: Fetch | None = None
            if source.is_seed:
                fetch = _drawing(device)
            elif source.is_low_part and source.held is not None:
                fetch = _holding(_low_part(tensor, tensor.device), device, dtype)
            elif source.is_low_part:
                fetch = functools.partial(_low_part, device=device)
            elif source.held is not None:
                fetch = _holding(tensor, device, dtype)
                self._held_trains |= tensor.requires_grad and source.twin_of is None
            elif tensor.device != device and (tensor.ndim or tensor.device.type != "cpu"):
                raise InvalidArgumentError(
                    f"{source.name} is on {tensor.device}, and other tensors are on {device}; "
                    "put all on one device"
                )
            elif tensor.device != device:
                fetch = functools.partial(_filled, device=device, dtype=dtype)
            elif tensor.dtype == torch.float64:
                fetch = _kept_finite
            elif tensor.dtype != dtype or tensor.is_neg():
                fetch = functools.partial(torch.Tensor.to, device=device, dtype=dtype, copy=True)
            # Only a call may advance the generator, or the first would differ from its repeats.
            read = fetch(tensor) if fetch and not source.is_seed else tensor
            layout, offset = layout_of(view, read.stride(), value)
            self.tensors.append((dtype, layout))
            self._add(source, source.slot, fetch, offset * dtype.itemsize)

    def _add(self, source: Source, slot: int, fetch: Fetch | None, offset: int) -> None:
        if source.twin_of is not None:
            fetch = functools.partial(_detached, fetch)
        elif source.held is None:
            self._slots.add(slot)
        self._inputs.append((slot, fetch, offset))

    def trains(self, slots: Sequence[Any]) -> bool:
        """Whether autograd must record this call."""
        if are_transforms_active():
            return True
        for slot in self._slots:
            if slots[slot].requires_grad:
                return torch.is_grad_enabled()
        return self._held_trains and torch.is_grad_enabled()

    def sources(self, slots: Sequence[Any]) -> list[tuple[torch.Tensor, int]]:
        """For a recorded call: each input's tensor, and its offset in bytes."""
        if self.program.alters_gradients:
            refuse_gradients(f"a traced function that uses {self.program.alters_gradients}")
        return [(fetch(slots[n]) if fetch else slots[n], at) for n, fetch, at in self._inputs]

    def addresses(self, slots: Sequence[Any]) -> tuple[list[int], int, list[torch.Tensor]]:
        """Also all their bits together, and the copies that must outlive the launch."""
        addresses, copies, bits = [], [], 0
        for slot, fetch, offset in self._inputs:
            tensor = slots[slot]
            if fetch:
                copies.append(tensor := fetch(tensor))
            addresses.append(address := tensor.data_ptr() + offset)
            bits |= address
        return addresses, bits, copies


class Bound:
    """A call that trains gives the LSEs that it saves after the program's own results."""

    def __init__(self, program: Program, slots: Sequence[Any], schedule: str | None) -> None:
        self._inputs, self._schedule = Inputs(program, slots, program.device), schedule
        self._plain: Launcher | None = None
        self._training: Launcher | None = None

    def _launcher(self, program: Program, slots: Sequence[Any]) -> Launcher:
        value = functools.partial(evaluate, symbols=program.symbols, slots=slots)
        device = program.device
        tensors, outputs = list(self._inputs.tensors), []
        for output in program.outputs:
            shape, strides = compact([value(size) for size in output.shape], output.order)
            outputs.append((shape, strides, output.dtype))
            written = Layout(tuple(map(value, output.extents)), tuple(map(value, output.strides)))
            tensors.append((output.dtype, written))
        kernel = _kernel(program, program.hints(value), place_of(device), self._schedule)
        work, scalars = work_of(program.graph.matmuls, value), self._inputs.scalars
        return Launcher(kernel, device, tensors, scalars, outputs, lambda _: work)

    def __call__(self, slots: Sequence[Any], deterministic: bool = False) -> list[torch.Tensor]:
        program = self._inputs.program
        if self._inputs.trains(slots):
            if self._training is None:
                longer = program.for_training if isinstance(program, Trainable) else program
                self._training = self._launcher(longer, slots)
            in_order = bool(deterministic) or program.deterministic
            return launch_recorded(self._training, self._inputs.sources(slots), in_order)
        if self._plain is None:
            self._plain = self._launcher(program, slots)
        addresses, bits, _copies = self._inputs.addresses(slots)
        return self._plain.launch(addresses, bits & 15 == 0)


class _BoundWithProducts(Bound):
    def __init__(self, program: Program, slots: Sequence[Any], schedule: str | None) -> None:
        super().__init__(program, slots, schedule)
        earlier = dict.fromkeys(x.program for x in self._inputs.computed if isinstance(x, Earlier))
        self._earlier = {each: bind(each, slots, None) for each in earlier}

    def __call__(self, slots: Sequence[Any], deterministic: bool = False) -> list[torch.Tensor]:
        results = {program: bound(slots) for program, bound in self._earlier.items()}
        products = [
            results[x.program][x.result] if isinstance(x, Earlier) else x(slots)
            for x in self._inputs.computed
        ]
        return super().__call__([*slots, *products[::-1]], deterministic)


def bind(program: Program, slots: Sequence[Any], schedule: str | None) -> Bound:
    stores = any(program.sources[view.source].compute for view in program.views)
    return (_BoundWithProducts if stores else Bound)(program, slots, schedule)


def _detached(fetch: Fetch | None, tensor: Any) -> torch.Tensor:
    read: torch.Tensor = fetch(tensor) if fetch else tensor
    return read.detach()


def _kept_finite(doubles: torch.Tensor) -> torch.Tensor:
    """As float32. An overflow would hide a score that a finite bias only lowers."""
    return torch.where(doubles.isinf(), doubles, doubles.clamp(min=LEAST_FLOAT32)).float()


def _holding(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Fetch:
    if tensor.dtype == torch.float64:
        tensor = _kept_finite(tensor)
    if (tensor.device.type, device.type) == ("cpu", "cuda") and not tensor.requires_grad:
        from attnc.torch._eager.constants import buffer_for

        buffer = buffer_for(tensor.to(dtype).resolve_neg().contiguous(), device)
        return lambda _: supplied(buffer)
    converted = tensor.to(device, dtype).resolve_neg()
    return lambda _: supplied(lambda: converted)


def _filled(number: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor of one number goes as a kernel's argument: a copy couldn't be captured."""
    number = _kept_finite(number) if number.dtype == torch.float64 else number
    return torch.zeros((), device=device, dtype=dtype) + number.to(dtype)


def _low_part(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    whole = tensor.detach()
    low = (whole - whole.float()).nan_to_num(0, 0, 0).float()
    return low if low.device == device or low.ndim else _filled(low, device, low.dtype)


def _drawing(device: torch.device) -> Fetch:
    return lambda _: draw_seed(device)
