"""Pruning and masking, with their gradients. The mask is a constant."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import is_legacy_batched
from .._runtime.tracing import is_transformed
from . import _dense
from ._backends import pytorch
from ._packed import Packed
from ._tensor import CLASSES, Sparse24Tensor, parts_of


def _remember(ctx: Any, parts: Packed, kind: type[Sparse24Tensor], gradient: str, factors: tuple[float, float]) -> None:
    """The values are not kept: a gradient needs the mask and the metadata alone."""
    nothing = parts.values.new_empty(0)
    ctx.pattern = None if gradient == "ste" else parts._replace(values=nothing, values_t=nothing)
    ctx.kind, ctx.gradient, ctx.factors = kind, gradient, factors


def _gradient(ctx: Any, incoming: Tensor) -> Tensor:
    if ctx.gradient == "scaled" and isinstance(incoming, Sparse24Tensor):
        raise AssertionError("sparsify24_ste needs a dense gradient, but got a Sparse24Tensor")
    if ctx.gradient == "ste" or isinstance(incoming, Sparse24Tensor):
        return incoming
    if is_transformed() or (type(incoming) is Tensor and is_legacy_batched(incoming)):
        keep = pytorch.decode_masks(ctx.pattern.masks, ctx.pattern.flipped, *incoming.shape)
        return _dense.scaled(incoming, keep, *ctx.factors)
    if ctx.gradient == "24sparse":
        return _Mask.apply(incoming, ctx.pattern, ctx.kind, "24sparse", (0.0, 1.0))
    return _Mask.apply(incoming, ctx.pattern, None, "scaled", ctx.factors).contiguous()


class _Prune(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, algo: str, backend: str, gradient: str, factors: tuple[float, float], scoped: str
    ) -> Tensor:
        if isinstance(x, Sparse24Tensor):
            parts, kind = parts_of(x), type(x)
        else:
            parts, kind = Packed.prune(x, algo, scoped), CLASSES[backend]
        if ctx.needs_input_grad[0]:
            _remember(ctx, parts, kind, gradient, factors)
        return kind._of(parts)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _gradient(ctx, incoming), None, None, None, None, None


class _Mask(torch.autograd.Function):
    """Packs `x` as a `kind`, or without one scales it by `factors`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        pattern: Packed,
        kind: type[Sparse24Tensor] | None,
        gradient: str,
        factors: tuple[float, float],
    ) -> Tensor:
        if ctx.needs_input_grad[0]:
            _remember(ctx, pattern, kind or CLASSES["cutlass"], gradient, factors)
        x = parts_of(x).to_dense() if isinstance(x, Sparse24Tensor) else x
        return kind._of(pattern.like(x)) if kind else pattern.scale(x, *factors)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _gradient(ctx, incoming), None, None, None, None


def prune(x: Tensor, algo: str, backend: str, gradient: str, pruned: float, kept: float, scoped: str) -> Any:
    """`gradient` is one of the public modes, or "scaled"."""
    return _Prune.apply(x, algo, backend, gradient, (pruned, kept), scoped)


def mask(x: Tensor, pattern: Sparse24Tensor, backend: str, gradient: str, scoped: str) -> Tensor:
    kind = None if backend == "dense" else CLASSES.get(backend, type(pattern))
    return _Mask.apply(x, parts_of(pattern)._replace(scoped=scoped), kind, gradient, (0.0, 1.0))
