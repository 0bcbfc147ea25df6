"""Our kernels for sm90: the packing ones, and products on the sparse tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...._runtime.device import Device
from .. import packing
from . import fp8, fused, plain

PLANNERS: dict[str, Callable[..., Callable[..., Any]]] = packing.PLANNERS | {
    "product": plain.product,
    "masked_product": plain.masked_product,
    "kept_product": fused.kept_product,
    "activated_product": fused.activated_product,
    "differentiated_product": fused.differentiated_product,
    "fp8_product": fp8.product,
    "fp8_linear": fp8.linear,
}


def objections(step: str, device: Device, dtype: torch.dtype) -> list[str]:
    if device.arch != 90:
        return [f"needs a Hopper GPU (sm90), not {device}"]
    return packing.dtype_objections(step, dtype)
