"""The attention backends, by name."""

from . import hopper, pytorch, triton
from .borrowed import ck, cudnn, cudnn_graphs, cutlass, flash2, flash3, flash4, flash_package

_ALL = (
    hopper.BACKEND,
    triton.BACKEND,
    flash3.BACKEND,
    flash4.BACKEND,
    cudnn.BACKEND.extended_by(cudnn_graphs.BACKEND),
    flash2.BACKEND.extended_by(flash_package.BACKEND),
    cutlass.BACKEND,
    ck.BACKEND,
    pytorch.BACKEND,
)
BACKENDS = {backend.name: backend for backend in _ALL}
