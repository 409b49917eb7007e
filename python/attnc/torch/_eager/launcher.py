"""Launches a kernel on PyTorch's current stream, with a workspace from PyTorch's allocator."""

import struct
from array import array
from collections.abc import Callable, Sequence
from ctypes import sizeof, string_at
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnc import _library as c
from attnc._errors import UnsupportedError
from attnc._handles import Attention, Call, Handle, Kernel, Layout, Place, tuners
from attnc.torch._eager import flops, step, tape

DTYPES = {
    torch.float16: (c.CODE_FLOAT, 16, 1),
    torch.bfloat16: (c.CODE_BFLOAT, 16, 1),
    torch.float32: (c.CODE_FLOAT, 32, 1),
    torch.bool: (c.CODE_BOOL, 8, 1),
    torch.int32: (c.CODE_INT, 32, 1),
    torch.int64: (c.CODE_INT, 64, 1),
    torch.float8_e4m3fn: (c.CODE_FLOAT8_E4M3FN, 8, 1),
    torch.float8_e5m2: (c.CODE_FLOAT8_E5M2, 8, 1),
    torch.int8: (c.CODE_INT, 8, 1),
    torch.uint8: (c.CODE_UINT, 8, 1),
}
_launch = c.library.attnc_call_launch
_native: Any = torch._C
_empty_on_gpu: Callable[..., Tensor] = _native._dynamo.guards._empty_strided_cuda
# Under torch.vmap or torch.func.grad, only autograd's way to a launch finds the tensors' memory.
are_transforms_active: Callable[[], bool] = _native._are_functorch_transforms_active

_TENSOR_WORDS = sizeof(c.Tensor) // 8
_SHAPE, _STRIDES = c.Tensor.shape.offset // 8, c.Tensor.strides.offset // 8
_TENSORS, _SCALARS = c.Arguments.tensors.offset // 8, c.Arguments.scalars.offset // 8

T = TypeVar("T")
Output = tuple[Sequence[int], Sequence[int], torch.dtype]  # shape, strides and type


def twin(item: T) -> T:
    """copy.copy, in a fraction of its time."""
    other = object.__new__(type(item))
    other.__dict__ = item.__dict__.copy()
    return other


def place_of(device: torch.device) -> Place:
    if device.type not in ("cpu", "cuda", "meta"):
        raise UnsupportedError(f"the tensors are on {device}; use CUDA or CPU tensors")
    return (c.DEVICE_CUDA, device.index) if device.type == "cuda" else (c.DEVICE_CPU, 0)


def refuse_gradients(what: str) -> None:
    """For a call with an input that requires a gradient."""
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"an input requires a gradient, but attnc has no backward pass for {what}; call it "
            "under torch.no_grad(), or detach the inputs"
        )


def constant(name: str, number: Any) -> float:
    """An option that may be given as a tensor."""
    if getattr(number, "requires_grad", False):
        refuse_gradients(name)
        number = number.detach()
    return float(number)


def _refuse_recording() -> None:
    """A tracer that runs real tensors sees no launch, and would replay an empty result."""
    if _native._is_tracing() or _native._get_dispatch_mode(_native._TorchDispatchModeKey.PROXY):
        raise UnsupportedError(
            "torch.jit.trace, and make_fx on real tensors, can't record attnc's calls; use "
            'torch.export, torch.compile or make_fx(tracing_mode="fake")'
        )


class _ChangedCall(Call):
    """Another call's arguments, with some layouts and all scalars replaced.

    It writes the C structures as arrays of words, which is several times faster than by ctypes.
    """

    def __init__(self, base: Call, layouts: dict[int, Layout], scalars: Sequence[float]) -> None:
        self.kernel, count = base.kernel, base._arguments.tensor_count
        tensors = array("Q", string_at(base._arguments.tensors, count * _TENSOR_WORDS * 8))
        numbers = array("d", scalars)
        self._memory: list[object] = [base, tensors, numbers]  # base has the other layouts
        for n, (shape, strides) in layouts.items():
            self._memory.append(sizes := array("q", shape + strides))
            tensors[n * _TENSOR_WORDS + _SHAPE] = start = sizes.buffer_info()[0]
            tensors[n * _TENSOR_WORDS + _STRIDES] = start + 8 * len(shape)
        words = array("Q", bytes(base._arguments))
        words[_TENSORS], words[_SCALARS] = tensors.buffer_info()[0], numbers.buffer_info()[0]
        arguments = self._arguments = c.Arguments.from_buffer_copy(words)
        create, destroy = c.library.attnc_call_create, c.library.attnc_call_destroy
        Handle.__init__(self, create, destroy, self.kernel.pointer, arguments)


