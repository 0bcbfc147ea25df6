"""The attention backends, by name."""

from dataclasses import replace

from ..._runtime.dispatch import planning_borrowed
from ..plans.capabilities import Backend
from . import hopper, pytorch, triton
from .borrowed import ck, cudnn, cudnn_graphs, cutlass, flash2, flash3, flash4, flash_package


def _borrowed(backend: Backend) -> Backend:
    """No list says which kernels a build of another library has, so a failure at the first call declines it."""
    return replace(
        backend,
        plan_forward=planning_borrowed(backend.plan_forward),
        plan_backward=planning_borrowed(backend.plan_backward),
    )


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
