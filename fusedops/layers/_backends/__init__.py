"""The layers run plain operations or Triton kernels. Both backends have the same functions."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._attention.cache import pytorch as cache_pytorch
from ..._runtime import triton_support
from ..._runtime.device import describe
from ..._runtime.dispatch import Fallback, Family, Runner, Selection
from ..._runtime.plan_cache import PlanCache
from ..._runtime.settings import scoped_names
from ..._runtime.tracing import needs_operator
from . import pytorch

LAYERS = Family("layers")
_plans: PlanCache[Fallback] = PlanCache()


def _function(backend: str, name: str) -> Runner:
    modules: tuple[ModuleType, ...] = (pytorch, cache_pytorch)
    if backend == "triton":
        from ..._attention.cache import triton as cache_triton
        from . import triton

        modules = (triton, cache_triton)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def _selection(tensors: Sequence[Tensor]) -> Selection:
    dtypes = tuple(x.dtype for x in tensors)
    return triton_support.select(LAYERS, describe(tensors[0].device), dtypes, scoped_names())


def run(name: str, tensors: Sequence[Tensor], *arguments: Any) -> Any:
    """`tensors` are those with values. A compiler gets plain operations, which it fuses with their neighbours."""
    if needs_operator(*tensors):
        return _function("torch", name)(*arguments)
    key = (name, tensors[0].device, tuple(x.dtype for x in tensors), scoped_names(), LAYERS.environment())
    if (served := _plans.get(key)) is None:
        served = _plans.add(key, Fallback(_selection(tensors), lambda backend, *_: _function(backend, name)))
    return served.run(*arguments)
