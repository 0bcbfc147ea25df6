"""The layers run plain operations, or the Triton kernels in `fused`."""

from __future__ import annotations

from torch import Tensor

from ..._runtime.settings import scoped_names
from ..._runtime.tracing import needs_operator
from ..._runtime.triton_choice import TritonChoice

_choice = TritonChoice("layers")


def uses_triton(*tensors: Tensor) -> bool:
    """Never while tracing: a compiler fuses the plain operations by itself, and with their neighbours."""
    return not needs_operator(*tensors) and _choice(tensors[0].device, tuple(x.dtype for x in tensors), scoped_names())
