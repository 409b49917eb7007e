"""Ways to look at a fused function: as plain PyTorch, beside that, and in the CLI's report."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from attnc._errors import Error

RUNS_PLAINLY = os.environ.get("ATTNC_FUSE") == "0"
_TOLERANCE = 0.05  # plain PyTorch rounds every step to 16 bits, which costs it about 0.01
_ODD_FACTOR, _NOISE = 1.37, 0.2


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def run_plainly(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """As in a trace, new tensors are on the arguments' device."""
    device = next((x.device for x in _tensors_in((args, kwargs)) if not x.is_cpu), None)
    with device or contextlib.nullcontext():
        return function(*args, **kwargs)


def _stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    indices = input.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    indices = indices if sorted else indices.sort(dim).values
    return torch.return_types.topk((input.gather(dim, indices), indices))


class _FirstKeyWins(TorchFunctionMode):
    """PyTorch leaves the order of a top-k's ties open, and that of an unsorted one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = func in (torch.topk, Tensor.topk)
        return (_stable_topk if is_topk else func)(*args, **kwargs or {})


def _share_missing(got: Tensor, want: Tensor) -> float:
    """Of the keys in each row. Rounding swaps some that nearly tie, which moves the others."""
    got, want = (x[None].long().contiguous() for x in (got, want))
    got = got.sort().values
    places = torch.searchsorted(got, want).clamp(max=got.shape[-1] - 1)
    return int((got.gather(-1, places) != want).sum()) / max(want.numel(), 1)


def _leaves_behind(results: Sequence[Tensor]) -> list[Tensor]:
    """The arguments, parameters and captured tensors that get a gradient."""
    nodes: list[Any] = [x.grad_fn for x in results if x.grad_fn]
    seen = set(nodes)
    for node in nodes:
        new = [x for x, _ in node.next_functions if x and x not in seen]
        nodes += dict.fromkeys(new)
        seen.update(new)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _error(got: Tensor, want: Tensor, floor: float = 0) -> float:
    """Where plain PyTorch's isn't finite, as in a row with no key, nothing is compared."""
    if want.dtype in (torch.int32, torch.int64):
        return _share_missing(got, want)
    got, want = (x.detach().double().where(want.isfinite(), 0) for x in (got, want))
    return float((got - want).norm() / want.norm().clamp(min=max(floor, 1e-6)))


def check(
    fused: Callable[..., Any], plain: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> dict[str, float]:
    own: dict[int, Tensor] = {}
    args, kwargs = tree_map_only(
        Tensor,
        lambda x: own.setdefault(id(x), x.detach().requires_grad_(x.requires_grad)),
        (args, kwargs),
    )
    got = _tensors_in(fused(*args, **kwargs))
    with _FirstKeyWins():
        want = _tensors_in(run_plainly(plain, args, kwargs))
    pairs = list(zip(got, want, strict=True))
    errors = {f"result {n}": _error(*pair) for n, pair in enumerate(pairs)}
    if leaves := _leaves_behind(want):
        names = {id(x): f"argument {n}" for n, x in (*enumerate(args), *kwargs.items())}
        pairs = [pair for pair in pairs if pair[1].requires_grad]
        upstream = [torch.randn_like(x) for _, x in pairs]
        derive = functools.partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        ours, theirs = (derive(side, leaves, upstream) for side in zip(*pairs, strict=True))
        # A gradient that is truly zero, as a bias on all keys has, is only rounding, and so doesn't
        # scale with the upstream one. Its error counts beside the largest gradient.
        scaled = derive([x for _, x in pairs], leaves, [x * _ODD_FACTOR for x in upstream])
        largest = max(float(x.double().nan_to_num(0, 0, 0).norm()) for x in theirs)
        for n, leaf in enumerate(leaves):
            is_noise = _error(scaled[n] / _ODD_FACTOR, theirs[n]) > _NOISE
            name = names.get(id(leaf), f"tensor {n}, of shape {list(leaf.shape)}")
            errors[f"gradient of {name}"] = _error(ours[n], theirs[n], largest * is_noise)
    if wrong := [f"{name} by {x:.2g}" for name, x in errors.items() if not x <= _TOLERANCE]:
        raise AssertionError("the fused function differs from the plain one: " + "; ".join(wrong))
    return errors


def explain(graph: str) -> str:
    gpu = os.environ.get("ATTNC_GPU") or (None if torch.cuda.is_available() else "h100")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "traced.mlir")).write_text(graph, "utf-8")
        command = [
            sys.executable,
            "-m",
            "attnc",
            "explain",
            str(path),
            *(["--gpu", gpu] if gpu else []),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    if done.returncode:
        raise Error(done.stderr.strip())
    return done.stdout
