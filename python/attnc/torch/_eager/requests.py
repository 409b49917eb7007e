"""A batch of requests with one set of shapes and strides, and all that they decide worked out."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from attnc import _library as c
from attnc._handles import Attention, Layout, compile_attention, length_class
from attnc.torch._eager.arguments import (
    NEW_KEYS,
    NEW_VALUES,
    OUT,
    Given,
    Settings,
    as_given,
    check_kinds,
    expect,
    heads_first,
    result_type,
)
from attnc.torch._eager.dropout import SEED, draw_seed
from attnc.torch._eager.flops import standard_work
from attnc.torch._eager.formats import widened
from attnc.torch._eager.launcher import Launcher, Output, place_of, refuse_gradients, twin
from attnc.torch._eager.layouts import compact
from attnc.torch._eager.subclasses import start_of
from attnc.torch._eager.translation import Translation

_CACHES = Given._fields.index("keys"), Given._fields.index("values")
_LENGTHS = Given._fields.index("cache_seqlens")


def _schedule(settings: Settings) -> Any:
    splits = operator.index(settings.splits or 0)
    if splits < 1:
        return settings.schedule
    fields = f"splits={splits}" + ("" if settings.batch_invariant else ",splitBlocks=1")
    return f"{fields},{settings.schedule}" if settings.schedule else fields


def _outputs(
    q: Tensor, given_out: Tensor | None, translation: Translation
) -> list[tuple[Output, Layout]]:
    """Each as the caller gets it, and as the kernel writes it."""
    options, heads = translation.options, q.shape[-2]
    out = compact((*q.shape[:-1], translation.value_size))
    if given_out is not None:
        expect("out", given_out, out.shape, [result_type(q)])
        out = as_given(given_out)
    outputs: list[tuple[Output, Layout]] = [((*out, result_type(q)), heads_first(out))]
    if options["return_lse"]:
        lse = compact((*q.shape[:-3], heads, q.shape[-3]))
        outputs.append(((*lse, torch.float32), compact((1, *lse.shape)[-3:])))
    if options["return_key_weights"]:
        batch = () if options["key_layout"] == c.KEYS_PACKED else (translation.batch,)
        weights = compact((*batch, heads, translation.capacity))
        outputs.append(((*weights, torch.float32), compact((1, *weights.shape)[-3:])))
    return outputs


def _without_spare_rows(out: Tensor, lse: Tensor, given: Given) -> list[Tensor]:
    """The sinks' gradient sums over all rows, so none may come back from those of no request."""
    rows, starts = torch.arange(len(out), device=out.device), given.cu_seqlens_q
    used = (starts[0] <= rows) & (rows < starts[-1])
    if given.seqused_q is not None and len(starts) > 1:
        request = torch.searchsorted(starts[1:-1].contiguous(), rows, right=True)
        used &= (rows - starts[request] < given.seqused_q[request]) | lse[0].isnan()
    return [out.where(used[:, None, None], 0), lse.where(used, 0)]


def similarity(given: Given, settings: Settings, mods: Any) -> tuple[object, ...] | None:
    """What the steps of generation share, whose caches grow. Only simple caches have one."""
    q, k, v = given.q, given.keys, given.values
    others = given.block_table, given.rotary_cos, given.cu_seqlens_q, given.cu_seqlens_k
    if any(x is not None for x in others) or settings.return_key_weights:
        return None
    if not type(q) is type(k) is type(v) is Tensor or not q.ndim == k.ndim == v.ndim == 4:
        return None
    keys, values = k.shape, v.shape
    if keys[:3] != values[:3] or keys[0] != q.shape[0] or k.is_neg() or v.is_neg():
        return None
    if values[3] < keys[3] and start_of(k) == start_of(v):  # their strides decide on MLA
        return None
    shared: list[object] = [settings, mods and mods.program, length_class(keys[1])]
    shared += keys[2:], k.dtype, k.device, values[3], v.dtype, v.device
    for n, item in enumerate(given):
        if item is None or n in _CACHES:
            continue
        if isinstance(item, Tensor):
            if item.ndim > 2 and _LENGTHS < n < OUT:  # scales by token
                return None
            shared += n, item.shape, item.stride(), item.dtype, item.device, item.is_neg()
        else:
            shared += n, type(item), None if n == _LENGTHS and type(item) is int else item
    return tuple(shared)


