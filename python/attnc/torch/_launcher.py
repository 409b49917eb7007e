"""Launches a kernel on PyTorch's current stream, with a workspace from PyTorch's allocator."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from attnc import _library as c
from attnc._errors import UnsupportedError
from attnc._handles import Call, Handle, Layout, Place

DTYPES = {
    torch.float16: (c.CODE_FLOAT, 16),
    torch.bfloat16: (c.CODE_BFLOAT, 16),
    torch.float32: (c.CODE_FLOAT, 32),
    torch.bool: (c.CODE_BOOL, 8),
    torch.int32: (c.CODE_INT, 32),
    torch.int64: (c.CODE_INT, 64),
}
_launch = c.library.attnc_call_launch


def place_of(device: torch.device) -> Place:
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the tensors are on {device}; use CUDA or CPU tensors")
    return (c.DEVICE_CPU, 0) if device.type == "cpu" else (c.DEVICE_CUDA, device.index)


def refuse_gradients() -> None:
    """For a call with an input that requires a gradient."""
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "an input requires a gradient, but attnc has no backward pass; call it under "
            "torch.no_grad(), or detach the inputs"
        )


class Launcher:
    """A kernel with its tensors' layouts and its scalars bound."""

    def __init__(
        self,
        kernel: Handle,
        device: torch.device,
        tensors: Sequence[tuple[torch.dtype, Layout]],
        scalars: Sequence[float],
    ) -> None:
        place = place_of(device)
        self._call = Call(kernel, place, [(DTYPES[t], layout) for t, layout in tensors], scalars)
        self._workspace_size = self._call.workspace_size()
        self._pack = struct.Struct(f"{len(tensors)}P").pack
        self._device_index = place[1]
        on_gpu = place[0] == c.DEVICE_CUDA
        self._current_stream = torch._C._cuda_getCurrentRawStream if on_gpu else lambda _: 0

    def launch(self, addresses: Sequence[int], aligned: bool, neighbour: Tensor) -> None:
        """`aligned`: each address is a multiple of 16. `neighbour` is any tensor on the device."""
        packed = self._pack(*addresses)
        size = self._workspace_size if aligned else self._call.workspace_size(packed)
        stream = self._current_stream(self._device_index)
        if size:
            workspace = neighbour.new_empty(size, dtype=torch.uint8)
            status = _launch(self._call.pointer, packed, workspace.data_ptr(), size, stream)
        else:
            status = _launch(self._call.pointer, packed, None, 0, stream)
        if status:
            c.check(status)
