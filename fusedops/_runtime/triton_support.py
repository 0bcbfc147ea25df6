"""Where Triton runs, and the choice between `triton` and `torch` for the families that have just those two."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from . import settings
from .device import Device
from .dispatch import Family, Selection

_TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@functools.cache
def _can_build_launchers() -> bool:
    """Triton compiles a small C module for each kernel, with $CC, gcc or clang."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists()
    return headers and any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))


def unavailable(device: Device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs the triton package"
    if settings.triton_is_interpreted():
        return None
    if not (device.arch >= 80 or device.kind == "rocm"):
        return f"needs a GPU (sm80 or later, or AMD), not {device}"
    return None if _can_build_launchers() else "Triton needs a C compiler and Python's headers"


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
