"""The C API's kernels and calls as objects. Knows no tensor library."""

import functools
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_int64, c_size_t, c_void_p, sizeof
from typing import NamedTuple

from attnc import _library as c
from attnc._errors import InvalidArgumentError
from attnc._library import check, library

ElementType = tuple[int, int]  # DLPack's code, and bits
Place = tuple[int, int]  # DLPack's device type, and the device's ordinal


class Layout(NamedTuple):
    """A tensor without its address. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Attention(NamedTuple):
    """What is compiled into a standard attention kernel."""

    dtype: ElementType
    causal: int
    head_size: int
    value_size: int
    group_size: int
    value_group_size: int
    return_lse: bool
    positive_scale: bool
    query_length_hint: int
    key_length_hint: int


class Handle:
    """Owns what `create` makes."""

    def __init__(
        self, create: Callable[..., int], destroy: Callable[[c_void_p], None], *arguments: object
    ) -> None:
        self._destroy = destroy
        self.pointer = c_void_p()
        check(create(*arguments, byref(self.pointer)))

    def __del__(self) -> None:
        self._destroy(self.pointer)


def length_class(length: int) -> int:
    return int(library.attnc_length_class(length))


@functools.lru_cache(maxsize=512)
def compile_attention(attention: Attention, place: Place, schedule: str | None) -> Handle:
    """A kernel that takes any scale of the sign that `attention` allows."""
    fields = attention._asdict() | {"dtype": c.DType(*attention.dtype, 1)}
    # The default scale is positive, and a scale of zero gives the kernel for all others.
    fields["has_scale"] = not fields.pop("positive_scale")
    graph = Handle(
        library.attnc_graph_create_attention,
        library.attnc_graph_destroy,
        c.AttentionOptions(sizeof(c.AttentionOptions), **fields),
    )
    return _compile(graph, place, schedule)


@functools.lru_cache(maxsize=512)
def compile_text(text: str, place: Place, schedule: str | None) -> Handle:
    source = text.encode()
    graph = Handle(
        library.attnc_graph_parse, library.attnc_graph_destroy, source, len(source), b"traced.mlir"
    )
    return _compile(graph, place, schedule)


def _compile(graph: Handle, place: Place, schedule: str | None) -> Handle:
    if schedule is not None and (not isinstance(schedule, str) or "\0" in schedule):
        raise InvalidArgumentError(
            f"schedule is {schedule!r}; use a string such as 'blockM=128,blockN=64'"
        )
    c.add_packaged_nvrtc()
    options = c.CompileOptions(
        sizeof(c.CompileOptions), c.Device(*place), None, schedule.encode() if schedule else None
    )
    kernel = Handle(library.attnc_compile, library.attnc_kernel_destroy, graph.pointer, options)
    c.warn_of_notices()
    return kernel


class Call(Handle):
    """A kernel with its tensors' layouts and its scalars bound."""

    def __init__(
        self,
        kernel: Handle,
        place: Place,
        tensors: Sequence[tuple[ElementType, Layout]],
        scalars: Sequence[float],
    ) -> None:
        described = [
            c.Tensor(
                device=c.Device(*place),
                ndim=len(shape),
                dtype=c.DType(*dtype, 1),
                shape=(c_int64 * len(shape))(*shape),
                strides=(c_int64 * len(shape))(*strides),
            )
            for dtype, (shape, strides) in tensors
        ]
        arguments = c.Arguments(
            sizeof(c.Arguments),
            (c.Tensor * len(described))(*described),
            len(described),
            (c_double * len(scalars))(*scalars),
            len(scalars),
        )
        super().__init__(
            library.attnc_call_create, library.attnc_call_destroy, kernel.pointer, arguments
        )

    def workspace_size(self, addresses: bytes | None = None) -> int:
        """For these addresses, or else for any that are multiples of 16."""
        size = c_size_t()
        check(library.attnc_call_workspace_size(self.pointer, addresses, byref(size)))
        return size.value
