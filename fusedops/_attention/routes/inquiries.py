"""What an interface may ask the engine without running a call. Only the engine knows of cards and backends."""

from __future__ import annotations

import torch

from ..._runtime.device import HOPPER, Device
from ..._runtime.dispatch import Explanation, Override
from ..._runtime.plan_cache import PlanCache, forget_plans
from ..._runtime.torch_private import constant_when_compiled
from ..backends import BACKENDS
from ..call import Call, Options
from ..plans import calibration, planning, preference
from ..plans.capabilities import Backend, Capabilities, Feature
from ..plans.planning import ATTENTION, kind_of
from ..problem import Problem
from . import operators

__all__ = ["Capabilities", "Feature"]


_overrides: PlanCache[Override] = PlanCache()


def _override(scoped: str) -> Override:
    key = (scoped, ATTENTION.environment())
    return _overrides.get(key) or _overrides.add(key, ATTENTION.override(scoped))


def is_available(name: str, device: torch.device) -> bool:
    """Whether the backend of this name runs on this device."""
    return BACKENDS[name].unavailable(planning.describe(device)) is None


@constant_when_compiled
def has_own_kernels(device: torch.device, scoped: str) -> bool:
    """Whether our CUDA kernels would serve on this device. `scoped` is from `settings.scoped_names`."""
    return is_available("hopper", device) and _override(scoped).allows("hopper")


@constant_when_compiled
def is_forced(scoped: str) -> bool:
    """Whether an override names the backends."""
    return bool(_override(scoped).forced)


def problem_of(call: Call, options: Options) -> Problem:
    return kind_of(call, options).problem(call)


def chosen_backend(call: Call, options: Options, backward: bool) -> str:
    """Raises if none can serve."""
    kind = kind_of(call, options)
    return kind.select(kind.problem(call), backward).require()


def explain(call: Call, options: Options) -> Explanation:
    call = operators.lowered(call, options)
    kind = kind_of(call, options)
    problem = kind.problem(call)
    parts = {"forward": kind.select(problem, backward=False), "backward": kind.select(problem, backward=True)}
    calibrated = ", in the calibrated order" if calibration.finding_for(problem, backward=False) else ""
    return Explanation(f"attention with {problem}{calibrated}", parts)


def backend_named(name: str) -> Backend | None:
    return BACKENDS.get(name)


def is_installed(backend: Backend) -> bool:
    """Whether this installation has its kernels, whatever the device."""
    if backend.archs is not None and torch.version.cuda is None:
        return False
    return not backend.missing(Device("rocm") if torch.version.hip else HOPPER)


def uses_flash3() -> bool:
    return preference.use_flash3


def set_use_flash3(use: bool) -> None:
    preference.use_flash3 = use
    forget_plans()
