"""Launches a Triton kernel on the device of its tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def _start(kernel: Any, grid: tuple[int], arguments: Sequence[Any], constants: Mapping[str, Any]) -> None:
    kernel[grid](*arguments, **constants)


def launch(kernel: Any, programs: int, on: Tensor, *arguments: Any, **constants: Any) -> None:
    """`debug` keeps a kernel's own assertions; the overflow checks that come with it are not wanted."""
    if programs:
        with torch.cuda.device(on.get_device()):
            _start(kernel, (programs,), arguments, constants | {"debug": True, "sanitize_overflow": False})
