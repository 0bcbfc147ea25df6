"""A bounded map from a call's signature to its plan."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


def form(x: Tensor) -> Hashable:
    """Returns all that a plan may depend on in a tensor."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


class _Recent(dict[Hashable, Any]):
    """A miss asks `on_miss`, so that a hit stays a bare dictionary lookup."""

    on_miss: Callable[[Hashable], Any]

    def __missing__(self, key: Hashable) -> Any:
        return self.on_miss(key)


class PlanCache(Generic[T]):
    """Keeps two generations of up to `capacity` entries each. `get` gives None for a key that it does not have.

    When the recent generation is full it becomes the older one, and the older one is dropped. An entry that is asked
    for returns to the recent generation, so new shapes never evict one that runs at every step.
    """

    def __init__(self, capacity: int = 1024) -> None:
        self.capacity = capacity
        self._recent = _Recent()
        self._recent.on_miss = self._renew
        self._older: dict[Hashable, T] = {}
        self._lock = threading.Lock()
        self.get: Callable[[Hashable], T | None] = self._recent.__getitem__
        _all_caches.add(self)

    def _renew(self, key: Hashable) -> T | None:
        entry = self._older.pop(key, None)
        return None if entry is None else self.add(key, entry)

    def add(self, key: Hashable, entry: T) -> T:
        with self._lock:
            if len(self._recent) >= self.capacity:
                self._older = dict(self._recent)
                self._recent.clear()
            self._recent[key] = entry
        return entry

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._older = {}

    def __len__(self) -> int:
        return len(self._recent) + len(self._older)


_all_caches: weakref.WeakSet[PlanCache[Any]] = weakref.WeakSet()


def forget_plans() -> None:
    """Empties every cache, so that each operator is planned anew."""
    for cache in _all_caches:
        cache.clear()
