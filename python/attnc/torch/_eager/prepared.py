"""Attention on tensors of one set of shapes and strides, with all that they decide worked out."""

import functools
import math

import torch
from torch import Tensor

from attnc import _library as c
from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc._handles import Attention, Layout, compile_attention, length_class
from attnc.torch._eager.arguments import FLOATS
from attnc.torch._eager.dropout import SEED, draw_seed
from attnc.torch._eager.flops import standard_work
from attnc.torch._eager.launcher import (
    DTYPES,
    Launcher,
    Output,
    are_transforms_active,
    place_of,
    twin,
)
from attnc.torch._eager.layouts import (
    attention_shapes,
    compact,
    expanded,
    output_layout,
    with_one_batch,
)

_SMALLEST_FLOAT, _LARGEST_FLOAT = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def check_kinds(query: object, key: object, value: object) -> None:
    """Refuses all but plain tensors."""
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise UnsupportedError(f"{name} is nested or sparse; pass a dense tensor")


def _check_devices(query: Tensor, key: Tensor, value: Tensor) -> None:
    device = query.device
    if not device == key.device == value.device:
        raise InvalidArgumentError(
            f"query is on {device}, key on {key.device} and value on {value.device}; "
            "put all on one device"
        )


def _check_dtypes(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.dtype == key.dtype == value.dtype:
        raise InvalidArgumentError(
            f"query is {query.dtype}, key {key.dtype} and value {value.dtype}; "
            "give all the same dtype"
        )
    if query.dtype == torch.float8_e4m3fn:
        raise UnsupportedError("FP8 inputs need descales; pass them to attnc.torch.flash_attn_func")
    if query.dtype not in FLOATS:
        raise UnsupportedError(
            f"{query.dtype} inputs are not supported; cast them to torch.bfloat16, torch.float16 "
            "or torch.float32"
        )


def check_scale(scale: float | None) -> None:
    if scale is not None and not math.fabs(scale) <= _LARGEST_FLOAT:
        raise InvalidArgumentError(f"scale is {scale}; it must be finite as a float32")


def checked_operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three after autocasting. The tracer checks their shapes and devices."""
    if not type(query) is type(key) is type(value) is Tensor:
        check_kinds(query, key, value)
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    _check_dtypes(query, key, value)
    return query, key, value


def trains(*tensors: Tensor) -> bool:
    """Such a call also asks for the LSE, which saves its backward a pass over the scores."""
    needed = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return needed or are_transforms_active()


def _merged(layout: Layout, inner: int = 3) -> Layout:
    merged = with_one_batch(layout, inner)
    assert merged is not None
    return merged


class PreparedAttention:
    """Checks and compiles once. Calling it only allocates the results and launches."""

    def __init__(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        *,
        dropout: float,
        causal: bool,
        scale: float | None,
        grouped: bool,
        return_lse: bool,
        schedule: str | None,
    ) -> None:
        check_kinds(*inputs)
        _check_devices(*inputs)
        place = place_of(inputs[0].device)
        _check_dtypes(*inputs)
        check_scale(scale)

        given = [Layout(tuple(tensor.shape), tensor.stride()) for tensor in inputs]
        shapes = attention_shapes(given[0].shape, given[1].shape, given[2].shape, grouped)
        views = [with_one_batch(expanded(*pair)) for pair in zip(given, shapes, strict=True)]
        # An input whose batch dimensions no single stride steps over is copied at each call.
        self._copied = {n: shapes[n] for n, view in enumerate(views) if view is None}
        q, k, v = (view or _merged(compact(shapes[n])) for n, view in enumerate(views))
        self.broadcasts = any(a.shape != b for a, b in zip(given, shapes, strict=True))
        out = output_layout(given[0], (*shapes[0][:-1], v.shape[3]))

        dtype = inputs[0].dtype
        tensors = [(dtype, layout) for layout in (q, k, v, _merged(out))]
        self._drops = bool(dropout)
        if dropout:
            tensors.insert(3, SEED)
        outputs: list[Output] = [(*out, dtype)]
        if return_lse:
            lse = compact(shapes[0][:-1])
            tensors.append((torch.float32, _merged(lse, inner=2)))
            outputs.append((*lse, torch.float32))
        attention = Attention(
            dtype=DTYPES[dtype],
            causal=c.CAUSAL_TOP_LEFT if causal else c.CAUSAL_NONE,
            head_size=q.shape[3],
            value_size=v.shape[3],
            group_size=q.shape[1] // k.shape[1] if k.shape[1] else 1,
            value_group_size=q.shape[1] // v.shape[1] if v.shape[1] else 1,
            return_lse=return_lse,
            positive_scale=scale is None or scale >= _SMALLEST_FLOAT,
            query_length_hint=length_class(q.shape[2]),
            key_length_hint=length_class(k.shape[2]),
            dropout=self._drops,
        )
        kernel = compile_attention(attention, place, schedule)
        scalars = [] if scale is None else [scale]
        if dropout:
            scalars = [q.shape[3] ** -0.5 if scale is None else scale, dropout]
        counter = functools.partial(standard_work, v.shape[3])
        self._launcher = Launcher(kernel, inputs[0].device, tensors, scalars, outputs, counter)

    def for_keys(self, key: Tensor, value: Tensor) -> "PreparedAttention":
        """For a key and a value with other strides, and another length of the same class."""
        other, launcher = twin(self), self._launcher
        layouts = {}
        for n, tensor in (1, key), (2, value):
            shape, (_, *strides) = tensor.shape, tensor.stride()
            layouts[n] = Layout(tuple(shape), (tensor.stride(0) if shape[0] != 1 else 0, *strides))
        other._launcher = launcher.changed(layouts, launcher.scalars)
        return other

    def _operands(self, *given: Tensor) -> list[Tensor]:
        return [
            tensor.expand(self._copied[n]).contiguous() if n in self._copied else tensor
            for n, tensor in enumerate(given)
        ]

    def run_recorded(
        self, query: Tensor, key: Tensor, value: Tensor, deterministic: bool
    ) -> list[Tensor]:
        from attnc.torch._eager.autograd import launch_recorded

        inputs = self._operands(query, key, value)
        if self._drops:
            inputs.append(draw_seed(query.device))
        return launch_recorded(self._launcher, [(x, 0) for x in inputs], deterministic)

    def run(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if self._copied:
            query, key, value = self._operands(query, key, value)
        q, k, v = query.data_ptr(), key.data_ptr(), value.data_ptr()
        addresses = [q, k, v]
        if self._drops:
            seed = draw_seed(query.device)
            addresses.append(seed.data_ptr())
        results = self._launcher.launch(addresses, (q | k | v) & 15 == 0)
        return results[0] if len(results) == 1 else (results[0], results[1])
