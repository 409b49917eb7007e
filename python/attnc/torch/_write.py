"""write_cache: puts new keys and values in their slots of a paged pool."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnc.torch._eager import calls, detours
from attnc.torch._eager.subclasses import is_wrapper
from attnc.torch._eager.writing import PreparedWrite, Written, check_kinds


def write_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
) -> None:
    """Writes row t of k and v to slot slots[t] of the caches, quantized as appending does.

    Args:
        k: [tokens, kv heads, size], float16 or bfloat16, with any strides. With the type of an
            8-bit cache, it holds codes, which are written as they are.
        v: likewise. With MLA, it and v_cache are None.
        k_cache: [pages, page size, kv heads, size], with any strides. It has k's type, or holds
            codes: see `quantize_cache`.
        v_cache: likewise.
        slots: int32 or int64 [tokens]: a row's page * page size + its place in the page. A row
            whose slot is outside the pool, as -1 is, isn't written. No two may have the same slot.
        k_descale: a number, or a tensor of one element or [kv heads], divides the keys. One with
            the cache's shape but for the last size is by token or group, and is written too.
        v_descale: likewise, for the values.

    Raises:
        attnc.Error: its message names the cause and the way out.
    """
    given = [k, v, k_cache, v_cache, slots, k_descale, v_descale]
    key = None if is_dynamo_compiling() else _key(given)
    if key is None:
        scales = {"k_descale": k_descale, "v_descale": v_descale}
        detours.rerouted("write", write_cache, (k, v, k_cache, v_cache, slots), scales)
        return
    prepared: PreparedWrite | None = calls.find(key)
    if prepared is None:
        prepared = PreparedWrite(Written(*given))
        calls.add(key, prepared, None)
    prepared.run(given)


def _key(given: list[Tensor | float | None]) -> calls.Key | None:
    """All that a call is prepared from, or None if it has a wrapper."""
    description: list[object] = ["write"]
    for item in given:
        if type(item) is not Tensor and item is not None:
            if is_wrapper(item):
                return None
            if not isinstance(item, Tensor | float):
                check_kinds(Written(*given))
        if not isinstance(item, Tensor):
            description.append(item)
            continue
        try:
            description += item.shape, item.stride(), item.dtype, item.device, item.is_neg()
        except RuntimeError:
            check_kinds(Written(*given))
            raise
    return tuple(description)
