"""Dispatch for the small operators around attention, which have a Triton kernel and plain operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._runtime import triton_support
from .._runtime.device import describe
from .._runtime.dispatch import Function, Override, Selection, Served
from .planning import ATTENTION

_BACKENDS = ("triton", "torch")


def _serve(
    name: str, device: torch.device, scoped: str, plain: Function, kernel: Callable[[], Function] | None
) -> Served:
    facts = describe(device)
    override = ATTENTION.override(scoped)
    # An override that names only attention's other backends says nothing of these operators.
    forced = tuple(backend for backend in override.forced if backend in _BACKENDS)
    disabled = tuple(backend for backend in override.disabled if backend != "torch")
    selection = Selection(
        lambda: f"{name} on {facts}",
        _BACKENDS if device.type == "cuda" and kernel is not None else ("torch",),
        Override(forced, override.source if forced else "", disabled),
        lambda backend: triton_support.objections(backend, facts),
    )
    return Served(selection, lambda backend: plain if backend == "torch" or kernel is None else kernel())


def run(
    name: str,
    device: torch.device,
    scoped: str,
    plain: Function,
    kernel: Callable[[], Function] | None,
    *arguments: Any,
) -> Any:
    """`kernel` imports the Triton function. It is None for arguments that only plain operations take."""
    key = (name, device, scoped, kernel is None, ATTENTION.environment())
    served = ATTENTION.plans.get(key) or ATTENTION.plans.add(key, _serve(name, device, scoped, plain, kernel))
    return served.run(*arguments)
