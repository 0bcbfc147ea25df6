"""An MLP on pruned activations as one autograd node. The activation and its derivative run inside the packing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _steps
from .._backends import pytorch
from .._packed import Packed
from .._tensor import Sparse24Tensor
from . import mlp_plain, operands
from .mlp_plain import Inputs


class _Settings(NamedTuple):
    activation: str
    algo: str
    scoped: str


def _hidden_gradients(
    d_hidden: Tensor, first: Tensor, up: Tensor | None, hidden: Packed, activation: str
) -> list[Packed]:
    """Those of the sums that were activated, and of any `up`. They have the mask of `hidden`."""
    terms = [(True, up)] if up is None else [(True, up), (False, None)]
    forms = [
        _steps.pack_activated(hidden.scoped, first, activation, derivative, d_hidden, second, hidden.masks)
        for derivative, second in terms
    ]
    return [hidden._replace(values=values, values_t=values_t) for values, values_t in forms]


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *flat: Any) -> Tensor:
        x, matrices, biases = Inputs.of(flat)
        first = pytorch.multiply(matrices[0], x, biases[0], True)
        up = pytorch.multiply(matrices[1], x, biases[1], True) if len(matrices) == 3 else None
        parts = _steps.prune_activated(settings.scoped, first, settings.activation, up, settings.algo)
        values, meta, values_t, meta_t, masks = parts
        hidden = Packed(len(x), first.shape[1], values, meta, values_t, meta_t, masks, False, settings.scoped)
        ctx.save_for_backward(first, up, meta, values_t, meta_t, masks, *flat)
        ctx.settings = settings
        return hidden.times(matrices[-1].t(), biases[-1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        activation, _, scoped = ctx.settings
        first, up, meta, values_t, meta_t, masks, *flat = ctx.saved_tensors
        inputs, needed = Inputs.of(flat), Inputs.of(ctx.needs_input_grad[1:])
        # The straight values of the activations are not needed again.
        hidden = Packed(len(first), first.shape[1], values_t, meta, values_t, meta_t, masks, False, scoped)
        if isinstance(d_out, Sparse24Tensor):
            d_out = d_out.to_dense()
        if operands.needs_plain_gradients(d_out):
            with torch.enable_grad():
                inputs = mlp_plain.aliases(inputs)
                out = mlp_plain.output(inputs, activation, hidden.keep())
            return None, *mlp_plain.gradients(out, inputs, needed, d_out)

        x, matrices, _ = inputs
        d_results = _hidden_gradients(pytorch.multiply(d_out, matrices[-1], None, False), first, up, hidden, activation)
        dx, d_matrices, d_biases = None, [], []
        for layer, d_result in enumerate(d_results):
            if needed.x:
                share = d_result.times(matrices[layer])
                dx = share if dx is None else dx + share
            d_matrices.append(d_result.t().times(x) if needed.matrices[layer] else None)
            d_biases.append(d_result.after(x.new_ones(1, len(x)))[0] if needed.biases[layer] else None)
        d_down = hidden.after(d_out.t()) if needed.matrices[-1] else None
        return None, dx, *d_matrices, d_down, *d_biases, d_out.sum(0) if needed.biases[-1] else None


def mlp(
    x: Tensor, matrices: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str, algo: str, scoped: str
) -> Tensor:
    """`x` and the biases have the dtype to compute in."""
    inputs = Inputs(operands.as_rows(x), [matrix.to(x.dtype) for matrix in matrices], biases)
    return operands.shaped_like(_MLP.apply(_Settings(activation, algo, scoped), *inputs.flat()), x)
