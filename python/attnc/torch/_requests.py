"""A batch of requests with one set of shapes and strides, and all that they decide worked out."""

import operator
from typing import Any

import torch
from torch import Tensor

from attnc import _library as c
from attnc._handles import Attention, Layout, compile_attention
from attnc.torch._arguments import Given, Settings, check_kinds, heads_first
from attnc.torch._launcher import Launcher, Output, place_of
from attnc.torch._layouts import compact
from attnc.torch._translation import Translation


def _schedule(settings: Settings) -> Any:
    splits = operator.index(settings.splits or 0)
    if splits < 1:
        return settings.schedule
    fields = f"splits={splits},splitBlocks=1"
    return f"{fields},{settings.schedule}" if settings.schedule else fields


def _outputs(q: Tensor, translation: Translation) -> list[tuple[Output, Layout]]:
    """Each as the caller gets it, and as the kernel writes it."""
    options, heads = translation.options, q.shape[-2]
    out = compact((*q.shape[:-1], translation.value_size))
    outputs: list[tuple[Output, Layout]] = [((*out, q.dtype), heads_first(out))]
    if options["return_lse"]:
        lse = compact((*q.shape[:-3], heads, q.shape[-3]))
        outputs.append(((*lse, torch.float32), compact((1, *lse.shape)[-3:])))
    if options["return_key_weights"]:
        batch = () if options["key_layout"] == c.KEYS_PACKED else (translation.batch,)
        weights = compact((*batch, heads, translation.capacity))
        outputs.append(((*weights, torch.float32), compact((1, *weights.shape)[-3:])))
    return outputs


class PreparedRequests:
    """Checks and compiles once. Running it only allocates the results and launches."""

    def __init__(self, given: Given, settings: Settings, mods: Any) -> None:
        check_kinds(given, settings)
        device = given.q.device
        translation = Translation(given, settings)
        self._attention = Attention(**translation.options, **(mods.program.options if mods else {}))
        kernel = compile_attention(self._attention, place_of(device), _schedule(settings))

        # The mods' own tensors and scalars come after those that have these names.
        tensor_names, scalar_names = kernel.names
        feeds = [translation.feeds[name] for name in tensor_names if name in translation.feeds]
        scalars = [translation.scalars[x] for x in scalar_names if x in translation.scalars]
        tensors = [(feed.dtype, feed.layout) for feed in feeds]
        if mods:
            tensors += mods.tensors
            scalars += mods.scalars
        outputs = _outputs(given.q, translation)
        tensors += [(output[2], written) for output, written in outputs]
        self._launcher = Launcher(kernel, device, tensors, scalars, [x for x, _ in outputs])
        self._sources = [(Given._fields.index(feed.field), feed.offset) for feed in feeds]
        self._mods = mods

    def run_recorded(self, given: tuple[Any, ...], slots: Any) -> list[Tensor]:
        from attnc.torch._autograd import launch_recorded

        sources = [(given[n], offset) for n, offset in self._sources]
        captured = self._mods.sources(slots) if self._mods else []
        return launch_recorded(self._launcher, sources + captured)

    def run(self, given: list[int], slots: Any, check: bool) -> list[Tensor]:
        """`given` has the address of each field of a `Given`, and `slots` what the mods capture."""
        addresses, bits = [], 0
        for index, offset in self._sources:  # the tables that have offsets need no alignment
            bits |= given[index]
            addresses.append(given[index] + offset)
        if self._mods:
            captured, more_bits, _copies = self._mods.addresses(slots)
            addresses += captured
            bits |= more_bits
        if check:
            self._launcher.check_requests(self._attention, addresses)
        return self._launcher.launch(addresses, bits & 15 == 0)
