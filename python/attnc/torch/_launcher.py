"""Launches a kernel on PyTorch's current stream, with a workspace from PyTorch's allocator."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnc import _library as c
from attnc._errors import UnsupportedError
from attnc._handles import Attention, Call, Kernel, Layout, Place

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

Output = tuple[Sequence[int], Sequence[int], torch.dtype]  # shape, strides and type


def place_of(device: torch.device) -> Place:
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the tensors are on {device}; use CUDA or CPU tensors")
    return (c.DEVICE_CPU, 0) if device.type == "cpu" else (c.DEVICE_CUDA, device.index)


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


class Launcher:
    """A kernel with its tensors' layouts and its scalars bound. It allocates its `outputs`."""

    def __init__(
        self,
        kernel: Kernel,
        device: torch.device,
        tensors: Sequence[tuple[torch.dtype, Layout]],
        scalars: Sequence[float],
        outputs: Sequence[Output],
    ) -> None:
        place = place_of(device)
        self.kernel, self.tensors, self.scalars = kernel, tensors, scalars
        self.backward: dict[object, Launcher] = {}  # by the gradients wanted, and strides
        self._call = Call(kernel, place, [(DTYPES[t], layout) for t, layout in tensors], scalars)
        self._workspace_size = self._call.workspace_size()
        self._pack = struct.Struct(f"{len(tensors)}P").pack
        self.outputs = [(tuple(shape), tuple(strides), dtype) for shape, strides, dtype in outputs]
        self._index = place[1]
        self._on_cpu = place[0] == c.DEVICE_CPU

    def _run_on_cpu(self, addresses: list[int]) -> list[Tensor]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            for shape, strides, dtype in self.outputs
        ]
        packed = self._pack(*addresses, *(result.data_ptr() for result in results))
        c.check(_launch(self._call.pointer, packed, None, 0, None))
        return results

    def check_requests(self, attention: Attention, addresses: list[int]) -> None:
        """`addresses` are the inputs'. It waits for the device."""
        device = "cpu" if self._on_cpu else torch.device("cuda", self._index)
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self.outputs
        ]
        self._call.check_requests(attention, [*addresses, *(x.data_ptr() for x in results)])

    # These allocators skip PyTorch's dispatcher, which would take longer than the launch.
    def launch(self, addresses: list[int], aligned: bool) -> list[Tensor]:
        """`addresses` are the inputs'. `aligned`: each is a multiple of 16."""
        if forward_ad._current_level >= 0:
            raise UnsupportedError("attnc has no forward-mode derivative; use backward()")
        if self._on_cpu:
            return self._run_on_cpu(addresses)
        if _native._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.launch(addresses, aligned)
        results = []
        for output in self.outputs:
            results.append(result := _empty_on_gpu(*output))
            addresses.append(result.data_ptr())
        packed = self._pack(*addresses)
        size = self._workspace_size if aligned else self._call.workspace_size(packed)
        stream = _native._cuda_getCurrentRawStream(self._index)
        workspace = size and _native._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            status = _launch(self._call.pointer, packed, workspace, size, stream)
        finally:
            if size:
                _native._cuda_cudaCachingAllocator_raw_delete(workspace)
        if status:
            c.check(status)
        return results
