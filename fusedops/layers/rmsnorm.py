"""Root-mean-square normalisation, on PyTorch's own fused operator."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._runtime.torch_private import in_forward_mode

__all__ = ["RMSNorm", "rms_norm", "rms_norm_add"]


def _check(x: Tensor, weight: Tensor | None) -> None:
    if x.ndim == 0 or not x.is_floating_point():
        raise ValueError(
            f"x must be a floating-point tensor with at least one dimension, got {x.dtype} {list(x.shape)}"
        )
    if weight is not None and (weight.shape != x.shape[-1:] or weight.device != x.device):
        raise ValueError(
            f"weight must have shape [{x.shape[-1]}] on {x.device}, got {list(weight.shape)} on {weight.device}"
        )


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """`x * (mean(x ** 2) + eps) ** -0.5 * weight` over the last dimension, in float32, rounded once to `x`'s dtype."""
    _check(x, weight)
    dtype = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    if in_forward_mode():  # the fused operator's second derivative in forward mode is wrong
        wide = x.to(torch.promote_types(dtype, torch.float32))
        normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        return (normed if weight is None else normed * weight).to(x.dtype)
    return F.rms_norm(x.to(dtype), x.shape[-1:], None if weight is None else weight.to(dtype), eps).to(x.dtype)


def rms_norm_add(x: Tensor, y: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Adds `y` to `x` in place, and returns the norm of the sum as a new tensor."""
    _check(x, weight)
    if y.shape != x.shape or y.device != x.device:
        raise ValueError(f"y must have shape {list(x.shape)} on {x.device}, got {list(y.shape)} on {y.device}")
    x += y
    # The next layer adds to x again, which must not change what this one's backward pass reads.
    kept = torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad))
    return rms_norm(x.clone() if kept else x, weight, eps)


class RMSNorm(nn.Module):
    """Divides by the root mean square of the last dimension, and multiplies by a weight."""

    def __init__(self, dim: int, include_weight: bool = True, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim)) if include_weight else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def increment_and_forward_(self, x: Tensor, y: Tensor) -> Tensor:
        """Adds `y` to `x` in place, and returns the norm of the sum."""
        return rms_norm_add(x, y, self.weight, self.eps)
