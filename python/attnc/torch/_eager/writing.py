"""A write to a pool with one set of shapes and strides, and all that they decide worked out."""

import numbers
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from attnc import _library as c
from attnc._errors import InvalidArgumentError
from attnc._handles import Format, Layout, Write, compile_write
from attnc.torch._eager.arguments import Feed, as_given, check_plain, expect, heads_first
from attnc.torch._eager.checking import ALWAYS_CHECKS, is_capturing
from attnc.torch._eager.formats import BYTE_CODES, packed_bits, scalar_scale, stored_as, widened
from attnc.torch._eager.launcher import DTYPES, Launcher, place_of
from attnc.torch._eager.layouts import compact, expanded

_HALVES = torch.bfloat16, torch.float16


class Written(NamedTuple):
    """The arguments of `write_cache`."""

    k: Any
    v: Any
    k_cache: Any
    v_cache: Any
    slots: Any
    k_descale: Any
    v_descale: Any


def check_kinds(given: Written) -> None:
    if (given.v is None) != (given.v_cache is None) or (
        given.v is None and given.v_descale is not None
    ):
        raise InvalidArgumentError(
            "pass both v and v_cache, or for MLA neither of them and no v_descale"
        )
    for name, item in zip(given._fields, given, strict=True):
        is_scale = name.endswith("descale")
        may_be_absent = is_scale or name.startswith("v")
        if not (item is None and may_be_absent) and not (
            is_scale and isinstance(item, numbers.Real)
        ):
            check_plain(name, item, "k", given.k)


def _check_slots(given: Written) -> None:
    size = given.k_cache.shape[0] * given.k_cache.shape[1]
    for row in (given.slots >= size).nonzero()[:1].flatten().tolist():
        raise InvalidArgumentError(
            f"slots[{row}] is {int(given.slots[row])}, and the pool has {size}; pass -1 for a row "
            "that is not to be written"
        )


class PreparedWrite:
    """Checks and compiles once. Running it only launches."""

    def __init__(self, given: Written) -> None:
        check_kinds(given)
        self._feeds: dict[str, Feed] = {}
        self._scalars: dict[str, float] = {}
        self._widened: list[int] = []
        self._changed: list[int] = []
        halves = (x.dtype for x in given[:4] if x is not None and x.dtype in _HALVES)
        self._half = next(halves, torch.bfloat16)

        expect("slots", given.slots, ["tokens"], [torch.int32, torch.int64])
        slots = expanded(as_given(given.slots), (1, len(given.slots)))
        self._feeds["slots"] = Feed("slots", given.slots.dtype, slots)
        keys = self._read(given, "k", ["pages", "page size", "heads"])
        values = (
            (0, Format()) if given.v is None else self._read(given, "v", given.k_cache.shape[:3])
        )
        types = DTYPES[self._half], DTYPES[given.slots.dtype]
        write = Write(*types, *keys, *values, latent=given.v is None)
        kernel = compile_write(write, place_of(given.k.device))
        feeds = [self._feeds[name] for name in kernel.names[0]]
        scalars = [self._scalars[name] for name in kernel.names[1]]
        tensors = [(feed.dtype, feed.layout) for feed in feeds]
        self._launcher = Launcher(kernel, given.k.device, tensors, scalars, [])
        self._sources = [Written._fields.index(feed.field) for feed in feeds]

    def _read(self, given: Written, letter: str, pool: Any) -> tuple[int, Format]:
        """Of the keys or the values. `pool` is the cache's shape, less its last size."""
        fields = letter, f"{letter}_cache", f"{letter}_descale"
        rows, cache, scales = (getattr(given, field) for field in fields)
        expect(fields[1], cache, [*pool, "size"], [self._half, *BYTE_CODES, torch.uint8])
        dtypes = [self._half, cache.dtype] if cache.dtype in BYTE_CODES else [self._half]
        heads, is_packed = cache.shape[2], cache.dtype == torch.uint8
        size = "size" if is_packed else cache.shape[3]
        expect(letter, rows, [len(given.slots), heads, size], dtypes)
        bits = packed_bits(fields[1], cache, rows.shape[2]) if is_packed else 0
        stored = stored_as(cache, bits, fields[2], scales, (1, heads), 0)
        has_row_scales = stored.format.scales in (c.SCALES_TOKEN, c.SCALES_GROUP)

        layout: Layout = as_given(rows)
        if rows.dtype != self._half:  # codes are written as they are
            if has_row_scales:
                raise InvalidArgumentError(
                    f"{letter} holds codes already, and brings no scales by token or group; pass "
                    f"it as {self._half}"
                )
            layout, stored = (
                compact(rows.shape),
                stored._replace(format=Format(stored.format.codes)),
            )
            self._widened.append(Written._fields.index(letter))
        elif stored.scales is not None:
            self._feeds[f"{letter}_scales"] = Feed(fields[2], scales.dtype, stored.scales)
        elif scales is not None:
            self._scalars[f"{letter}_scale"] = scalar_scale(fields[2], scales)
        self._feeds[f"{letter}_new"] = Feed(letter, self._half, heads_first(layout))
        self._feeds[letter] = Feed(fields[1], cache.dtype, heads_first(as_given(cache)))
        self._changed += map(Written._fields.index, fields[1 : 2 + has_row_scales])
        return stored.size, stored.format

    def run(self, given: list[Any]) -> None:
        """`given` are the fields of a `Written`."""
        if ALWAYS_CHECKS and not is_capturing(given[0]):
            _check_slots(Written(*given))
        for n in self._widened:
            given[n] = widened(given[n], self._half)
        addresses, bits = [], 0
        for n in self._sources:
            addresses.append(address := given[n].data_ptr())
            bits |= address
        self._launcher.launch(addresses, bits & 15 == 0)
        increment_version([given[n] for n in self._changed])
