"""The backends. Each turns the arguments of a step into a function that takes such arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..._runtime.device import Device
from . import cusparselt, hopper, pytorch

PRODUCTS = ("product", "masked_product")


class Backend(Protocol):
    def objections(self, multiplies: bool, device: Device, dtype: torch.dtype) -> list[str]: ...

    def plan(self, step: str, device: Device, *arguments: Any) -> Callable[..., Any]: ...


BACKENDS: dict[str, Backend] = {"hopper": hopper, "cusparselt": cusparselt, "torch": pytorch}
"""In order of preference."""
