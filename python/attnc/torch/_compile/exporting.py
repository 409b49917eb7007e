"""A call with mods, or of a fused function, as torch.export records it without Dynamo."""

import functools
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from attnc.torch._compile import op_calls
from attnc.torch._compile.described import Closure
from attnc.torch._compile.dynamo import flex_as_op, with_mods
from attnc.torch._compile.scripting import scripted

_is_fusing = ContextVar("is_fusing", default=False)


def _lifted(
    others: Sequence[Any], mod: Callable[..., Any], takes_score: bool, device: torch.device
) -> Closure:
    dtypes = [torch.float32] * takes_score + [torch.int64] * 4
    with disable_proxy_modes_tracing():
        indices = [torch.empty((), dtype=dtype, device=device) for dtype in dtypes]

    def body() -> Any:
        result = mod(*indices)
        return result if isinstance(result, Tensor) else torch.full((), result, device=device)

    closure, _ = scripted(body, device, others)
    places = {id(x): str(n) for n, x in enumerate(indices)}
    return closure._replace(captured=[places.get(id(x), x) for x in closure.captured])


def _fuse(fused: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    body = functools.partial(fused.__wrapped__, *args, **options)
    if _is_fusing.get():
        return body()
    given = tree_leaves((args, options))
    device = next(x.device for x in given if isinstance(x, Tensor))
    token = _is_fusing.set(True)
    try:
        closure, result = scripted(body, device, given)
    finally:
        _is_fusing.reset(token)
    settings = {"schedule": fused._schedule, "deterministic": fused._deterministic}
    leaves, structure = tree_flatten(result)
    draws = sum(op_calls.is_random(name) for _, name, *_ in json.loads(closure.digest)[1])
    distinct = dict.fromkeys(id(x) for x in leaves if x is not None)
    found = dict(zip(distinct, op_calls.fused_as_op(closure, settings, draws), strict=True))
    return tree_unflatten([found.get(id(x)) for x in leaves], structure)


def exported(name: str, function: Any, args: Any, options: dict[str, Any]) -> Any:
    """`function(*args, **options)`, where `name` is what `described` knows it as."""
    if name == "fuse":
        return _fuse(function, args, options)
    given = (*args[0], *args[1]) if name in ("flash", "merge") else args
    lift = functools.partial(_lifted, given)
    if name == "flex":
        return flex_as_op(args, dict(options), lift)
    results = with_mods(name, args, dict(options), given[0].device, lift)
    return results if name == "flash" else results[0] if len(results) == 1 else tuple(results)
