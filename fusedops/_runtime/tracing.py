"""What a direct launch must know of its tensors: whether they are real, and whether they share memory."""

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


def share_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()
