"""Holds gradients to eager PyTorch's in float64."""

import math

import torch
from serving_checks import scores_and_values
from variant_checks import exact

import attnc.torch as at

TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3}


def results_of(function, args):
    results = function(*args)
    return results if isinstance(results, tuple) else (results,)


def check_gradients(ours, eager, *args, of=None):
    """Of every float tensor, by default. Each row is held to its own size plus the mean's."""
    if of is None:
        of = [n for n, x in enumerate(args) if torch.is_tensor(x) and x.is_floating_point()]

    def leaves(convert):
        return [
            convert(x).detach().requires_grad_() if n in of else convert(x)
            for n, x in enumerate(args)
        ]

    given, doubled = leaves(lambda x: x), leaves(exact)
    outs, wanted_outs = results_of(ours, given), results_of(eager, doubled)
    upstream = [torch.randn_like(x) for x in outs]
    got = torch.autograd.grad(outs, [given[n] for n in of], upstream)
    want = torch.autograd.grad(wanted_outs, [doubled[n] for n in of], list(map(exact, upstream)))
    for n, x, y in zip(of, got, want, strict=True):
        assert (x.shape, x.dtype) == (args[n].shape, args[n].dtype)
        miss, size = (x.double() - y).norm(dim=-1), y.norm(dim=-1)
        assert size.any()
        assert (miss <= TOLERANCE[args[0].dtype] * (size + size.mean())).all(), f"argument {n}"
    return got


def check_fused(function, *args, deterministic=False, **options):
    fused = at.fuse(function, deterministic=deterministic)
    return check_gradients(fused, function, *args, **options)


def weights_of(s):
    """A row with no visible key gives zeros, and passes no gradient on."""
    empty = (s == -math.inf).all(-1, keepdim=True)
    return s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def attend(s, v):
    return weights_of(s) @ v.repeat_interleave(s.shape[1] // v.shape[1], 1)


def flash_reference(q, k, v, b=0, kept=1, **options):
    """Request `b`, on [tokens, heads, size]: its output, and its LSE with 0 for minus infinity."""
    s, v = scores_and_values(q, k, v, b, options)
    if (sinks := options.get("sinks")) is not None:
        s = torch.cat((s, sinks[:, None, None].expand(*s.shape[:2], 1)), -1)
    empty = (s == -math.inf).all(-1)
    lse = s.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, 0)
    return ((weights_of(s)[..., : len(k)] * kept) @ v).transpose(0, 1), lse
