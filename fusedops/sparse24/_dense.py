"""Pruning with ordinary tensors, for `torch.func` and forward mode, which cannot look inside a `Sparse24Tensor`."""

# No `from __future__ import annotations`: PyTorch reads the schema from the annotations.
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime.torch_private import without_forward_gradients
from ._format import ALGORITHMS
from ._packed import Packed

MASKS = WeakIdKeyDictionary()
"""The mask of each result of `masked`, so that it can be a pattern."""


@torch.library.custom_op("fusedops::_sparse24_kept", mutates_args=())
def kept(x: Tensor, algo: str, scoped: str) -> Tensor:
    """The mask, as booleans."""
    with without_forward_gradients():
        return Packed.prune(x, algo, scoped).keep().clone(memory_format=torch.contiguous_format)


@kept.register_fake
def _kept_shape(x: Tensor, algo: str, scoped: str) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool)


@kept.register_vmap
def _kept_for_each(info: Any, in_dims: Any, x: Tensor, algo: str, scoped: str) -> tuple[Tensor, int]:
    """Stacks the samples, each padded to whole tiles with what ranks last."""
    x = x.movedim(in_dims[0], 0)
    rows = x.shape[1]
    padded = F.pad(x, (0, 0, 0, -rows % 4), value=0 if ALGORITHMS[algo].magnitude else -torch.inf)
    return kept(padded.flatten(0, 1), algo, scoped).view(padded.shape)[:, :rows], 0


def scaled(x: Tensor, keep: Tensor, pruned: float, kept: float) -> Tensor:
    """A factor of zero gives zero, whatever the element."""
    return torch.where(keep, x * kept if kept else 0, x * pruned if pruned else x.new_zeros(()))


class StandIn(torch.autograd.Function):
    """Gives `value`, with derivatives as if it were `x` times one factor where pruned and another where kept."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, value: Tensor, keep: Tensor, pruned: float, kept: float) -> Tensor:
        return value.where(keep, 0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, _, keep, ctx.pruned, ctx.kept = inputs
        ctx.save_for_backward(keep)
        ctx.save_for_forward(keep)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return scaled(gradient, ctx.saved_tensors[0], ctx.pruned, ctx.kept), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return scaled(tangent, ctx.saved_tensors[0], ctx.pruned, ctx.kept)


def factors_for(gradient: str) -> tuple[float, float]:
    return (1.0, 1.0) if gradient == "ste" else (0.0, 1.0)


def masked(x: Tensor, keep: Tensor, factors: tuple[float, float]) -> Tensor:
    result = x.where(keep, 0) if factors == (0.0, 1.0) else StandIn.apply(x, x.detach(), keep, *factors)
    if not torch.compiler.is_compiling():
        MASKS[result] = keep
    return result
