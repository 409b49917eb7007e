"""Runs any kernel under autograd, with the backward pass that the compiler derives for it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidGraphError, UnsupportedError
from attnc._handles import Layout, backward_graph, compile_backward
from attnc.torch._eager.arguments import as_given
from attnc.torch._eager.constants import buffer_for
from attnc.torch._eager.launcher import Launcher, are_transforms_active, place_of
from attnc.torch._eager.layouts import compact
from attnc.torch._eager.tape import supplied
from attnc.torch._eager.transforms import Forward

_MAX_TENSORS = 64
# Within a backward op: what the forward launch gave.
saved_results: ContextVar[Sequence[Tensor] | None] = ContextVar("saved_results", default=None)


def _permuted(tensor: Tensor, layout: Layout) -> Tensor | None:
    """If `layout` only reorders the tensor's axes, and adds or drops some of size 1."""
    own = dict(enumerate(zip(tensor.shape, tensor.stride(), strict=True)))
    order = []
    for axis in zip(*layout, strict=True):
        if axis[0] != 1:
            order.append(next((n for n, x in own.items() if x == axis), -1))
            own.pop(order[-1], None)
    if -1 in order or any(size != 1 for size, _ in own.values()):
        return None
    return tensor.permute(*order, *own).view(layout.shape) if tensor.ndim else None


