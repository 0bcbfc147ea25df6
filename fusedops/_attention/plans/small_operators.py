"""Dispatch for the small operators around attention, which have a kernel and plain operations."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..._runtime import triton_support
from ..._runtime.device import Device, describe
from ..._runtime.dispatch import Function, Override, Selection, Served
from . import planning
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
    return Served(selection, lambda backend, *_: plain if backend == "torch" or kernel is None else kernel())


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


def on_hopper(
    key: tuple[Hashable, ...], device: torch.device, scoped: str, plan: Callable[[Device], Function], other: Function
) -> Function:
    """A CUDA kernel's function where the card and the overrides allow it, or `other`. `key` starts with a name."""
    key = (*key, device, scoped, ATTENTION.environment())
    if (served := ATTENTION.plans.get(key)) is None:
        card = planning.describe(device)
        names = ("hopper", "torch") if card.arch == 90 and ATTENTION.override(scoped).allows("hopper") else ("torch",)
        selection = Selection(lambda: f"{key[0]} on {card}", names, Override(), lambda name: [])
        served = ATTENTION.plans.add(key, Served(selection, lambda name, *_: plan(card) if name == "hopper" else other))
    return served.run  # type: ignore[no-any-return]