class PreparedRequests:
    """Checks and compiles once. Running it only allocates the results and launches."""

    def __init__(self, given: Given, settings: Settings, mods: Any) -> None:
        check_kinds(given, settings)
        device = self._device = given.q.device
        self._drops, self._returns_lse = bool(settings.dropout), bool(settings.return_lse)
        if settings.trains and settings.return_key_weights:
            refuse_gradients("return_key_weights")
        self._has_packed_sinks = given.sinks is not None and given.cu_seqlens_q is not None
        translation = Translation(given, settings)
        self._attention = Attention(**translation.options, **(mods.program.options if mods else {}))
        kernel = compile_attention(self._attention, place_of(device), _schedule(settings))

        # The mods' own tensors and scalars come after those that have these names.
        tensor_names, scalar_names = kernel.names
        feeds = [translation.feeds[name] for name in tensor_names if name in translation.feeds]
        scalars = [translation.scalars[x] for x in scalar_names if x in translation.scalars]
        tensors = [(feed.dtype, feed.layout) for feed in feeds]
        if self._drops:
            tensors.append(SEED)
        if mods:
            tensors += mods.tensors
            scalars += mods.scalars
        outputs = _outputs(given.q, given.out, translation)
        tensors += [(dtype, written) for (_, _, dtype), written in outputs]
        self._has_out = given.out is not None  # which the launcher then takes as a last input
        allocated = [x for x, _ in outputs[self._has_out :]]
        counter = functools.partial(standard_work, translation.value_size)
        self._launcher = Launcher(kernel, device, tensors, scalars, allocated, counter)
        self.appends_codes, self._half = self._attention.append_codes, result_type(given.q)
        self._sources = [(Given._fields.index(feed.field), feed.offset) for feed in feeds]
        self._mods = mods
        self._scalar_names = [x for x in scalar_names if x in translation.scalars]
        new = given.new_keys
        self._added = 0 if new is None or new.ndim == 3 else new.shape[1]

    def for_keys(self, given: Given, mods: Any) -> "PreparedRequests | None":
        """For a call with the same `similarity`. Gives None if its length doesn't fit its cache."""
        launcher, layouts = self._launcher, {}
        scalars = list(launcher.scalars[: len(self._scalar_names)])
        if "key_length" in self._scalar_names:
            capacity = given.keys.shape[1]
            length = capacity if given.cache_seqlens is None else given.cache_seqlens
            if not 0 <= length <= capacity - self._added:
                return None
            scalars[self._scalar_names.index("key_length")] = length
        for n, (field, _) in enumerate(self._sources):
            if field in _CACHES:
                layouts[n] = heads_first(as_given(given[field]))
        if mods:
            first = len(self._sources) + self._drops
            layouts.update((n, x) for n, (_, x) in enumerate(mods.tensors, first))
            scalars += mods.scalars
        other = twin(self)
        other._launcher, other._mods = launcher.changed(layouts, scalars), mods
        return other

    def run_recorded(
        self, given: tuple[Any, ...], slots: Any, check: bool, deterministic: bool
    ) -> list[Tensor]:
        from attnc.torch._eager.autograd import launch_recorded

        sources = [(given[n], offset) for n, offset in self._sources]
        if self._drops:
            sources.append((draw_seed(self._device), 0))
        if self._mods:
            sources += self._mods.sources(slots)
        if check:
            addresses = [tensor.data_ptr() + offset for tensor, offset in sources]
            self._launcher.check_requests(self._attention, addresses)
        results = launch_recorded(self._launcher, sources, deterministic)
        if self._has_packed_sinks:
            results = _without_spare_rows(results[0], results[1], Given(*given))
        if not self._returns_lse:  # it was computed for the backward pass
            del results[1]
        return results

    def widen_new_keys(self, given: tuple[Any, ...], at: list[int]) -> list[Tensor]:
        """Puts the addresses of 16-bit copies in `at`. The caller keeps those until the launch."""
        copies = []
        for n in NEW_KEYS, NEW_VALUES:
            if given[n] is not None:
                copies.append(widened(given[n], self._half))
                at[n] = copies[-1].data_ptr()
        return copies

    def run(self, given: list[int], slots: Any, check: bool) -> list[Tensor]:
        """The results, less the caller's own `out`.

        `given` has the address of each field of a `Given`, and `slots` what the mods capture.
        """
        addresses, bits = [], 0
        for index, offset in self._sources:  # the tables that have offsets need no alignment
            bits |= given[index]
            addresses.append(given[index] + offset)
        if self._drops:
            seed = draw_seed(self._device)
            addresses.append(seed.data_ptr())
        if self._mods:
            captured, more_bits, _copies = self._mods.addresses(slots)
            addresses += captured
            bits |= more_bits
        if self._has_out:
            bits |= given[OUT]
            addresses.append(given[OUT])
        if check:
            self._launcher.check_requests(self._attention, addresses)
        return self._launcher.launch(addresses, bits & 15 == 0)
