"""The indexing backends. Each is a module with the four functions of `portable`."""

from __future__ import annotations

from types import ModuleType

import torch

from ..._runtime.triton_choice import TritonChoice
from . import portable

_uses_triton = TritonChoice("indexing")


def backend_for(device: torch.device, dtypes: tuple[torch.dtype, ...], scoped: str) -> ModuleType:
    if not _uses_triton(device, dtypes, scoped):
        return portable
    from . import fused

    return fused
