"""Tunes the GPU kernels that a block of code launches."""

import contextlib
import numbers
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from ctypes import sizeof
from typing import NamedTuple

from attnc import _handles
from attnc import _library as c
from attnc._errors import InvalidArgumentError
from attnc._handles import Call, Handle, Kernel
from attnc._library import check, library

_BAR_WIDTH = 30


class Candidate(NamedTuple):
    schedule: str  # as the `schedule` arguments take it
    seconds: float | None  # of one call
    dropped: str | None  # why it has no time


class Tuning(NamedTuple):
    """What was found for one kernel."""

    name: str
    winner: Candidate
    candidates: tuple[Candidate, ...]  # the default first

    @property
    def speedup(self) -> float:
        """The default's time over the winner's."""
        return (self.candidates[0].seconds or 1.0) / (self.winner.seconds or 1.0)


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """A KeyboardInterrupt within a callback would be lost, so it is raised afterwards."""
    caught: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield caught
        return
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield caught
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, None)


def _read(handle: Handle) -> Tuning | None:
    candidates, winner = [], None
    for index in range(library.attnc_tuning_candidate_count(handle.pointer)):
        found = c.Candidate(sizeof(c.Candidate))
        check(library.attnc_tuning_candidate(handle.pointer, index, found))
        dropped = found.dropped and found.dropped.decode(errors="replace")
        candidates.append(Candidate(found.schedule.decode(), found.seconds or None, dropped))
        if found.is_winner:
            winner = candidates[-1]
    name = library.attnc_tuning_name(handle.pointer).decode()
    return winner and Tuning(name, winner, tuple(candidates))


class _Tuner:
    def __init__(self, options: c.TuneOptions, shows: bool) -> None:
        self.results: list[Tuning] = []
        self._options, self._shows = options, shows
        self._seen: set[Kernel] = set()
        self._lock = threading.RLock()

    def _show(self, line: str) -> None:
        if self._shows:
            print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)

    def __call__(self, call: Call, addresses: Sequence[int]) -> None:
        with self._lock:
            if call.kernel not in self._seen and not call.kernel.has_schedule:
                self._tune(call, addresses)
                self._seen.add(call.kernel)

    def _tune(self, call: Call, addresses: Sequence[int]) -> None:
        def progress(name: bytes, stage: bytes, done: int, total: int, _: object) -> int:
            bar = "#" * (_BAR_WIDTH * done // total)
            self._show(f"{stage.decode():11}[{bar:{_BAR_WIDTH}}] {done}/{total}")
            return len(interrupts)

        self._options.progress = c.ProgressCallback(progress)
        given = call.kernel.pointer, call.arguments_at(addresses), self._options
        with _deferred_interrupts() as interrupts:
            try:
                result = _read(Handle(library.attnc_tune, library.attnc_tuning_destroy, *given))
            finally:
                self._show("")
            if result is not None:
                self.results.append(result)
        c.warn_of_notices()
        if result is None:
            return
        if self._shows:
            print(f"attnc: tuned {result.name}: {result.speedup:.3f}x", file=sys.stderr)
        for schedule, _, why in result.candidates:
            if why is not None:
                message = f"attnc: tuning {result.name} dropped {schedule}: {why}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)


def _checked(name: str, value: object, kind: type, most: float) -> None:
    if not (
        isinstance(value, kind) and isinstance(value, numbers.Real) and 0 < float(value) <= most
    ):
        noun = "an integer" if kind is numbers.Integral else "a number"
        raise InvalidArgumentError(f"{name} is {value!r}; use {noun} above 0 and up to {most}")


@contextlib.contextmanager
def tuning(
    *,
    candidates: int = 16,
    seconds_per_candidate: float = 0.1,
    tolerance: float | None = None,
    dry_run: bool = False,
    progress: bool | None = None,
) -> Iterator[list[Tuning]]:
    """Tunes each GPU kernel that is launched within the block, on the tensors of its first call.

    The calls still give their usual results. Those after the block, and in later processes, take
    the winners. It holds for all threads, and yields a list that gains a `Tuning` for each kernel.

    Args:
        candidates: how many schedules to try, with the default.
        seconds_per_candidate: how long to time each.
        tolerance: the relative error allowed against the default schedule's results.
        dry_run: keep no winner.
        progress: show a bar on standard error; by default, if that is a terminal.
    """
    _checked("candidates", candidates, numbers.Integral, 1000)
    _checked("seconds_per_candidate", seconds_per_candidate, numbers.Real, 60)
    if tolerance is not None:
        _checked("tolerance", tolerance, numbers.Real, 1)
    options = c.TuneOptions(
        sizeof(c.TuneOptions), candidates, bool(dry_run), seconds_per_candidate, tolerance or 0
    )
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    tuner = _Tuner(options, progress)
    _handles.tuners.append(tuner)
    try:
        yield tuner.results
    finally:
        _handles.tuners.remove(tuner)
        if not dry_run:
            _handles.forget_kernels()
    if not tuner.results:
        warnings.warn(
            "attnc: nothing was tuned, since the block launched no attention on a GPU without a "
            "schedule of its own. Without a GPU, `attnc explain` predicts the time",
            RuntimeWarning,
            stacklevel=3,
        )
