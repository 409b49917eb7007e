"""flex_attention, which needs neither torch.compile nor a block mask."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc._errors import InvalidArgumentError, UnsupportedError
from attnc.torch._eager import detours
from attnc.torch._eager.block_mask import blocks_of
from attnc.torch._eager.launcher import constant
from attnc.torch._eager.prepared import checked_operands, trains
from attnc.torch._trace import attentions, cache
from attnc.torch._trace.cache import family_of
from attnc.torch._trace.dispatch import Traced
from attnc.torch._trace.tracer import Call

_SCHEDULE_FIELDS = {"BLOCK_M": "blockM", "BLOCK_N": "blockN", "num_stages": "stages"}
_KNOWN_OPTIONS = (
    *_SCHEDULE_FIELDS,
    # Promises about the input, and leave to round differently: a kernel is right without them.
    *("ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "PRESCALE_QK"),
    # These choose among PyTorch's own kernels, or tune them.
    *("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "SPLIT_KV", "USE_TMA", "WRITE_DQ"),
    *("BACKEND", "FORCE_USE_FLEX_ATTENTION", "num_warps", "num_consumer_groups"),
    *("num_buffers_warp_spec", "kpack", "matrix_instr_nonkdim", "waves_per_eu"),
)


def schedule_of(options: Mapping[str, Any], given: str | None) -> str | None:
    fields = [given] if given else []
    for name, value in options.items():
        if field := _SCHEDULE_FIELDS.get(name.removeprefix("fwd_")):
            fields.append(f"{field}={value}")
        elif name.removeprefix("fwd_").removeprefix("bwd_") not in _KNOWN_OPTIONS:
            raise UnsupportedError(
                f"kernel_options has {name!r}; it takes " + ", ".join(_KNOWN_OPTIONS)
            )
    return ",".join(fields) or None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
    mask_mod: Callable[..., Tensor] | None = None,
    deterministic: bool = False,
    schedule: str | None = None,
) -> Any:
    """Attention with a function of each score and a mask, as PyTorch's function of this name.

    Args:
        query: [batch, heads, queries, size], float16, bfloat16 or float32, with any strides.
        key: [batch, heads, keys, size]. A batch of 1 broadcasts.
        value: [batch, heads, keys, value size].
        score_mod: gives the new score from (score, batch, head, query, key).
        block_mask: a BlockMask. Blocks that it doesn't list are hidden.
        scale: by default, 1 / sqrt(size).
        enable_gqa: key and value may have fewer heads, each shared by consecutive query heads.
        return_lse: return (out, lse), with each row's log-sum-exp as float32.
        kernel_options: BLOCK_M, BLOCK_N and num_stages fix those fields of the schedule.
        return_aux: an AuxRequest; the result is then (out, AuxOutput).
        mask_mod: says from (batch, head, query, key) whether a score is visible. Hidden tiles are
            skipped, with no block mask.
        deterministic: sum the gradients in a fixed order, so that they repeat bit for bit.
        schedule: fields of the kernel's schedule to fix, such as "blockM=128,blockN=64".

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    if return_lse and return_aux is not None:
        raise InvalidArgumentError("pass return_lse or return_aux, not both")
    if is_dynamo_compiling() or not type(query) is type(key) is type(value) is Tensor:
        named = {"score_mod": score_mod, "block_mask": block_mask, "mask_mod": mask_mod}
        named |= {"scale": scale, "enable_gqa": enable_gqa, "return_lse": return_lse}
        named |= {"kernel_options": kernel_options, "return_aux": return_aux}
        named |= {"deterministic": deterministic, "schedule": schedule}
        if (
            result := detours.rerouted("flex", flex_attention, (query, key, value), named)
        ) is not None:
            return result
    query, key, value = checked_operands(query, key, value)
    if not query.ndim == key.ndim == value.ndim == 4:
        raise InvalidArgumentError(
            f"query is {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}: "
            "each must be [batch, heads, length, size]"
        )
    nested = type(query) is Traced  # called by a function that is being fused
    if nested and (block_mask is not None or kernel_options or schedule):
        raise UnsupportedError(
            "inside a fused function, pass mask_mod=, and give fuse the schedule"
        )
    if nested and deterministic:
        attentions.sum_in_order()
    if kernel_options:
        schedule = schedule_of(kernel_options, schedule)
    blocks = None if block_mask is None else blocks_of(block_mask, query, key)
    wanted = (return_aux.lse, return_aux.max_scores) if return_aux else (return_lse, False)
    heads_inside = not nested and query.stride(1) < query.stride(2)
    keeps_lse = bool(wanted[0]) or (not nested and trains(query, key, value))
    flags = bool(enable_gqa), heads_inside, keeps_lse, bool(wanted[1])
    scale = None if scale is None else constant("scale", scale)
    args = query, key, value, score_mod, mask_mod, blocks, scale, *flags
    family = family_of(score_mod), family_of(mask_mod), blocks and family_of(block_mask.mask_mod)
    call = Call(attentions.flex_attention, args, ())
    out, lse, top = (
        call.function(*args) if nested else cache.run(family, call, schedule, deterministic)
    )
    if return_aux is not None:
        return out, sys.modules[type(return_aux).__module__].AuxOutput(
            lse=lse if wanted[0] else None, max_scores=top
        )
    return (out, lse) if return_lse else out
