"""What a direct launch must know of its tensors: whether they are real, and whether they share memory."""

from __future__ import annotations

import torch
from torch import Tensor

from .torch_private import (
    current_device,
    dispatch_modes,
    forward_gradients_enabled,
    functorch_is_active,
    in_forward_mode,
    is_legacy_batched,
    is_making_graph,
    jit_is_tracing,
    stream_is_capturing,
)

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def is_transformed() -> bool:
    """Inside a transform of `torch.func`, or forward-mode differentiation."""
    return functorch_is_active() or in_forward_mode()


def needs_operator(*tensors: Tensor) -> bool:
    """True if anything is watching the dispatcher, which a direct launch would bypass."""
    return (
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or dispatch_modes() > 0
        or functorch_is_active()
        or in_forward_mode()
        or jit_is_tracing()
    )


def is_only_watched(*tensors: Tensor) -> bool:
    """True if a dispatch mode sees an eager call on real tensors, and nothing records it for later."""
    is_recorded = torch.compiler.is_compiling() or jit_is_tracing() or is_making_graph()
    return dispatch_modes() > 0 and _PLAIN.issuperset(map(type, tensors)) and not is_recorded


def is_ordinary_backward(gradient: Tensor) -> bool:
    """False if this backward pass is itself differentiated, batched or traced."""
    return not (torch.is_grad_enabled() or needs_operator(gradient) or is_legacy_batched(gradient))


def refuse_forward_mode(operator: str) -> None:
    """Raises in a registered operator, which would drop tangents. Our own functions call it with those turned off."""
    if in_forward_mode() and forward_gradients_enabled():
        raise NotImplementedError(
            f"{operator} has no forward-mode derivative in an exported or traced graph; differentiate the model itself"
        )


def is_capturing(device: int) -> bool:
    """Whether the current stream of this GPU, which need not be the current one, is recording a CUDA graph."""
    if device == current_device():
        return stream_is_capturing()
    with torch.cuda.device(device):
        return stream_is_capturing()


def share_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def can_read(device: torch.device) -> bool:
    """Whether the host may look at values, which takes a sync."""
    if torch.compiler.is_compiling() or device.type == "meta" or is_transformed() or torch.jit.is_tracing():
        return False
    if device.type != "cuda":
        return True
    return not is_capturing(torch.cuda.current_device() if device.index is None else device.index)
