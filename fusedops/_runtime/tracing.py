"""Whether a call must go through a registered operator."""

from __future__ import annotations

import torch
from torch import Tensor

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def needs_operator(*tensors: Tensor) -> bool:
    """True if anything is watching the dispatcher, which a direct launch would bypass."""
    return (
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
