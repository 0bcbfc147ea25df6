"""Chooses between `triton` and `torch`, for the families that have just those two backends."""

from __future__ import annotations

import importlib.util

import torch

from . import settings
from .device import Device, describe
from .plan_cache import PlanCache
from .selection import Selection

_PREFERENCE = ("torch", "triton")
"""The Triton kernels have not run their whole test suite on a GPU, so they serve only when asked for."""
_TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def objections(name: str, device: Device, dtypes: tuple[torch.dtype, ...] = ()) -> list[str]:
    if name == "torch":
        return []
    if importlib.util.find_spec("triton") is None:
        return ["needs the triton package"]
    if not (device.arch >= 80 or device.kind == "rocm" or settings.triton_is_interpreted()):
        return [f"needs a GPU (sm80 or later, or AMD), not {device}"]
    return [f"does not take {dtype}" for dtype in dict.fromkeys(dtypes) if dtype not in _TRITON_DTYPES]


class TritonChoice:
    def __init__(self, family: str) -> None:
        self._family, self._environment = family, settings.environment_reader(family)
        self._chosen: PlanCache[str] = PlanCache()

    def __call__(self, device: torch.device, dtypes: tuple[torch.dtype, ...], scoped: str) -> bool:
        """Whether Triton serves a call on tensors of these dtypes."""
        key = (device, dtypes, scoped, self._environment())
        if (name := self._chosen.get(key)) is None:
            facts, override = describe(device), settings.resolve(self._family, scoped)
            selection = Selection.among(
                f"{self._family} on {facts}", _PREFERENCE, override, lambda name: objections(name, facts, dtypes)
            )
            name = self._chosen.add(key, selection.build(str))
        return name == "triton"
