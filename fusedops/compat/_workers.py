"""Repeats a call in the processes that `multiprocessing` spawns, before they import the main script."""

from __future__ import annotations

import multiprocessing.spawn
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class _CalledWhenUnpickled:
    function: Callable[..., None]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def call_on_arrival(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """Replaces any earlier call."""
    prepare = multiprocessing.spawn.get_preparation_data
    call = _CalledWhenUnpickled(function, arguments)
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"fusedops": call}
    if sys.platform != "win32":  # a fork server would import the script without that data
        from multiprocessing import forkserver

        preloaded = getattr(getattr(forkserver, "_forkserver", None), "_preload_modules", ())
        forkserver.set_forkserver_preload([name for name in preloaded if name != "__main__"])
