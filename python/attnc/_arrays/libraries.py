"""What DLPack leaves to each array library: its current stream, and how to allocate."""

import contextlib
import sys
from typing import Any

from attnc._errors import InvalidArgumentError


def stream_handle(stream: Any) -> int:
    """The CUstream of a stream object or integer. The legacy default stream is always 0."""
    handle = stream
    if (described := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (described() if callable(described) else described)[1]
    elif not isinstance(stream, int):
        handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", None))
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 2**64:
        raise InvalidArgumentError(
            f"stream is {stream!r}; pass a CUDA stream, such as CuPy's, or its handle as an integer"
        )
    return 0 if handle == 1 else handle


class Library:
    """Any library, as far as the array API standard describes it."""

    #: Whether memory that `empty` gave may be dropped while its stream still uses it.
    frees_in_stream_order = False

    def __init__(self, module: Any, array: Any) -> None:
        self.module = module
        self._array = array

    def current_stream(self) -> int:
        return 0

    def dtype(self, name: str) -> Any:
        """None if the library lacks it."""
        if str(getattr(self._array, "dtype", "")) == name:  # bfloat16 may be an extension's
            return self._array.dtype
        return getattr(self.module, name, None)

    def empty(self, shape: tuple[int, ...], dtype: Any, stream: int | None) -> Any:
        where = {"device": self._array.device} if hasattr(self._array, "device") else {}
        return self.module.empty(shape, dtype=dtype, **where)


class _CuPy(Library):
    frees_in_stream_order = True

    def current_stream(self) -> int:
        with self._array.device:
            return stream_handle(self.module.cuda.get_current_stream().ptr)

    def empty(self, shape: tuple[int, ...], dtype: Any, stream: int | None) -> Any:
        with self._array.device, self._using(stream):
            return self.module.empty(shape, dtype=dtype)

    def _using(self, stream: int | None) -> Any:
        cuda = self.module.cuda
        if stream == self.current_stream():
            return contextlib.nullcontext()
        if not stream:
            return cuda.Stream.null
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other
            return cuda.Stream.from_external(_Stream(stream))
        return cuda.ExternalStream(stream)


class _Stream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _Torch(Library):
    frees_in_stream_order = True

    def current_stream(self) -> int:
        return stream_handle(self.module.cuda.current_stream(self._array.device).cuda_stream)

    def empty(self, shape: tuple[int, ...], dtype: Any, stream: int | None) -> Any:
        if stream is None or stream == self.current_stream():
            return super().empty(shape, dtype, stream)
        cuda, device = self.module.cuda, self._array.device
        chosen = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        with cuda.stream(chosen):
            return super().empty(shape, dtype, stream)


def library_of(array: Any) -> Library:
    """Imports nothing: an array's library is loaded already."""
    for name, class_name, kind in (
        ("numpy", "ndarray", Library),
        ("cupy", "ndarray", _CuPy),
        ("torch", "Tensor", _Torch),
    ):
        module = sys.modules.get(name)
        if module is not None and isinstance(array, getattr(module, class_name)):
            return kind(module, array)
    namespace = getattr(array, "__array_namespace__", None)
    return Library(namespace() if namespace else None, array)
