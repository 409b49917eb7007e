"""A call as an op's arguments: JSON, which refers by position to tensors and symbolic integers."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc._errors import UnsupportedError
from attnc.torch._compile.scripts import function_of
from attnc.torch._eager.arguments import (
    BLOCK_TABLE,
    CU_SEQLENS_Q,
    KEYS,
    NEW_KEYS,
    RETURN_LSE,
    VALUES,
    Q,
    result_type,
)
from attnc.torch._eager.checking import ALWAYS_CHECKS
from attnc.torch._flex import flex_attention
from attnc.torch._inspection import RUNS_PLAINLY, run_plainly
from attnc.torch._merge import merge_attention
from attnc.torch._sdpa import scaled_dot_product_attention
from attnc.torch._serve import attend
from attnc.torch._trace import cache
from attnc.torch._trace.saved_lse import Trainable
from attnc.torch._trace.tracer import Call
from attnc.torch._write import write_cache

graphs: dict[str, Callable[..., Any]] = {}  # the user's functions, by a digest of their code
SavedLse = tuple[int, int]  # it has an entry for each row of a result: its number, and its columns


class Closure(NamedTuple):
    """One of `graphs`, or a script, with its arguments. For a mod, a string numbers its own."""

    digest: str
    captured: Sequence[Any]


class AuxOutput(NamedTuple):
    lse: Any
    max_scores: Any


class _AuxRequest(NamedTuple):
    lse: bool
    max_scores: bool


def _flex(*operands: Any, return_lse: bool, return_max: bool, **options: Any) -> list[Tensor]:
    out, aux = flex_attention(*operands, return_aux=_AuxRequest(return_lse, return_max), **options)
    return [out, *(x for x in aux if x is not None)]


def _counts(results: Sequence[Tensor], lses: Sequence[SavedLse]) -> list[Any]:
    return [results[result].numel() // columns for result, columns in lses]


def _fused(
    function: Callable[..., Any],
    schedule: str | None,
    deterministic: bool,
    lses: Sequence[SavedLse] = (),
) -> list[Tensor]:
    """Its results, and then the `lses`. Zeros stand for one that this call's trace doesn't fit."""
    saved: list[Tensor] = []
    if RUNS_PLAINLY:
        results = run_plainly(function, (), {})
    else:
        call = Call(function, (), ())
        traced, launched = cache.launch(cache.family_of(function), call, schedule, deterministic)
        results, saved = traced.pack(launched), launched[len(traced.program.outputs) :]
    return results + [  # type: ignore[no-any-return]
        saved[n]
        if n < len(saved) and len(saved[n]) == count
        else results[0].new_zeros(count, dtype=torch.float32)
        for n, count in enumerate(_counts(results, lses))
    ]


def _mod(graph: Callable[..., Any], captured: Sequence[Any]) -> Callable[..., Any]:
    def mod(*indices: Any) -> Any:
        return graph(None, *(indices[int(x)] if isinstance(x, str) else x for x in captured))[0]

    return mod


def _whole(graph: Callable[..., Any], captured: Sequence[Any]) -> Callable[..., Any]:
    def whole() -> list[Tensor]:
        """Each of an op's results is one of its kernel's, so none may come twice."""
        results = [x for x in graph(None, *captured) if x is not None]
        return [x.clone() if id(x) in map(id, results[:n]) else x for n, x in enumerate(results)]

    return whole


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sdpa": scaled_dot_product_attention,
    "flex": _flex,
    "flash": attend,
    "merge": merge_attention,
    "fuse": _fused,
    "write": write_cache,
}


# Neither direction is a closure that calls itself: that cycle would keep the tensors until a
# collection, at which PyTorch 2.8 loses track of those that it is tracing.
def _encoded(tensors: list[Tensor], numbers: list[Any], item: Any) -> Any:
    if isinstance(item, Tensor):
        tensors.append(item)
        return {"tensor": len(tensors) - 1}
    if isinstance(item, torch.SymInt):
        numbers.append(item)
        return {"number": len(numbers) - 1}
    if isinstance(item, Closure):
        return {"graph": item.digest, "captured": _encoded(tensors, numbers, item.captured)}
    if isinstance(item, tuple | list):
        return [_encoded(tensors, numbers, part) for part in item]
    if isinstance(item, torch.SymBool):
        return bool(item)
    return float(item) if isinstance(item, torch.SymFloat) else item


def describe(
    name: str, args: Sequence[Any], options: dict[str, Any], heads_inside: bool = False
) -> tuple[str, list[Tensor], list[Any]]:
    """`heads_inside`: the first result is [batch, heads, length, size], with adjacent heads."""
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    encoded = functools.partial(_encoded, tensors, numbers)
    arguments = encoded(args), {key: encoded(item) for key, item in options.items()}
    kind = tensors[0].device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    autocast = str(torch.get_autocast_dtype(kind)).removeprefix("torch.") if casts else None
    return json.dumps([name, *arguments, heads_inside, autocast]), tensors, numbers


def _places(items: Iterable[Any]) -> list[int]:
    """Of those that are tensors."""
    return [item["tensor"] for item in items if type(item) is dict and "tensor" in item]


class Described:
    def __init__(self, text: str) -> None:
        self._name, self._args, self._options, self._heads_inside, self._cast = json.loads(text)
        # Checks read results on the host, and a plain function's tape would hold all its scores.
        self.may_repeat = not (ALWAYS_CHECKS or RUNS_PLAINLY or self._options.get("check"))

    def _decoded(self, tensors: Sequence[Tensor], numbers: Sequence[Any], item: Any) -> Any:
        if type(item) is list:
            return tuple(self._decoded(tensors, numbers, part) for part in item)
        if type(item) is not dict:
            return item
        if "graph" not in item:
            return tensors[item["tensor"]] if "tensor" in item else numbers[item["number"]]
        digest = item["graph"]
        graph = function_of(digest) if digest.startswith("[") else graphs.get(digest)
        if graph is None:
            raise UnsupportedError(
                "this graph calls a mod or a fused function of another process; compile it here"
            )
        bind = _whole if self._name == "fuse" else _mod
        return bind(graph, self._decoded(tensors, numbers, item["captured"]))

    def _arguments(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> tuple[Any, Any]:
        decoded = functools.partial(self._decoded, tensors, numbers)
        return decoded(self._args), {key: decoded(item) for key, item in self._options.items()}

    def written(self, tensors: Sequence[Tensor]) -> list[int]:
        """The places, among the call's tensors, of those that it writes."""
        caches = self._args[2:4] if self._name == "write" else []
        if self._name == "flash" and self._args[0][NEW_KEYS] is not None:
            caches = [self._args[0][KEYS], self._args[0][VALUES]]
        scales = _places(map(self._options.get, ("k_descale", "v_descale"))) if caches else []
        computed = [n for n in scales if tensors[n].ndim > 2]  # those by token or group
        return [*_places([*caches, self._options.get("out")]), *computed]

    def _autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """As it was when the call was traced."""
        if self._cast:
            return torch.autocast(device.type, getattr(torch, self._cast), cache_enabled=False)
        guard: contextlib.AbstractContextManager[Any] = torch._C._DisableAutocast()
        return guard

    def run(self, numbers: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results that it allocates: an op may not return the caller's own `out`."""
        args, options = self._arguments(tensors, numbers)
        with self._autocast(tensors[0].device):
            results = _FUNCTIONS[self._name](*args, **options)
        if results is None:
            return []
        out, *others = [results] if isinstance(results, Tensor) else results
        if options.get("out") is not None:
            return others
        if self._heads_inside:
            out = out.transpose(1, 2).contiguous().transpose(1, 2)
        return [out if self._heads_inside else out.contiguous(), *(x.contiguous() for x in others)]

    def saved_lses(self, numbers: Sequence[int], tensors: Sequence[Tensor]) -> list[SavedLse]:
        """Of a fused function, which it only traces."""
        args, _ = self._arguments(tensors, numbers)
        with self._autocast(tensors[0].device):
            program = cache.trace_anew(Call(args[0], (), ()))[0].program
        saved = program.saved if isinstance(program, Trainable) else []
        return [(n, int(program.outputs[n].tensor.dims[-1])) for n, _ in saved]

    def empty_results(self, numbers: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """What `run` gives, for symbolic sizes. Only `run` checks the arguments."""
        args, options = self._arguments(tensors, numbers)
        if self._name == "write":
            return []
        return self._all_results(args, options, tensors[0])[options.get("out") is not None :]

    def _all_results(self, args: Any, options: dict[str, Any], first: Tensor) -> list[Tensor]:
        if self._name == "fuse":
            with torch.no_grad(), self._autocast(first.device), first.device:
                results = [x.new_empty(x.shape) for x in args[0]()]
            counts = _counts(results, options.get("lses", ()))
            return results + [results[0].new_empty([n], dtype=torch.float32) for n in counts]
        if self._name == "merge":
            return [parts[0].new_empty(parts[0].shape) for parts in args]
        if self._name == "flash":
            shape, *statistics = _flash_shapes(args[0], args[1], options)
            out = first.new_empty(shape, dtype=result_type(first))
        else:
            inner = 3 if options["enable_gqa"] else 2
            batch = torch.broadcast_shapes(*(x.shape[:-inner] for x in args[:3]))  # type: ignore[no-untyped-call]
            shape = [*batch, *first.shape[-inner:-1], args[2].shape[-1]]
            statistics = [shape[:-1]] * (options["return_lse"] + options.get("return_max", False))
            order = (0, 2, 1, 3) if self._heads_inside else tuple(range(len(shape)))
            dtype = getattr(torch, self._cast) if self._cast else first.dtype
            out = torch.empty_permuted(shape, order, dtype=dtype, device=first.device)
        return [out, *(first.new_empty(shape, dtype=torch.float32) for shape in statistics)]


def _flash_shapes(given: Any, settings: Any, options: dict[str, Any]) -> list[list[Any]]:
    q, k, v = given[Q], given[KEYS], given[VALUES]
    table, offsets = given[BLOCK_TABLE], given[CU_SEQLENS_Q]
    size, heads = v.shape[-1], q.shape[-2]
    if v.dtype == torch.uint8:  # the first packed operand has the queries' size
        size = size * q.shape[-1] // (k if k.dtype == torch.uint8 else v).shape[-1]
    shapes = [[*q.shape[:-1], size]]
    if settings[RETURN_LSE]:
        shapes.append([*q.shape[:-3], heads, q.shape[-3]])
    if options.get("return_key_weights"):
        batch = [] if k.ndim == 3 else [q.shape[0] if offsets is None else offsets.numel() - 1]
        shapes.append([*batch, heads, k.shape[-3] * (1 if table is None else table.shape[1])])
    return shapes


described = functools.lru_cache(maxsize=1024)(Described)
