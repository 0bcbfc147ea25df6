"""Chooses the backend of a step, and remembers the plan for arguments of the same form."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.device import Device, describe
from .._runtime.dispatch import Fallback, Family, Selection
from .._runtime.plan_cache import PlanCache, form
from ._backends import BACKENDS, composed, pytorch

_SPARSE24 = Family("sparse24")
_plans: PlanCache[Fallback] = PlanCache()
_environment = _SPARSE24.environment


def select(step: str, device: Device, dtype: torch.dtype, scoped: str) -> Selection:
    return Selection(
        lambda: f"the 2:4 {step.replace('_', ' ')} step in {dtype} on {device}",
        BACKENDS,
        _SPARSE24.override(scoped),
        lambda name: BACKENDS[name].objections(step, device, dtype),
    )


def _through_dense(scoped: str) -> Callable[..., Any]:
    """The `torch` product, but with the best backend that there is for unpacking."""

    def product(values: Tensor, meta: Tensor, rows: int, dense: Tensor, bias: Tensor | None, flip: bool) -> Tensor:
        return pytorch.multiply(run("unpack", scoped, values, meta, rows, dense.shape[flip]), dense, bias, flip)

    return product


def _plan(step: str, scoped: str, backend: str, *arguments: Any) -> Callable[..., Any]:
    empty = any(isinstance(each, Tensor) and not each.numel() for each in arguments)
    if backend == "torch" and step == "product":
        return _through_dense(scoped)
    if step in composed.STEPS and (empty or step not in BACKENDS[backend].PLANNERS):
        return functools.partial(composed.STEPS[step], lambda inner, *given: run(inner, scoped, *given))
    return BACKENDS["torch" if empty else backend].PLANNERS[step](describe(arguments[0].device), *arguments)


def _make(step: str, scoped: str, arguments: tuple[Any, ...]) -> Fallback:
    selection = select(step, describe(arguments[0].device), arguments[0].dtype, scoped)
    return Fallback(selection, functools.partial(_plan, step, scoped), *arguments)


def run(step: str, scoped: str, *arguments: Any) -> Any:
    """The first argument is a tensor, with the step's device and dtype."""
    key = (step, scoped, _environment(), *[form(x) if isinstance(x, Tensor) else x for x in arguments])
    return (_plans.get(key) or _plans.add(key, _make(step, scoped, arguments))).run(*arguments)
