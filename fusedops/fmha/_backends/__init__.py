"""The attention backends, by name."""

from . import generic, hopper, portable
from .borrowed import cudnn, cutlass, flash2

BACKENDS = {module.BACKEND.name: module.BACKEND for module in (hopper, generic, cudnn, flash2, cutlass, portable)}
