"""on_shards: attention on DTensors, with each rank computing some of the heads or batches."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc.torch._eager.layouts import attention_shapes
from attnc.torch._flash import flash_attn_func
from attnc.torch._flex import flex_attention
from attnc.torch._sdpa import scaled_dot_product_attention
from attnc.torch.distributed import _mods
from attnc.torch.distributed._mods import is_distributed

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    x.__name__: x for x in (scaled_dot_product_attention, flex_attention, flash_attn_func)
}
# The other arguments that may vary by batch or head, and how many dimensions follow their heads.
_TABLES = {"attn_mask": 2, "alibi_slopes": 0, "sinks": 0}
_TABLES |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), 0)
_FLASH_DIMS = 2, 0  # of the heads and the batch, in [batch, length, heads, size]

_signature = functools.cache(inspect.signature)


def _by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    named = dict(_signature(function).bind(*args, **kwargs).arguments)
    extras: dict[str, Any] = named.pop("extras", {})
    return named | extras


def _leading(ndim: int, trailing: int) -> tuple[int, ...]:
    """The dimensions of the heads and then the batch, if `trailing` others follow the heads."""
    return tuple(reversed(range(ndim - trailing)))


def _check_kinds(named: dict[str, Any], operands: Sequence[str]) -> None:
    first = operands[0]
    for name, item in named.items():
        if not is_distributed(item):
            if name in operands:
                raise InvalidArgumentError(
                    f"{name} is not a DTensor; make all of {', '.join(operands)} DTensors, as with "
                    "DTensor.from_local"
                )
        elif name not in (*operands, *_TABLES):
            raise UnsupportedError(f"{name} is a DTensor; pass {name}.full_tensor()")
        elif item.device_mesh != named[first].device_mesh:
            raise InvalidArgumentError(
                f"{name} is on {item.device_mesh}, and {first} on {named[first].device_mesh}; put "
                "all on one mesh"
            )
    if named[first].device_mesh.get_coordinate() is None:
        raise InvalidArgumentError("this rank is not in the tensors' mesh; call only on its ranks")


def _sizes(operands: Sequence[Tensor], name: str, grouped: bool) -> tuple[int, ...]:
    """The result's heads and batch. Shards that fit each other may come of wholes that don't."""
    shapes = [tuple(tensor.shape) for tensor in operands]
    if name != "scaled_dot_product_attention" and any(len(shape) != 4 for shape in shapes):
        raise InvalidArgumentError(
            f"the operands are {', '.join(str(list(x)) for x in shapes)}; {name} needs 4 dimensions"
        )
    if name == "flash_attn_func":
        shapes, grouped = [(b, h, n, d) for b, n, h, d in shapes], True
    return attention_shapes(shapes[0], shapes[1], shapes[2], grouped)[0][-3::-1]


def _table_dims(name: str, table: Tensor, sizes: Sequence[int]) -> Sequence[int]:
    scales = name.endswith("descale")
    dims = _FLASH_DIMS if scales and table.ndim > 2 else _leading(table.ndim, _TABLES[name])
    own = [table.shape[dim] for dim in dims]
    if len(own) > len(sizes) or not all(
        n in (1, size) or (scales and n and size % n == 0)
        for n, size in zip(own, sizes, strict=False)
    ):
        raise InvalidArgumentError(
            f"{name} is {list(table.shape)}, which doesn't fit the batch and heads of the whole "
            f"attention, {list(reversed(sizes))}; pass it whole, or as a DTensor"
        )
    return dims


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_shards(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)` where the query, key and value are DTensors. It gives DTensors.

    Shards of heads or batches stay where they are, and other placements are redistributed to such.
    Mods, masks and slopes are written for the whole tensors. One that is a plain tensor gets only
    this rank's share of its gradient.

    Args:
        function: attnc.torch's scaled_dot_product_attention, flex_attention or flash_attn_func.
        *args: its arguments.
        **kwargs: its arguments.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    from attnc.torch.distributed._split import Split  # DTensor takes a second to import

    name = getattr(function, "__name__", type(function).__name__)
    if name not in _FUNCTIONS or function is not _FUNCTIONS[name]:
        raise UnsupportedError(
            f"on_shards takes attnc.torch's {', '.join(_FUNCTIONS)}, and not this {name}; call it "
            "on each tensor's to_local()"
        )
    named, is_flash = _by_name(function, args, kwargs), name == "flash_attn_func"
    names = list(named)[:3]
    _check_kinds(named, names)
    if named.get("dropout_p"):
        raise UnsupportedError(
            "dropout on DTensors would repeat its pattern across shards, or differ between "
            "replicas; pass dropout_p=0, or call on to_local() with a seed for each shard"
        )
    if named.get("descale_block"):
        raise UnsupportedError("descale_block takes no DTensors; call on to_local()")
    if named.get("out") is not None:
        raise UnsupportedError("a call with out takes no DTensors; call on to_local()")
    query, key, _ = operands = [named[x] for x in names]
    sizes = _sizes(operands, name, bool(named.get("enable_gqa")))
    dims: dict[str, Sequence[int]] = {
        x: _FLASH_DIMS if is_flash else _leading(named[x].ndim, 2) for x in names
    }
    for table in _TABLES:
        if isinstance(named.get(table), Tensor):
            dims[table] = _table_dims(table, named[table], sizes)
    if (block_mask := named.pop("block_mask", None)) is not None:
        whole = (*reversed(sizes), *query.shape[2:]), key.shape
        named["score_mod"], blocks = _mods.listed(block_mask, named.get("score_mod"), *whole)
        named["mask_mod"] = _mods.both(named.get("mask_mod"), blocks)
    _mods.check_captures(named.get("score_mod"), named.get("mask_mod"))

    split = Split([(named[x], dims[x]) for x in names], sizes)
    for mod in named.keys() & {"score_mod", "mask_mod"}:
        heads, batch = split.spans
        named[mod] = _mods.moved(named[mod], (batch.start, heads.start, 0, 0))
    results = function(**named | {x: split.local(named[x], dims[x]) for x in dims})

    def statistic(item: Any) -> Any:
        """An LSE or the like, an AuxOutput of them, or a placeholder."""
        if isinstance(item, tuple):
            return type(item)(*map(statistic, item))
        if item is None or item.ndim <= len(sizes):
            return item
        return split.joined(item, _leading(item.ndim, 1))

    out, *others = results if isinstance(results, tuple) else (results,)
    if is_flash:
        out = split.joined(out, _FLASH_DIMS)
    else:
        heads_inside = out.ndim == query.ndim == 4 and query.stride(1) < query.stride(2)
        out = split.joined(out, _leading(out.ndim, 2), (0, 2, 1, 3) if heads_inside else None)
    return (out, *map(statistic, others)) if others else out
