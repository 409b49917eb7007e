"""Holds fused functions and FlexAttention's mods to eager PyTorch in float64."""

import math

import torch
from attention_checks import assert_rows_near

from attnc import _handles
from attnc.torch import flex_attention, fuse
from attnc.torch._trace import cache


def exact(item):
    is_float = isinstance(item, torch.Tensor) and item.is_floating_point()
    return item.double() if is_float else item


def check_fused(function, *args, **kwargs):
    got = fuse(function)(*args, **kwargs)
    assert_rows_near(got, function(*map(exact, args), **kwargs))
    return got


def on_every_score(mod, shape, device, *scores):
    """Calls a function of single elements as FlexAttention defines it."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    for axis in reversed(range(4)):
        dims = [0 if n == axis else None for n in range(4)]
        mod = torch.vmap(mod, in_dims=(*[0] * len(scores), *dims))
    with TransformGetItemToIndex():
        return mod(*scores, *(torch.arange(n, device=device) for n in shape))


def flex_scores(q, k, score_mod=None, mask_mod=None, scale=None):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    s = q.double() @ k.double().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod:
        s = on_every_score(score_mod, s.shape, s.device, s)
    if mask_mod:
        s = s.masked_fill(~on_every_score(mask_mod, s.shape, s.device), -math.inf)
    return s


def weighted(s, v):
    """A row with no visible key gives zeros."""
    return s.softmax(-1).nan_to_num() @ v.double().repeat_interleave(s.shape[1] // v.shape[1], 1)


def check_flex(q, k, v, **options):
    got = flex_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)
    assert_rows_near(got, weighted(flex_scores(q, k, **options), v))
    return got


class Work:
    """Counts the traces and the compiles since it was made."""

    def __init__(self, monkeypatch):
        self.traces = 0
        self._first = _handles.compile_text.cache_info().misses
        trace_call = cache.trace_call

        def counted(*args, **kwargs):
            self.traces += 1
            return trace_call(*args, **kwargs)

        monkeypatch.setattr(cache, "trace_call", counted)

    @property
    def compiles(self):
        return _handles.compile_text.cache_info().misses - self._first
