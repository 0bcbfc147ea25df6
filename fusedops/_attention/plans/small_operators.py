"""Dispatch for the small operators around attention: merging, quantising and building block masks.

Each has plain operations, which count as the `torch` backend, and kernels for some of attention's other backends.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from ..._runtime.device import Device
from ..._runtime.dispatch import Fallback, Override, Runner, Selection
from ..._runtime.plan_cache import PlanCache
from ..backends import BACKENDS
from . import planning
from .planning import ATTENTION

Planners = Mapping[str, Callable[[Device], Runner] | str]
"""Each backend, in order of preference, maps to the function that plans its kernel, or to why it cannot serve."""

_PLANS: PlanCache[Fallback] = PlanCache()


def _fallback(name: str, device: torch.device, scoped: str, planners: Planners) -> Fallback:
    card, override = planning.describe(device), ATTENTION.override(scoped)
    # A forced backend that has no kernel for this operator says nothing of it, and so leaves it to the usual order.
    usual = [backend for backend in planners if backend != "triton" or device.type == "cuda"]
    forced = [each for backend in override.forced for each in ([backend] if backend in planners else usual)]
    disabled = tuple(backend for backend in override.disabled if backend != "torch")

    def objections(backend: str) -> list[str]:
        absent = BACKENDS[backend].unavailable(card)
        planner = planners[backend]
        return [absent] if absent else [planner] if isinstance(planner, str) else []

    def plan(backend: str, *_: Any) -> Runner:
        planner = planners[backend]
        assert not isinstance(planner, str)
        return planner(card)

    override = Override(tuple(dict.fromkeys(forced)), override.source, disabled)
    return Fallback(Selection(lambda: f"{name} on {card}", usual, override, objections), plan)


def choose(name: str, key: Hashable, device: torch.device, scoped: str, planners: Callable[[], Planners]) -> Runner:
    """The operator's function. `key` holds all else that the planners depend on, and they must capture no tensor."""
    key = (name, key, device, scoped, ATTENTION.environment())
    return (_PLANS.get(key) or _PLANS.add(key, _fallback(name, device, scoped, planners()))).run
