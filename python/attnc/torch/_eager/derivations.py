"""Prepared calls that are derived from similar ones."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")
Key = tuple[object, ...]

_MAX_DERIVED = 64


class Derivations(Generic[T]):
    """A growing cache misses at each step, so calls that differ only by it share their checks.

    Few of the derived calls are kept: holding them all would cost more in Python's garbage
    collector than deriving them does.
    """

    def __init__(self, prepared: dict[Key, T]) -> None:
        self.bases: dict[Key, T] = {}  # by what the similar calls share
        self._prepared = prepared
        self._recent: deque[Key] = deque()

    def add(self, key: Key, derived: T) -> T:
        self._prepared[key] = derived
        self._recent.append(key)
        if len(self._recent) > _MAX_DERIVED:
            self._prepared.pop(self._recent.popleft(), None)
        return derived
