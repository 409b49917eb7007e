"""What FlashAttention's functions share. All of it runs at each call, so it is one look-up."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from attnc._errors import UnsupportedError
from attnc.torch._eager import calls, detours
from attnc.torch._eager.arguments import (
    FUNCTION,
    K_DESCALE,
    KEYS,
    LEADING_GIVEN,
    LEADING_SETTINGS,
    NAMES,
    NEW_KEYS,
    NEW_VALUES,
    V_DESCALE,
    VALUES,
    Given,
    Q,
    Settings,
    check_kinds,
)
from attnc.torch._eager.checking import ALWAYS_CHECKS, is_capturing
from attnc.torch._eager.extents import extents_of
from attnc.torch._eager.launcher import are_transforms_active, refuse_gradients
from attnc.torch._eager.overlap import check_apart
from attnc.torch._eager.requests import PreparedRequests, similarity
from attnc.torch._eager.subclasses import is_wrapper, start_of

Mod = Callable[..., Tensor]


class Extras(TypedDict, total=False):
    """The keywords that attnc adds to each of FlashAttention's functions.

    Attributes:
        out: receives the result, and is returned. It has the result's shape and type and any
            strides, and overlaps no input. Such a call has no gradient.
        attention_chunk: above 0, a query sees only its own chunk of this many keys.
        seqused_q: for the varlen functions, int32 [batch]: only so many of each request's queries
            count. The rows of the others are zero.
        seqused_k: likewise for the keys. With block_table, it takes the place of cu_seqlens_k.
        cu_seqlens_k_new: for flash_attn_with_kvcache, int32 [batch + 1]: k and v are
            [total new keys, kv heads, size], and request b has those from entry b up to b + 1.
        k_descale: multiplies the keys. A number, or a tensor: of one element, [kv heads],
            [batch, kv heads], or with the keys' shape but for the last size, which is then the
            number of equal groups in a row. For keys of rank 4, a last size of 1 may be left out.
        v_descale: likewise, for the values.
        q_descale: multiplies the queries. A number, or a tensor that broadcasts to
            [batch, kv heads].
        descale_block: makes each descale of rank 3 [batch, its own heads, blocks], with a scale
            for each block of this many tokens. A pair is for the queries, and the keys and values.
        int8_qk: quantize 16-bit q and k to int8, with a scale for each row, and multiply those.
        sinks: [heads]. One more score in each softmax and LSE.
        score_mod: gives the new score from (score, request, head, query, key), after ALiBi. Queries
            and keys count from 0 in each request.
        mask_mod: says from (request, head, query, key) whether a score is visible.
        return_key_weights: also return, last, each key's attention weight summed over its request's
            queries: float32 [batch, heads, keys], or [heads, total keys] where those are packed.
        batch_invariant: a request's results have the same bits alone and in any batch.
        check: wait for the device, and raise if a request's offsets, length or pages are wrong,
            or a mod's index is beyond its table. ATTNC_CHECK=1 does so for every call that isn't
            being captured in a CUDA graph.
        schedule: fields of the kernel's schedule to fix, such as "blockN=64".
    """

    k_descale: Tensor | float | None
    v_descale: Tensor | float | None
    sinks: Tensor | None
    score_mod: Mod | None
    mask_mod: Mod | None
    return_key_weights: bool
    batch_invariant: bool
    check: bool
    schedule: str | None
    q_descale: Tensor | float | None
    descale_block: int | Sequence[int] | None
    int8_qk: bool
    attention_chunk: int
    seqused_q: Tensor | None
    seqused_k: Tensor | None
    cu_seqlens_k_new: Tensor | None
    out: Tensor | None


_EXTRAS = tuple(Extras.__annotations__)


def check_keywords(function: str, keywords: Iterable[str]) -> None:
    for name in keywords:
        if name not in _EXTRAS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


@functools.cache
def _tracer() -> Any:
    from attnc.torch._trace.mods import bind_mods

    return bind_mods


def _holds_tensor(settings: tuple[Any, ...]) -> bool:
    return any(_holds_tensor(x) if type(x) is tuple else isinstance(x, Tensor) for x in settings)


def _may_wait(q: Tensor, check: bool) -> bool:
    if not is_capturing(q):
        return True
    if check:
        raise UnsupportedError("check=True waits for the GPU, so a CUDA graph can't capture it")
    return False


def _rerouted(args: tuple[Any, ...], *extras: Any) -> list[Tensor]:
    """`extras` are in the order of `Extras`."""
    results: list[Tensor] = detours.rerouted(
        "flash", attend, args, dict(zip(_EXTRAS, extras, strict=True))
    )
    return results


def _prepare(
    key: tuple[object, ...], given: Given, settings: Settings, mods: Any
) -> PreparedRequests:
    try:
        similar = similarity(given, settings, mods)
        base: PreparedRequests | None = calls.find_base(similar) if similar else None
    except TypeError:
        similar = base = None
    if base and (derived := base.for_keys(given, mods)):
        calls.add_derived(key, derived)
        return derived
    prepared = PreparedRequests(given, settings, mods)
    if not _holds_tensor(settings):  # which could change while the key stays the same
        calls.add(key, prepared, similar)
    return prepared


def _blame(
    traced: tuple[Any, ...],
    mods: Any,
    results: list[Tensor],
    given: Given,
    settings: Settings,
    at: list[int],
) -> None:
    """Raises if a mod indexed beyond a table. An append that runs again writes the same."""
    from attnc.torch._trace.mods import blame_mods

    def run(inputs: Any, slots: list[Any]) -> list[Tensor]:
        return PreparedRequests(given._replace(out=None), settings, inputs).run(at, slots, False)

    blame_mods(traced, given.q.device, mods.program, results, run)


def attend(
    given: tuple[Any, ...],
    settings: tuple[Any, ...],
    dropout: float = 0.0,
    deterministic: bool = False,
    /,
    *,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    sinks: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    return_key_weights: bool = False,
    batch_invariant: bool = False,
    check: bool = False,
    schedule: str | None = None,
    q_descale: Tensor | float | None = None,
    descale_block: int | Sequence[int] | None = None,
    int8_qk: bool = False,
    attention_chunk: int = 0,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    out: Tensor | None = None,
    **unknown: object,
) -> list[Tensor]:
    """`given` and `settings` are the leading fields of a `Given` and a `Settings`."""
    if unknown:
        check_keywords(NAMES[settings[FUNCTION]], unknown)
    if is_dynamo_compiling():
        # fmt: off
        return _rerouted(
            (given, settings, dropout, deterministic), k_descale, v_descale, sinks, score_mod,
            mask_mod, return_key_weights, batch_invariant, check, schedule, q_descale,
            descale_block, int8_qk, attention_chunk, seqused_q, seqused_k, cu_seqlens_k_new, out,
        )
        # fmt: on
    if type(descale_block) is list:  # which can't be part of a key
        descale_block = tuple(descale_block)
    given += q_descale, k_descale, v_descale, sinks, seqused_q, seqused_k, cu_seqlens_k_new, out
    # fmt: off
    settings += (return_key_weights, batch_invariant, schedule, descale_block, int8_qk,
                 attention_chunk, dropout)
    # fmt: on
    description: list[object] = [settings]
    at = [0] * len(given)
    mods = slots = None
    trains = wrapped = mapped = False
    try:
        for n, item in enumerate(given):
            if item is None:
                continue
            if isinstance(item, Tensor):
                if type(item) is not Tensor and is_wrapper(item):
                    wrapped = True
                    break
                description += n, item.shape, item.stride(), item.dtype, item.device, item.is_neg()
                at[n] = item.data_ptr()
                if item.requires_grad:
                    trains = torch.is_grad_enabled()
            else:
                description += n, type(item), item
        device = given[Q].device
    except (AttributeError, RuntimeError, TypeError):
        check_kinds(Given(*given), Settings(*settings))
        if not are_transforms_active():
            raise
        mapped = True  # such a tensor has no address; asking first would cost every call
    if wrapped:
        # fmt: off
        return _rerouted(
            (given[:LEADING_GIVEN], settings[:LEADING_SETTINGS], dropout, deterministic),
            k_descale, v_descale, sinks, score_mod, mask_mod, return_key_weights, batch_invariant,
            check, schedule, q_descale, descale_block, int8_qk, attention_chunk, seqused_q,
            seqused_k, cu_seqlens_k_new, out,
        )
        # fmt: on
    has_mods = score_mod is not None or mask_mod is not None
    if mapped or (has_mods and are_transforms_active()):  # a mod may capture a mapped tensor
        from attnc.torch._mapped import attend_mapped

        functions = score_mod, mask_mod
        return attend_mapped(Given(*given), Settings(*settings), functions, check, deterministic)
    if given[Q].is_meta:
        at = [start_of(x) if isinstance(x, Tensor) else 0 for x in given]
    cuts = trains and settings[FUNCTION] == "kvcache"
    trains = trains and not cuts
    if has_mods:
        traced = score_mod, mask_mod, extents_of(given, settings)
        mods, slots = _tracer()(*traced, device)
        if mods.trains(slots):
            if settings[FUNCTION] == "kvcache":
                refuse_gradients("flash_attn_with_kvcache")
            trains = True
    if out is not None and (trains or cuts):
        refuse_gradients("a call with out")
    if trains and at[KEYS] == at[VALUES]:  # one input for both would get both gradients
        given = (*given[:VALUES], given[VALUES].clone(), *given[VALUES + 1 :])
        at[VALUES] = given[VALUES].data_ptr()
        description.append("copied values")
    shared = at[KEYS] == at[VALUES], at[NEW_KEYS] == at[NEW_VALUES], at[K_DESCALE] == at[V_DESCALE]
    description += shared, mods, trains
    key = tuple(description)
    try:
        prepared: PreparedRequests | None = calls.find(key)
    except TypeError:
        prepared = None  # what can't be hashed is refused below
    if prepared is None:
        prepared = _prepare(key, Given(*given), Settings._make((*settings, trains)), mods)
    check = (check or ALWAYS_CHECKS) and _may_wait(given[Q], check)
    if trains:
        results = prepared.run_recorded(given, slots, check, bool(deterministic or batch_invariant))
    else:
        if given[NEW_KEYS] is not None:  # autograd must learn that the caches change
            increment_version((given[KEYS], given[VALUES]))
            if k_descale is not None or v_descale is not None:  # those by token or group do too
                scales = k_descale, v_descale
                increment_version([x for x in scales if isinstance(x, Tensor) and x.ndim > 2])
            if prepared.appends_codes:
                check_apart(out, "k or v", (given[NEW_KEYS], given[NEW_VALUES]))
                _copies = prepared.widen_new_keys(given, at)
        results = prepared.run(at, slots, check)
        if out is not None:
            increment_version(out)
            results.insert(0, out)
    if check and mods:
        _blame(traced, mods, results, Given(*given), Settings._make((*settings, False)), at)
    if cuts:
        from attnc.torch._eager.autograd import without_gradient

        return without_gradient(NAMES["kvcache"], results, given)
    return results
