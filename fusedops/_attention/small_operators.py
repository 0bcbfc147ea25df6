"""Whether the small operators around attention run as Triton kernels."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._runtime import settings, triton_choice
from .._runtime.device import describe

_environment = settings.environment_reader("fmha")


@functools.lru_cache(64)
def _decide(device: torch.device, scoped: str, least_arch: int, environment: object) -> bool:
    facts, (forced, _, disabled) = describe(device), settings.resolve("fmha", scoped)
    if "triton" in disabled or forced[:1] == ("torch",) or triton_choice.unavailable(facts):
        return False
    return facts.arch >= least_arch


def uses_triton(x: Tensor, scoped: str, least_arch: int = 0) -> bool:
    """Wherever they can, unless `torch` is forced or `triton` disabled. The interpreter must be asked for."""
    return (x.is_cuda or "triton" in scoped) and _decide(x.device, scoped, least_arch, _environment())