class Launcher:
    """A kernel with its tensors' layouts and its scalars bound. It allocates its `outputs`."""

    def __init__(
        self,
        kernel: Kernel,
        device: torch.device,
        tensors: Sequence[tuple[torch.dtype, Layout]],
        scalars: Sequence[float],
        outputs: Sequence[Output],
        counter: flops.Counter | None = None,
        is_backward: bool = False,
    ) -> None:
        place = place_of(device)
        self.counter, self._is_backward = counter, is_backward
        self.kernel, self.tensors, self.scalars = kernel, tensors, scalars
        self.backward: dict[object, Launcher] = {}  # by the gradients wanted, and strides
        self._call = Call(kernel, place, [(DTYPES[t], layout) for t, layout in tensors], scalars)
        self._workspace_size = self._call.workspace_size()
        self._pack = struct.Struct(f"{len(tensors)}P").pack
        self.outputs = [(tuple(shape), tuple(strides), dtype) for shape, strides, dtype in outputs]
        self._index, self._device = place[1], device
        self._on_cpu = place[0] == c.DEVICE_CPU
        self._lengths = [
            n
            for n, (dtype, (shape, _)) in enumerate(self.tensors)
            if dtype == torch.int32 and len(shape) == 1
        ]

    def changed(self, layouts: dict[int, Layout], scalars: Sequence[float]) -> "Launcher":
        """With these inputs' layouts, of the same ranks. It is far cheaper than a new one."""
        other = twin(self)
        other.tensors = tensors = list(self.tensors)
        for n, layout in layouts.items():
            tensors[n] = tensors[n][0], layout
        other.scalars, other.backward = scalars, {}
        other._call = _ChangedCall(self._call, layouts, scalars)
        other._workspace_size = other._call.workspace_size()
        return other

    def _run_on_cpu(self, addresses: list[int]) -> list[Tensor]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self.outputs
        ]
        if self._device.type == "meta":
            return results
        packed = self._pack(*addresses, *(result.data_ptr() for result in results))
        c.check(_launch(self._call.pointer, packed, None, 0, None))
        return results

    def check_requests(self, attention: Attention, addresses: list[int]) -> None:
        """`addresses` are the inputs'. It waits for the device."""
        if self._device.type == "meta":
            return
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self.outputs
        ]
        self._call.check_requests(attention, [*addresses, *(x.data_ptr() for x in results)])

    def _launch_in(
        self, current: step.Step, addresses: list[int], packed: bytes, size: int, stream: int
    ) -> None:
        lengths = tuple(addresses[n] for n in self._lengths)
        key = self, lengths, size, stream, torch.cuda.is_current_stream_capturing()
        planned = current.workspaces.get(key)
        workspace = _empty_on_gpu((size,), (1,), torch.uint8) if planned is None else planned
        launch = _launch if planned is None else c.library.attnc_call_launch_planned
        c.check(launch(self._call.pointer, packed, workspace.data_ptr(), size, stream))
        if planned is None and all(map(current.holds, lengths)):
            current.workspaces[key] = workspace

    def _count(self, addresses: list[int]) -> None:
        if self.counter and (self._on_cpu or _native._cuda_getDevice() == self._index):
            inputs, numbers = self.kernel.names
            placed = zip(inputs, self.tensors, addresses, strict=False)
            tensors = {name: (layout, address) for name, (_, layout), address in placed}
            scalars = dict(zip(numbers, self.scalars, strict=False))
            launch = flops.Launch(tensors, scalars, self._device)
            flops.report(self.counter, launch, self._is_backward)

    # These allocators skip PyTorch's dispatcher, which would take longer than the launch.
    def launch(self, addresses: list[int], aligned: bool) -> list[Tensor]:
        """`addresses` are the inputs'. `aligned`: each is a multiple of 16."""
        if forward_ad._current_level >= 0:
            raise UnsupportedError("attnc has no forward-mode derivative; use backward()")
        if _native._len_torch_dispatch_stack() or _native._is_tracing():
            if recorder := tape.recorder():
                return recorder.launch(self.launch, addresses, aligned)
            _refuse_recording()
            self._count(addresses)
        if self._on_cpu:
            return self._run_on_cpu(addresses)
        if _native._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.launch(addresses, aligned)
        results = []
        for output in self.outputs:
            results.append(result := _empty_on_gpu(*output))
            addresses.append(result.data_ptr())
        if tuners and not torch.cuda.is_current_stream_capturing():
            tuners[-1](self._call, addresses)
        packed = self._pack(*addresses)
        size = self._workspace_size if aligned else self._call.workspace_size(packed)
        stream = _native._cuda_getCurrentRawStream(self._index)
        if self._lengths and (current := step.current.get()):
            self._launch_in(current, addresses, packed, size, stream)
            return results
        workspace = size and _native._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            status = _launch(self._call.pointer, packed, workspace, size, stream)
        finally:
            if size:
                _native._cuda_cudaCachingAllocator_raw_delete(workspace)
        if status:
            c.check(status)
        return results
