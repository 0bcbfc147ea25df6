"""Where Triton runs, and the choice between `triton` and `torch` for the families that have just those two."""

from __future__ import annotations

import functools
import importlib.util
import inspect

import torch

from . import settings
from .device import Device
from .dispatch import Family, Selection

_TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@functools.cache
def _lacks_sources() -> bool:
    """Triton compiles a kernel from its Python source, which some installations strip."""
    try:
        inspect.getsource(unavailable)
    except OSError:
        return True
    return False


@functools.cache
def _failure_to_start() -> str | None:
    """Triton builds a small C module to reach the driver, with whichever compiler it finds."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:
        return f"Triton could not start ({type(error).__name__}: {error})"
    return None


def unavailable(device: Device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs the triton package"
    if _lacks_sources():
        return "needs the Python sources of fusedops, which this installation lacks"
    if settings.triton_is_interpreted():
        return None
    if not (device.arch >= 80 or device.kind == "rocm"):
        return f"needs a GPU (sm80 or later, or AMD), not {device}"
    return _failure_to_start() if torch.cuda.is_available() else None


def objections(name: str, device: Device, dtypes: tuple[torch.dtype, ...] = ()) -> list[str]:
    if name == "torch":
        return []
    if reason := unavailable(device):
        return [reason]
    return [f"does not take {dtype}" for dtype in dict.fromkeys(dtypes) if dtype not in _TRITON_DTYPES]


def select(family: Family, device: Device, dtypes: tuple[torch.dtype, ...], scoped: str) -> Selection:
    """Triton's interpreter serves only when asked for."""
    preference = ("triton", "torch") if device.kind in ("cuda", "rocm") else ("torch", "triton")
    return Selection(
        lambda: f"{family.name} on {device}",
        preference,
        family.override(scoped),
        lambda name: objections(name, device, dtypes),
    )
