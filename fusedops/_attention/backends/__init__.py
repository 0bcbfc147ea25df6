"""The attention backends, by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..._runtime import dispatch
from ..call import Kernel
from ..plans.capabilities import Backend
from ..problem import Problem
from . import hopper, pytorch, triton
from .borrowed import ck, cudnn, cudnn_graphs, cutlass, flash2, flash3, flash4, flash_package


def _guarded(plan: Callable[[Problem], Kernel[Any]]) -> Callable[[Problem], Kernel[Any]]:
    return lambda problem: Kernel(dispatch.borrowed(dispatch.borrowed(plan)(problem).run))


def _borrowed(backend: Backend) -> Backend:
    """No list says which kernels a build of another library has, so a failure at the first call declines it."""
    return replace(backend, plan_forward=_guarded(backend.plan_forward), plan_backward=_guarded(backend.plan_backward))


_ALL = (
    hopper.BACKEND,
    triton.BACKEND,
    _borrowed(flash3.BACKEND),
    _borrowed(flash4.BACKEND),
    _borrowed(cudnn.BACKEND).extended_by(_borrowed(cudnn_graphs.BACKEND)),
    _borrowed(flash2.BACKEND).extended_by(_borrowed(flash_package.BACKEND)),
    _borrowed(cutlass.BACKEND),
    _borrowed(ck.BACKEND),
    pytorch.BACKEND,
)
BACKENDS = {backend.name: backend for backend in _ALL}
