"""Compiles one layer, compares it with eager PyTorch, and gives the verdict."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import attnc.torch

# Beside float32, an error may be twice eager PyTorch's, and these shares of the tensor's own size
# and of the largest's. A gradient that is zero but for rounding needs the last.
FACTOR, OWN_SHARE, LARGEST_SHARE = 2, 1e-2, 1e-3


class Layer(NamedTuple):
    module: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


Build = Callable[[], Layer]


class Result(NamedTuple):
    name: str
    # "taken" if all of its attentions were, "left" with a reason, "not found" if the back end saw
    # none, "WRONG", or "not run" where no way is known to run it small without attnc.
    verdict: str
    note: str = ""


def reason_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def is_float(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def _output(module: Any, args: Any, options: Any) -> Tensor:
    """Any weights that it returns come later, and go unused."""
    first: Tensor = next(filter(is_float, tree_leaves(module(*args, **options))))
    return first


def output_and_gradients(
    layer: Layer, dtype: torch.dtype, call: Callable[..., Tensor] = _output
) -> list[Tensor]:
    """From the same numbers in any type. Masks and positions get no gradient."""

    def converted(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        own = x.detach().to(dtype if x.dtype == torch.bfloat16 else x.dtype, copy=True)
        return own.requires_grad_(bool((x.abs() < 1e3).all() and (x != x.round()).any()))

    module = layer.module.to(dtype)  # not a copy, whose closures would reach the original
    for part in module.modules():  # timm keeps a bias here, with its graph
        vars(part).get("attention_bias_cache", {}).clear()
    given = tree_map_only(Tensor, converted, (layer.args, layer.options))
    leaves = [*module.parameters(), *filter(is_float, tree_leaves(given))]
    torch.manual_seed(0)
    out = call(module, *given).float()
    loss = (out * torch.arange(out.numel()).view(out.shape).cos()).sum()
    wanted = [x for x in leaves if x.requires_grad]
    return [out.detach(), *torch.autograd.grad(loss, wanted, materialize_grads=True)]


def _mismatch(ours: list[Tensor], eager: list[Tensor], exact: list[Tensor]) -> str | None:
    largest = max(x.norm() for x in exact[1:])
    for n, (got, plain, want) in enumerate(zip(ours, eager, exact, strict=True)):
        floor = OWN_SHARE * want.norm() + (LARGEST_SHARE * largest if n else 0)
        miss, usual = (got - want).norm(), (plain - want).norm()
        if not miss <= FACTOR * usual + floor:
            what = f"gradient {n}" if n else "the output"
            size = want.norm()
            return f"{what} is off by {miss / size:.3f}, and eager's by {usual / size:.3f}"
    return None


def check(name: str, build: Build) -> Result:
    torch.manual_seed(0)
    try:
        layer = build()
        exact, eager = (output_and_gradients(layer, x) for x in (torch.float32, torch.bfloat16))
        if not all(x.isfinite().all() for x in (*exact, *eager)):
            raise ValueError("eager PyTorch's results aren't finite")
    except Exception as error:
        return Result(name, "not run", reason_of(error))

    def fault_of(**backend: Any) -> str | None:
        torch.compiler.reset()
        try:
            got = output_and_gradients(layer, torch.bfloat16, torch.compile(_output, **backend))
        except Exception as error:
            return reason_of(error)
        return _mismatch(got, eager, exact)

    attnc.torch.compile_report(clear=True)
    if fault := fault_of(backend="attnc", options={"backend": "aot_eager"}):
        if own := fault_of(backend="aot_eager"):
            return Result(name, "not run", f"torch.compile fails without attnc too: {own}")
        return Result(name, "WRONG", fault)
    findings = attnc.torch.compile_report()
    for reason in (x.reason for x in findings if x.reason):
        return Result(name, "left", re.sub(r"/\S*/", "", reason))
    return Result(name, "taken" if findings else "not found")