def _repeats(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _view(tensor: Tensor, layout: Layout, offset: int) -> Tensor:
    """`tensor` as the kernel sees it, `offset` bytes on. Autograd follows the view back."""
    shape, strides = layout
    if not offset and (view := _permuted(tensor, layout)) is not None:
        return view
    if tensor.is_leaf and tensor.requires_grad and _repeats(tensor):  # as_strided would average
        raise UnsupportedError("an expanded leaf can't get its gradient here; make it contiguous")
    if min(strides, default=0) < 0:
        raise UnsupportedError("a gradient can't pass through a flip; flip outside the function")
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset // tensor.itemsize)


def _as_written(tensor: Tensor, strides: Sequence[int], written: Layout) -> Tensor:
    """An output or its gradient, whatever its strides are by now, as the kernel saw the output."""
    tensor = tensor.resolve_neg()
    if tensor.shape == written.shape and tuple(strides) == written.strides:
        return tensor
    if tensor.stride() != tuple(strides):
        tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return _view(tensor, written, 0)


@cache
def _zero(dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    with torch._C._DisableTorchDispatch():
        zero = torch.zeros((), dtype=dtype, device="cpu")
        return buffer_for(zero, device) if device.type == "cuda" else partial(zero.to, device)


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The gradient of an unused result. That is usually the LSE, and then it costs no launch."""
    if len(shape) == 4:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    return supplied(_zero(dtype, device)).expand(*shape)


def _run(launcher: Launcher, inputs: Sequence[Tensor]) -> list[Tensor]:
    addresses = [tensor.data_ptr() for tensor in inputs]
    return launcher.launch(addresses, not any(address % 16 for address in addresses))


def _gradient_layout(tensor: Tensor) -> Layout:
    """Its leading axes in the order of `torch.empty_like`, which compiled code expects."""
    if tensor.ndim != 4 or _repeats(tensor):
        return compact(tensor.shape)
    return compact(tensor.shape, [*sorted(range(3), key=lambda axis: -tensor.stride()[axis]), 3])


def _gradients(
    forward: Launcher,
    names: tuple[str, ...],
    deterministic: bool,
    given: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    """Of `inputs`, which have these names. `given` are the backward graph's inputs."""
    key = names, deterministic, *(tensor.stride() for tensor in given)
    launcher = forward.backward.get(key)
    if launcher is None:
        device = given[0].device
        layouts = [*map(_gradient_layout, inputs)]
        results = [(x.dtype, layout) for x, layout in zip(inputs, layouts, strict=True)]
        launcher = forward.backward[key] = Launcher(
            compile_backward(forward.kernel.graph, names, deterministic, place_of(device)),
            device,
            [(x.dtype, as_given(x)) for x in given] + results,
            forward.scalars,
            [(*layout, dtype) for dtype, layout in results],
            forward.counter,
            is_backward=True,
        )
    return _run(launcher, given)


def _backward(
    launcher: Launcher,
    deterministic: bool,
    needed: Sequence[bool],
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients of the `needed` inputs. `saved` are the inputs, and then the outputs."""
    inputs, outputs = saved[: len(needed)], saved[len(needed) :]
    places = list(zip(launcher.outputs, launcher.tensors[len(needed) :], strict=True))
    results = [
        _zeros(written.shape, dtype, inputs[0].device)
        if tensor is None
        else _as_written(tensor, strides, written)
        for tensor, ((_, strides, dtype), (_, written)) in zip(
            (*outputs, *upstream), 2 * places, strict=True
        )
    ]
    names = tuple(compress(launcher.kernel.names[0], needed))
    wanted = list(compress(inputs, needed))
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    return _gradients(launcher, names, deterministic, (*inputs, *results), wanted)


def _suffices(saved: Sequence[Tensor], launcher: Launcher) -> bool:
    """An op lacks an LSE if it was exported with no gradients, or at another head size."""
    pairs = zip(saved, launcher.outputs, strict=False)
    fits = all(x.shape == shape for x, (shape, _, _) in pairs if x.ndim == len(shape) == 1)
    return fits and len(saved) >= len(launcher.outputs)


def _as_launched(saved: Sequence[Tensor], launcher: Launcher) -> list[Tensor]:
    """A head's maximum is saved without those of its rows, which no gradient reads."""
    outputs = [x.detach() for x in saved]
    for n, (shape, _, _) in enumerate(launcher.outputs[: len(saved)]):
        if outputs[n].ndim < len(shape):
            outputs[n] = outputs[n].new_full(shape, torch.nan)
    return outputs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launcher: Launcher, deterministic: bool, *inputs: Tensor) -> Any:
        saved = saved_results.get()
        if saved and _suffices(saved, launcher):
            outputs = _as_launched(saved, launcher)
        else:
            outputs = _run(launcher, inputs)
        ctx.launcher, ctx.deterministic = launcher, deterministic
        ctx.save_for_backward(*inputs, *outputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError("attnc has no second derivative; leave create_graph=True out")
        needed = ctx.needs_input_grad[2:]
        found = iter(
            _backward(ctx.launcher, ctx.deterministic, needed, ctx.saved_tensors, upstream)
        )
        return None, None, *(next(found) if need else None for need in needed)


def launch_recorded(
    launcher: Launcher, sources: Sequence[tuple[Tensor, int]], deterministic: bool = False
) -> list[Tensor]:
    """`sources` has, for each of the kernel's inputs, a tensor and an offset into it in bytes."""
    inputs = [
        _view(tensor, layout, offset)
        for (tensor, offset), (_, layout) in zip(sources, launcher.tensors, strict=False)
    ]
    named = zip(launcher.kernel.names[0], inputs, strict=True)
    names = tuple(name for name, tensor in named if tensor.requires_grad)
    is_transformed = are_transforms_active()
    if not names and not is_transformed:
        return _run(launcher, inputs)
    if (count := len(inputs) + 2 * len(launcher.outputs) + len(names)) > _MAX_TENSORS:
        raise UnsupportedError(
            f"the backward pass needs {count} tensors, and a kernel takes {_MAX_TENSORS}; stack "
            "the captured tensors into one, or detach some"
        )
    try:  # so that a refusal comes from this call
        if names:
            backward_graph(launcher.kernel.graph, names, deterministic)
    except InvalidGraphError as error:
        reason = str(error).splitlines()[0].partition("error: ")[2]
        raise UnsupportedError(
            f"an input requires a gradient, but attnc {reason}; detach it, or use torch.no_grad()"
        ) from None
    if is_transformed:
        passes = partial(_run, launcher), partial(_backward, launcher, deterministic)
        return list(Forward.apply(*passes, *inputs))  # type: ignore[no-untyped-call]
    function: Any = _Attention
    return list(function.apply(launcher, deterministic, *inputs))


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, results: list[Tensor], *inputs: Tensor) -> Any:
        ctx.name = name
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise UnsupportedError(
            f"{ctx.name} has no gradient; train on plain sequences, or detach it"
        )


def without_gradient(name: str, results: list[Tensor], given: Sequence[object]) -> list[Tensor]:
    """Inference may run outside no_grad(), so only a backward pass through these is refused."""
    function: Any = _Refusal
    return list(function.apply(name, results, *(x for x in given if isinstance(x, Tensor))))
