"""A compiled graph, and one call of it."""

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from attnc import _library as c
from attnc._arrays import dlpack
from attnc._arrays.dlpack import CPU, ELEMENT_TYPES, Borrowed, describe
from attnc._arrays.libraries import library_of, stream_handle
from attnc._arrays.signature import Parameter, Signature
from attnc._errors import InvalidArgumentError
from attnc._handles import Call, Kernel, Place, tuners

_checked_call = functools.lru_cache(maxsize=256)(Call)


class CompiledGraph:
    """What `compile_graph` and `compile_attention` return. Threads may share one."""

    def __init__(self, kernel: Kernel, place: Place) -> None:
        self._kernel, self._place = kernel, place
        self._signature = Signature(kernel)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The inputs, then the outputs, then the scalars."""
        return self._signature.parameters

    def __call__(
        self, /, *inputs: Any, stream: Any = None, workspace: Any = None, **named: Any
    ) -> Any:
        """Runs the graph, and returns its output, or a tuple if it has several.

        Inputs go by position or name; scalars and outputs by name. Outputs and a workspace that
        aren't given come from the first input's library. On a GPU the work is queued on `stream`,
        by default that library's current one.
        """
        launch = _Launch(self._kernel, self._place, self._signature, inputs, named, stream)
        outputs = launch.run(workspace)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def workspace_size(self, /, *inputs: Any, stream: Any = None, **named: Any) -> int:
        """The bytes of workspace that a call with these arguments needs."""
        launch = _Launch(self._kernel, self._place, self._signature, inputs, named, stream)
        call, addresses = launch.bind()
        return call.workspace_size(addresses)

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self.parameters)
        return f"<attnc.CompiledGraph ({names}) for {describe(self._place)}>"


class _Launch:
    def __init__(
        self,
        kernel: Kernel,
        compiled_for: Place,
        signature: Signature,
        positional: Sequence[Any],
        named: Mapping[str, Any],
        stream: Any,
    ) -> None:
        self._kernel, self._signature = kernel, signature
        self._arrays, self._scalars = signature.match(positional, named)
        self._first, first = next(iter(self._arrays.items()))
        self._place = dlpack.place_of(self._first, first)
        if self._place[0] != compiled_for[0]:
            raise InvalidArgumentError(
                f"'{self._first}' is on {describe(self._place)}, but the graph was compiled for "
                f"{describe(compiled_for)}; compile it with device='{describe(self._place)}'"
            )
        self._library = library_of(first)
        self._stream = self._choose_stream(stream)
        self._borrowed = {
            p.name: self._borrow(p.name, self._arrays[p.name], written=p.role != "input")
            for p in signature.parameters
            if p.name in self._arrays
        }
        shapes = [self._borrowed[p.name].layout.shape for p in signature.inputs]
        self._unmade = {
            p: shape
            for p, shape in zip(signature.outputs, signature.output_shapes(shapes), strict=True)
            if p.name not in self._arrays
        }
        for p, shape in self._unmade.items():
            self._borrowed[p.name] = Borrowed(
                0, ELEMENT_TYPES[p.dtype], dlpack.compact(shape), None
            )

    def _choose_stream(self, stream: Any) -> int | None:
        if self._place != CPU:
            return self._library.current_stream() if stream is None else stream_handle(stream)
        if stream is not None:
            raise InvalidArgumentError("the CPU has no streams; leave stream out")
        return None

    def _borrow(self, name: str, array: Any, *, written: bool) -> Borrowed:
        if (place := dlpack.place_of(name, array)) != self._place:
            raise InvalidArgumentError(
                f"'{name}' is on {describe(place)}, but '{self._first}' is on "
                f"{describe(self._place)}; put all on one device"
            )
        return dlpack.borrow(name, array, self._stream, written=written)

    def bind(self) -> tuple[Call, bytes]:
        """Checks the tensors against the graph. Also gives their packed addresses."""
        tensors = [self._borrowed[p.name] for p in self._signature.inputs + self._signature.outputs]
        layouts = tuple((tensor.dtype, tensor.layout) for tensor in tensors)
        call = _checked_call(self._kernel, self._place, layouts, self._scalars)
        return call, struct.pack(f"{len(tensors)}P", *(tensor.address for tensor in tensors))

    def _make_output(self, output: Parameter, shape: tuple[int, ...]) -> None:
        name, library = output.name, self._library
        if library.module is None or (dtype := library.dtype(output.dtype)) is None:
            raise InvalidArgumentError(
                f"the library of '{self._first}' can't make the output '{name}'; pass a "
                f"{list(shape)} {output.dtype} array as {name}=..."
            )
        self._arrays[name] = library.empty(shape, dtype, self._stream)
        self._borrowed[name] = self._borrow(name, self._arrays[name], written=True)

    def _borrow_workspace(self, workspace: Any, needed: int) -> tuple[Borrowed, int]:
        if workspace is None:
            if not self._library.frees_in_stream_order:
                raise InvalidArgumentError(
                    f"this call needs a workspace, which the library of '{self._first}' might "
                    f"reuse too early; pass an array of {needed} bytes as workspace=..., and keep "
                    "it until the stream has finished"
                )
            workspace = self._library.empty((needed,), self._library.dtype("uint8"), self._stream)
        borrowed = self._borrow("workspace", workspace, written=True)
        shape, strides = borrowed.layout
        wanted = dlpack.compact(shape).strides
        if any(size > 1 and a != b for size, a, b in zip(shape, strides, wanted, strict=True)):
            raise InvalidArgumentError(
                f"the workspace has the strides {list(strides)}; pass a contiguous array"
            )
        _, bits, lanes = borrowed.dtype
        return borrowed, math.prod(shape) * bits * lanes // 8

    def run(self, workspace: Any) -> list[Any]:
        call, addresses = self.bind()  # first, so that wrong inputs allocate nothing
        if self._unmade:
            for output, shape in self._unmade.items():
                self._make_output(output, shape)
            call, addresses = self.bind()
        if tuners and self._place != CPU:
            tuners[-1](call, memoryview(addresses).cast("P"))
        needed = call.workspace_size(addresses)
        address = size = 0
        if needed or workspace is not None:
            held, size = self._borrow_workspace(workspace, needed)
            address = held.address
        c.check(c.library.attnc_call_launch(call.pointer, addresses, address, size, self._stream))
        return [self._arrays[output.name] for output in self._signature.outputs]
