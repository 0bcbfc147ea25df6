"""The backends. Each turns the arguments of a step into a function that takes such arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..._runtime.device import Device
from . import cusparselt, hopper, pytorch


class Backend(Protocol):
    PLANNERS: dict[str, Callable[..., Callable[..., Any]]]
    """Each step has a planner. Each takes the device and the step's arguments."""

    def objections(self, step: str, device: Device, dtype: torch.dtype) -> list[str]: ...


BACKENDS: dict[str, Backend] = {"hopper": hopper, "cusparselt": cusparselt, "torch": pytorch}
"""They are in order of preference."""
