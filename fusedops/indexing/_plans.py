"""Checks each form of arguments once, chooses the backend, and remembers the function to call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import triton_support
from .._runtime.device import describe
from .._runtime.dispatch import Fallback, Family, Runner
from .._runtime.plan_cache import PlanCache, form
from . import _validate
from ._backends import pytorch

INDEXING = Family("indexing")
_plans: PlanCache[Fallback] = PlanCache()
_environment = INDEXING.environment
_ANY_ALPHA = 1.0
"""A plan does not depend on `alpha`."""


def _plan_with(name: str, backend: str, *arguments: Any) -> Runner:
    if backend == "torch":
        return getattr(pytorch, name)
    from ._backends import triton

    return getattr(triton, f"plan_{name}")(*arguments)


def _plan(name: str, scoped: str, tensors: Sequence[Tensor | None], *arguments: Any) -> Fallback:
    """`tensors` are those with values, and the first is never None. `arguments` are those of the call."""
    present = [x for x in tensors if x is not None]
    dtypes = tuple(x.dtype for x in present)
    selection = triton_support.select(INDEXING, describe(present[0].device), dtypes, scoped)
    return Fallback(selection, functools.partial(_plan_with, name), *arguments)


def add(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, scoped: str) -> Fallback:
    key = ("add", scoped, _environment(), form(input), form(index), form(source), scaling is None or form(scaling))
    if plan := _plans.get(key):
        return plan
    _validate.check_add(input, index, source, scaling)
    _validate.check_not_expanded(input)
    plan = _plan("add", scoped, (input, source, scaling), input, index, source, scaling, _ANY_ALPHA)
    if not source.numel():
        plan.run = lambda *_: None
    return _plans.add(key, plan)


def add_backward(
    grad: Tensor, index: Tensor, source: Tensor | None, scaling: Tensor | None, dtype: torch.dtype, scoped: str
) -> Fallback:
    tensors = (grad, index, source, scaling)
    key = ("add_backward", scoped, _environment(), dtype, *[x is None or form(x) for x in tensors])
    if plan := _plans.get(key):
        return plan
    values = (grad, scaling, grad.new_empty(0, dtype=dtype))
    return _plans.add(key, _plan("add_backward", scoped, values, *tensors, _ANY_ALPHA, dtype))


def select(sources: Sequence[Tensor], indices: Sequence[Tensor], scoped: str) -> Fallback:
    key = ("select", scoped, _environment(), len(sources), *map(form, sources), *map(form, indices))
    if plan := _plans.get(key):
        return plan
    _validate.check_select(sources, indices)
    return _plans.add(key, _plan("select", scoped, sources, sources, indices))


def select_backward(
    grad: Tensor, indices: Sequence[Tensor], rows: Sequence[int], widths: Sequence[int], scoped: str
) -> Fallback:
    key = ("select_backward", scoped, _environment(), form(grad), *map(form, indices), *rows, *widths)
    return _plans.get(key) or _plans.add(key, _plan("select_backward", scoped, (grad,), grad, indices, rows, widths))
