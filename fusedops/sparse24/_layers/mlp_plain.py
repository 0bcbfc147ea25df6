"""A fused MLP's gradients in dense operations, which can be differentiated again and batched."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_private import without_autocast
from .. import _activations


class Inputs(NamedTuple):
    """The differentiable inputs, or something for each. The layers are the gate if there is one, up and down."""

    x: Any
    matrices: Sequence[Any]
    biases: Sequence[Any]

    @classmethod
    def of(cls, flat: Sequence[Any]) -> Inputs:
        layers = len(flat) // 2
        return cls(flat[0], flat[1 : 1 + layers], flat[1 + layers :])

    def flat(self) -> tuple[Any, ...]:
        return self.x, *self.matrices, *self.biases


def output(inputs: Inputs, activation: str, keep: Tensor | None) -> Tensor:
    """`keep` is the mask of the activations."""
    x, matrices, biases = inputs
    with without_autocast():
        first, *up = (
            F.linear(x, matrix.to(x.dtype), bias) for matrix, bias in zip(matrices[:-1], biases[:-1], strict=True)
        )
        hidden = _activations.activated(first, activation, up[0] if up else None)
        return F.linear(hidden if keep is None else hidden.where(keep, 0), matrices[-1].to(x.dtype), biases[-1])


def aliases(inputs: Inputs) -> Inputs:
    """So that a tensor that is given twice gets each of its gradients apart."""
    return Inputs.of([None if x is None else x.view_as(x) for x in inputs.flat()])


def gradients(out: Tensor, inputs: Inputs, needed: Inputs, d_out: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [x for x, is_wanted in zip(inputs.flat(), needed.flat(), strict=True) if is_wanted]
    found = iter(torch.autograd.grad(out, wanted, d_out, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if is_wanted else None for is_wanted in needed.flat())
