"""Device memory for constants, such as a traced function's, which a CUDA graph may come to hold."""

import concurrent.futures
import ctypes
import hashlib
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_native: Any = torch._C


class Buffer:
    """Holds its contents from the start, on all streams. Calling it gives the tensor."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        # A thread of its own has none of the caller's modes, memory pools or captures.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            self._tensor = thread.submit(_upload, values, device).result()
        self._index = device.index
        self._streams: set[int] = set()

    def __call__(self) -> Tensor:
        if self in _captured:
            return self._tensor
        if _native._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self()
        if _native._cuda_isCurrentStreamCapturing():
            _captured.add(self)
        elif (stream := _native._cuda_getCurrentRawStream(self._index)) not in self._streams:
            self._tensor.record_stream(torch.cuda.current_stream())  # it may be freed at any time
            self._streams.add(stream)
        return self._tensor


# Equal constants share a buffer, so capturing a function again takes no more memory.
_buffers: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
_recent: deque[Buffer] = deque(maxlen=16)  # for functions that are traced at each call
_captured: set[Buffer] = set()  # for ever, since nothing tells when a graph is destroyed


def _upload(values: Tensor, device: torch.device) -> Tensor:
    """Copies on a stream that no capture includes, as a thread in relaxed mode may during one."""
    while True:  # PyTorch reuses a pool of streams, so one of them may be the capture's
        with torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
            if not torch.cuda.is_current_stream_capturing():
                mode = ctypes.c_int(_RELAXED_CAPTURE)
                ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
                return values.to(device)


def buffer_for(values: Tensor, device: torch.device) -> Buffer:
    """`values` is a contiguous CPU tensor."""
    contents = ctypes.string_at(values.data_ptr(), values.nbytes)
    key = device, values.dtype, values.shape, hashlib.sha256(contents).digest()
    if (buffer := _buffers.get(key)) is None:
        buffer = _buffers[key] = Buffer(values, device)
        _recent.append(buffer)
    return buffer
