"""The prepared calls, by all that they were prepared from.

A growing cache misses at each step, so a call that differs from another only by it is derived from
that base, and shares its checks. Few derived calls are kept: holding them all would cost more in
Python's garbage collector than deriving them does.
"""

from collections import deque
from typing import Any

from attnc._handles import forgetters

Key = tuple[object, ...]

_MAX_PREPARED, _MAX_DERIVED = 2048, 64
_prepared: dict[Key, Any] = {}
_bases: dict[Key, Any] = {}  # by what similar calls share
_derived: deque[Key] = deque()

find = _prepared.get
find_base = _bases.get


def _put(table: dict[Key, Any], key: Key, call: object) -> None:
    if len(table) >= _MAX_PREPARED:
        table.clear()
    table[key] = call


def add(key: Key, call: object, similarity: Key | None) -> None:
    """With a `similarity`, it becomes the base of the calls that have the same."""
    _put(_prepared, key, call)
    if similarity:
        _put(_bases, similarity, call)


def add_derived(key: Key, call: object) -> None:
    _put(_prepared, key, call)
    _derived.append(key)
    if len(_derived) > _MAX_DERIVED:
        _prepared.pop(_derived.popleft(), None)


def forget() -> None:
    for table in _prepared, _bases, _derived:
        table.clear()


forgetters.append(forget)
