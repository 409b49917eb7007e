"""Several implementations of one problem. Each gets a time only if its result is right."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from benchmarks.clock import Call, race


class Contender(NamedTuple):
    name: str  # its column. Several of one name are ways to call it, and the fastest counts
    prepare: Callable[[], Call]  # does all that stays outside the timing
    is_right: Callable[[Any], bool]  # of the call's result


class Problem(NamedTuple):
    contenders: list[Contender]
    work: float  # the FLOPs of a call, or the bytes of the cache that it reads


class Case(Protocol):
    def problem(self, device: str) -> Problem: ...


def teraflops(work: float, seconds: Mapping[str, float]) -> dict[str, float]:
    return {name: work / time / 1e12 for name, time in seconds.items()}


class Suite(NamedTuple):
    cases: Mapping[str, Case]
    peers: Sequence[str]
    own: Sequence[str] = ("attnc",)  # the contenders that run attnc
    unit: str = "TFLOP/s"
    figures: Callable[[float, Mapping[str, float]], dict[str, float]] = teraflops
    more_columns: Sequence[str] = ()  # that `figures` adds


def cause(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip()[:200].splitlines()[:1]])


def first_call(contender: Contender) -> tuple[Call, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch explains each back end that it rules out
        call = contender.prepare()
        return call, call()


def measure(
    contenders: Sequence[Contender], required: Collection[str], note: Callable[[str], None]
) -> dict[str, float]:
    """Seconds a call, by name, or NaN if it is wrong before or after the timing.

    One that raises gets NaN too if it is `required`, and else no entry. `note` is told why.
    """
    calls, wrong = {}, set()
    for n, contender in enumerate(contenders):
        try:
            call, result = first_call(contender)
            if contender.is_right(result):
                calls[n] = call
                continue
            note(f"{contender.name} gave a wrong result, and isn't timed")
            wrong.add(contender.name)
        except Exception as error:  # a peer may refuse with any type, such as AssertionError
            note(f"{contender.name} failed, and is left out: {cause(error)}")
            if contender.name in required:
                wrong.add(contender.name)
    times: dict[str, float] = {}
    for n, seconds in race(calls).items():
        name = contenders[n].name
        if contenders[n].is_right(calls[n]()):
            times[name] = min(seconds, times.get(name, math.inf))
        else:
            note(f"{name} gave a wrong result after the timing")
            wrong.add(name)
    return dict.fromkeys(sorted(wrong), math.nan) | times
