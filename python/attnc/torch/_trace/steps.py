"""The way from a call to all that its trace read, which a later call follows to find its own."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Step(NamedTuple):
    """Fills the next slot with `get` of an earlier one, for which `test` must give `expected`."""

    get: Callable[[Any], Any]
    parent: int
    test: Callable[[Any], Any]
    expected: Any


class Route(NamedTuple):
    steps: Sequence[Step]
    aliases: Sequence[tuple[int, int]]  # slots that must hold one object
    distinct: Sequence[int]  # and slots of which no two may


def follow(route: Route, root: Any) -> list[Any] | None:
    """The slots of another call, if it has the structure of the traced one."""
    steps, aliases, distinct = route
    slots = [root]
    try:
        for get, parent, test, expected in steps:
            value = get(slots[parent])
            found = test(value)
            if found is not expected and found != expected:
                return None
            slots.append(value)
    except Exception:  # a new trace raises it again, if the function gets that far
        return None
    for first, second in aliases:
        if slots[first] is not slots[second]:
            return None
    if distinct and len({id(slots[n]) for n in distinct}) < len(distinct):
        return None
    return slots


class _Computed(threading.local):
    """What getters gave in this call, so that each runs once, however many routes are tried."""

    def __init__(self) -> None:
        self.results: dict[tuple[int, str, int], tuple[Any, Any]] = {}


computed = _Computed()


def computed_getter(name: str, count: int) -> Callable[[Any], Any]:
    """For a property, after the function has read it `count` times."""

    def get(owner: Any) -> Any:
        key = id(owner), name, count
        known = computed.results.get(key)
        if known is None:
            known = computed.results[key] = owner, getattr(owner, name)
        return known[1]

    return get
