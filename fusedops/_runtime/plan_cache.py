"""A bounded map from a call's signature to its plan."""

from __future__ import annotations

import collections
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


def form(x: Tensor) -> Hashable:
    """All that a plan may depend on in a tensor."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


class PlanCache(Generic[T]):
    """Drops the oldest plan when full. A hit is a bare dictionary lookup, with no recency to update."""

    def __init__(self, capacity: int = 1024) -> None:
        self.capacity = capacity
        self._plans: dict[Hashable, T] = {}
        self._by_age: collections.deque[Hashable] = collections.deque()
        self._lock = threading.Lock()
        self.get = self._plans.get

    def add(self, key: Hashable, plan: T) -> T:
        with self._lock:
            if len(self._by_age) >= self.capacity:
                self._plans.pop(self._by_age.popleft(), None)
            self._plans[key] = plan
            self._by_age.append(key)
        return plan

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()
            self._by_age.clear()

    def __len__(self) -> int:
        return len(self._plans)
