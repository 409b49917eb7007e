"""The C API's kernels and calls as objects. Knows no tensor library."""

import functools
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_double, c_int64, c_size_t, c_void_p, sizeof
from typing import NamedTuple

from attnc import _library as c
from attnc._errors import InvalidArgumentError
from attnc._library import check, library

MAX_HEAD_SIZE = 512  # that the library takes, but for a latent cache

ElementType = tuple[int, int, int]  # DLPack's code, bits and lanes
Place = tuple[int, int]  # DLPack's device type, and the device's ordinal


class Layout(NamedTuple):
    """A tensor without its address. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


# Two classes of the number of lists of chosen keys. Few must be split to fill a GPU.
FEW_LISTS, MANY_LISTS = 64, 512


class Format(NamedTuple):
    """How queries, keys or values are stored."""

    codes: int = c.CODES_PLAIN
    scales: int = c.SCALES_NONE
    group_size: int = 0
    scale_dtype: tuple[int, ...] = ()


class Attention(NamedTuple):
    """What is compiled into a standard attention kernel. An empty type means the default."""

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
    align_bottom_right: bool = False
    window_left: int = -1  # 0 where a launch passes one
    window_right: int = -1
    softcap: float = 0  # 1 where a launch passes one
    alibi: bool = False
    slopes_by_request: bool = False
    sinks: bool = False
    sink_dtype: tuple[int, ...] = ()
    rotary: int = c.ROTARY_NONE
    rotary_size: int = 0
    angle_dtype: tuple[int, ...] = ()
    key_layout: int = c.KEYS_DENSE
    page_size: int = 0
    key_lengths: int = c.LENGTHS_EACH
    slots: bool = False
    left_pads: bool = False
    packed_queries: bool = False
    key_format: Format = Format()
    value_format: Format = Format()
    append: bool = False
    hold_query_positions: bool = False
    latent: bool = False
    return_key_weights: bool = False
    batch_invariant: bool = False
    extra_inputs: bytes | None = None
    score_region: bytes | None = None
    mask_region: bytes | None = None
    dropout: float = 0  # 1 where a launch passes one
    query_format: Format = Format()
    int8_products: bool = False
    chunk_size: int = 0
    used_queries: bool = False
    used_keys: bool = False
    packed_new_keys: bool = False
    append_codes: bool = False
    batch_hint: int = 0
    tail_size: int = 0
    like_flash_mla: bool = False
    return_max_scores: bool = False

    def options(self) -> c.AttentionOptions:
        fields = self._asdict()
        # The default scale is positive, and a scale of zero gives the kernel for all others.
        fields["has_scale"] = not fields.pop("positive_scale")
        return c.AttentionOptions(sizeof(c.AttentionOptions), has_window=True, **fields)


class Write(NamedTuple):
    """What is compiled into a kernel that writes rows to a pool."""

    dtype: ElementType
    slot_dtype: ElementType
    head_size: int
    key_format: Format
    value_size: int = 0
    value_format: Format = Format()
    latent: bool = False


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

    def __deepcopy__(self, memo: object = None) -> "Handle":
        """What it owns never changes, and must be destroyed only once."""
        return self

    __copy__ = __deepcopy__


class Kernel(Handle):
    def __init__(self, graph: Handle, options: c.CompileOptions) -> None:
        self.graph, self.has_schedule = graph, bool(options.schedule)
        super().__init__(
            library.attnc_compile, library.attnc_kernel_destroy, graph.pointer, options
        )

    def parameter(self, index: int) -> c.Parameter:
        read = c.Parameter()
        check(library.attnc_kernel_parameter_sized(self.pointer, index, read, sizeof(read)))
        return read

    @functools.cached_property
    def names(self) -> tuple[list[str], list[str]]:
        """Of the input tensors and of the scalars, in the order in which a launch takes them."""
        inputs: list[str] = []
        scalars: list[str] = []
        for index in range(library.attnc_kernel_parameter_count(self.pointer)):
            parameter = self.parameter(index)
            if parameter.role != c.ROLE_OUTPUT:
                names = scalars if parameter.role == c.ROLE_SCALAR else inputs
                names.append(parameter.name.decode())
        return inputs, scalars


def length_class(length: int) -> int:
    return int(library.attnc_length_class(length))


def query_length_class(length: int) -> int:
    return int(library.attnc_query_length_class(length))


@functools.lru_cache(maxsize=512)
def compile_attention(attention: Attention, place: Place, schedule: str | None) -> Kernel:
    """A kernel that takes any scale of the sign that `attention` allows."""
    create = library.attnc_graph_create_attention
    return _compile(
        Handle(create, library.attnc_graph_destroy, attention.options()), place, schedule
    )


@functools.lru_cache(maxsize=512)
def compile_merge(dtype: ElementType, parts: int, value_size: int, place: Place) -> Kernel:
    options = c.MergeOptions(sizeof(c.MergeOptions), dtype, parts, value_size)
    graph = Handle(library.attnc_graph_create_merge, library.attnc_graph_destroy, options)
    return _compile(graph, place, None)


@functools.lru_cache(maxsize=512)
def compile_write(write: Write, place: Place) -> Kernel:
    options = c.WriteOptions(sizeof(c.WriteOptions), **write._asdict())
    graph = Handle(library.attnc_graph_create_write, library.attnc_graph_destroy, options)
    return _compile(graph, place, None)


def _parsed(text: str) -> Handle:
    source = text.encode()
    return Handle(
        library.attnc_graph_parse, library.attnc_graph_destroy, source, len(source), b"traced.mlir"
    )


@functools.lru_cache(maxsize=512)
def compile_text(text: str, place: Place, schedule: str | None) -> Kernel:
    return _compile(_parsed(text), place, schedule)


@functools.lru_cache(maxsize=512)
def backward_graph(forward: Handle, inputs: tuple[str, ...], deterministic: bool) -> Handle:
    names = (c_char_p * len(inputs))(*(name.encode() for name in inputs))
    create = library.attnc_graph_create_backward
    return Handle(
        create, library.attnc_graph_destroy, forward.pointer, names, len(inputs), deterministic
    )


@functools.lru_cache(maxsize=512)
def backward_passes(text: str, inputs: tuple[str, ...]) -> int:
    """The passes over the scores for the gradients of `inputs`, before any share a kernel."""
    graph = backward_graph.__wrapped__(_parsed(text), inputs, False)
    return int(library.attnc_graph_text(graph.pointer).count(b" = attn.attention "))


@functools.lru_cache(maxsize=512)
def compile_backward(
    forward: Handle, inputs: tuple[str, ...], deterministic: bool, place: Place
) -> Kernel:
    return _compile(backward_graph(forward, inputs, deterministic), place, None)


def _compile(graph: Handle, place: Place, schedule: str | None) -> Kernel:
    if schedule is not None and (not isinstance(schedule, str) or "\0" in schedule):
        raise InvalidArgumentError(
            f"schedule is {schedule!r}; use a string such as 'blockM=128,blockN=64'"
        )
    c.add_packaged_nvrtc()
    options = c.CompileOptions(
        sizeof(c.CompileOptions), c.Device(*place), None, schedule.encode() if schedule else None
    )
    kernel = Kernel(graph, options)
    c.warn_of_notices()
    return kernel


class Call(Handle):
    """A kernel with its tensors' layouts and its scalars bound."""

    def __init__(
        self,
        kernel: Kernel,
        place: Place,
        tensors: Sequence[tuple[ElementType, Layout]],
        scalars: Sequence[float],
    ) -> None:
        described = [
            c.Tensor(
                device=c.Device(*place),
                ndim=len(shape),
                dtype=dtype,
                shape=(c_int64 * len(shape))(*shape),
                strides=(c_int64 * len(shape))(*strides),
            )
            for dtype, (shape, strides) in tensors
        ]
        self.kernel = kernel
        self._arguments = c.Arguments(
            sizeof(c.Arguments),
            (c.Tensor * len(described))(*described),
            len(described),
            (c_double * len(scalars))(*scalars),
            len(scalars),
        )
        super().__init__(
            library.attnc_call_create, library.attnc_call_destroy, kernel.pointer, self._arguments
        )

    def workspace_size(self, addresses: bytes | None = None) -> int:
        """For these addresses, or else for any that are multiples of 16."""
        size = c_size_t()
        check(library.attnc_call_workspace_size(self.pointer, addresses, byref(size)))
        return size.value

    def arguments_at(self, addresses: Sequence[int]) -> c.Arguments:
        tensors = (c.Tensor * len(addresses))(*self._arguments.tensors[: len(addresses)])
        for tensor, address in zip(tensors, addresses, strict=True):
            tensor.data = address
        arguments = c.Arguments.from_buffer_copy(self._arguments)
        arguments.tensors = tensors
        return arguments

    def check_requests(self, attention: Attention, addresses: Sequence[int]) -> None:
        """Waits for the device, and raises if a request's offsets, length or pages are wrong."""
        arguments = self.arguments_at(addresses)
        check(library.attnc_check_requests(attention.options(), self.kernel.pointer, arguments))


# One for each open `attnc.tuning` block. The last is shown each GPU launch, and its addresses.
tuners: list[Callable[[Call, Sequence[int]], None]] = []

# Each empties a table that holds kernels.
forgetters: list[Callable[[], None]] = [
    cached.cache_clear
    for cached in (compile_attention, compile_write, compile_text, compile_backward)
]


def forget_kernels() -> None:
    """Makes later calls ask the library again, which may now have a tuned schedule."""
    for forget in forgetters:
        forget()
