"""Bundles of precompiled kernels, and reports of where each GPU kernel came from."""

import os
from collections.abc import Callable
from ctypes import sizeof
from typing import Any, Literal, NamedTuple

from attnc import _library as c
from attnc._errors import InvalidArgumentError
from attnc._library import check, library

Kind = Literal["compile", "memory_hit", "disk_hit", "bundle_hit", "failure", "bundle_load"]
_KINDS: tuple[Kind, ...] = (
    "compile",
    "memory_hit",
    "disk_hit",
    "bundle_hit",
    "failure",
    "bundle_load",
)


class Event(NamedTuple):
    """A request for a GPU kernel, or the loading of a bundle."""

    kind: Kind
    name: str  # the kernel's, or the bundle's path
    seconds: float


class Totals(NamedTuple):
    """The events of one kind since the process began."""

    events: int
    seconds: float


_callback: Callable[[Event], object] | None = None


def _forward(pointer: Any, _: object) -> None:
    event, callback = pointer.contents, _callback
    if callback is not None:
        callback(Event(_KINDS[event.kind], os.fsdecode(event.name), event.seconds))


# One for the life of the process, since another thread may still be inside it.
_on_event = c.EventCallback(_forward)


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Serves kernels from a file that `attnc bundle` wrote. Needs no NVRTC and no writable folder.

    Raises:
        attnc.InvalidArgumentError: the file is missing, damaged or from a newer attnc.
    """
    name = os.fsencode(path)
    if b"\0" in name:
        raise InvalidArgumentError(f"the path {path!r} holds a null character")
    check(library.attnc_load_bundle(name))


def never_compile(enabled: bool = True) -> None:
    """Makes a GPU kernel that no bundle or cache holds an `attnc.UnavailableError`."""
    library.attnc_set_never_compile(bool(enabled))


def counters() -> dict[Kind, Totals]:
    """How often each kind of event has happened in this process, and the time that it took."""
    totals = {}
    for number, kind in enumerate(_KINDS):
        counter = c.Counter(sizeof(c.Counter))
        check(library.attnc_read_counter(number, counter))
        totals[kind] = Totals(counter.count, counter.seconds)
    return totals


def set_callback(callback: Callable[[Event], object] | None) -> None:
    """Calls `callback` after each event, on the thread that waited for it. None stops that.

    An exception that it raises goes to `sys.unraisablehook`.
    """
    global _callback
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable or None, not {type(callback).__name__}")
    _callback = callback
    library.attnc_set_event_callback(c.EventCallback() if callback is None else _on_event, None)
