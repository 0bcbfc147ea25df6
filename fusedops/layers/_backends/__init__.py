"""The layers run plain operations or Triton kernels. Both backends have the same functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime import triton_support
from ..._runtime.device import describe
from ..._runtime.dispatch import Family, Function, Served
from ..._runtime.settings import scoped_names
from ..._runtime.tracing import needs_operator
from . import pytorch

_LAYERS = Family("layers")


def _function(backend: str, name: str) -> Function:
    if backend == "torch":
        return getattr(pytorch, name)
    from . import triton

    return getattr(triton, name)


def run(name: str, tensors: Sequence[Tensor], *arguments: Any) -> Any:
    """`tensors` are those with values. A compiler gets plain operations, which it fuses with their neighbours."""
    if needs_operator(*tensors):
        return getattr(pytorch, name)(*arguments)
    device, dtypes, scoped = tensors[0].device, tuple(x.dtype for x in tensors), scoped_names()
    key = (name, device, dtypes, scoped, _LAYERS.environment())
    if (served := _LAYERS.plans.get(key)) is None:
        selection = triton_support.select(_LAYERS, describe(device), dtypes, scoped)
        served = _LAYERS.plans.add(key, Served(selection, lambda backend: _function(backend, name)))
    return served.run(*arguments)
