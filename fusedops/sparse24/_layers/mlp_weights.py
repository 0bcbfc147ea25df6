"""An MLP on pruned weights as one autograd node. The activation and its derivative run inside the products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _dense, _steps
from .._backends import pytorch
from .._packed import Packed
from .._tensor import Sparse24Tensor
from . import mlp_plain, operands, training_product
from .mlp_plain import Inputs


class _Settings(NamedTuple):
    activation: str
    masked: Sequence[bool]
    """For each layer, whether its weight's gradient is zero where it was pruned."""
    scoped: str


class _Transposed(NamedTuple):
    """What the backward pass needs of a pruned weight."""

    values: Tensor
    meta: Tensor
    masks: Tensor


def _forward(
    x: Tensor, biases: Sequence[Tensor | None], pruned: Sequence[Packed], settings: _Settings, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The output, the input of the last layer, and in strips the sums that were activated and those of `up`."""
    first, scoped, kept_up = pruned[0], settings.scoped, None
    if len(pruned) == 3:
        kept_up = _steps.kept_product(scoped, pruned[1].values, pruned[1].meta, first.rows, x, biases[1])
    hidden, kept = _steps.activated_product(
        scoped, first.values, first.meta, first.rows, x, biases[0], settings.activation, kept_up, keep
    )
    return pruned[-1].t().after(hidden, biases[-1]), hidden, kept, kept_up


def _plain_gradients(
    inputs: Inputs, forms: Sequence[_Transposed], settings: _Settings, needed: Inputs, d_out: Tensor
) -> tuple[Tensor | None, ...]:
    with torch.enable_grad():
        inputs, stand_ins = mlp_plain.aliases(inputs), []
        for matrix, form, masked in zip(inputs.matrices, forms, settings.masked, strict=True):
            rows, columns = matrix.shape
            value = _steps.unpack(settings.scoped, form.values, form.meta, columns, rows).t()
            keep = pytorch.decode_masks(form.masks, False, rows, columns)
            stand_ins.append(_dense.StandIn.apply(matrix, value, keep, 0.0 if masked else 1.0, 1.0))
        out = mlp_plain.output(inputs._replace(matrices=stand_ins), settings.activation, None)
    return mlp_plain.gradients(out, inputs, needed, d_out)


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, pruned: Sequence[Packed], *flat: Any) -> Tensor:
        x, ctx.matrices, biases = Inputs.of(flat)  # the matrices only for their place in the graph
        out, hidden, kept, kept_up = _forward(x, biases, pruned, settings, True)
        forms = [tensor for each in pruned for tensor in (each.values_t, each.meta_t, each.masks)]
        ctx.save_for_backward(x, hidden, kept, kept_up, *biases, *forms)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        settings, needed, layers = ctx.settings, Inputs.of(ctx.needs_input_grad[2:]), len(ctx.matrices)
        x, hidden, kept, kept_up, *rest = ctx.saved_tensors
        forms = [_Transposed(*rest[start : start + 3]) for start in range(layers, len(rest), 3)]
        if isinstance(d_out, Sparse24Tensor):
            d_out = d_out.to_dense()
        if operands.needs_plain_gradients(d_out):
            return None, None, *_plain_gradients(Inputs(x, ctx.matrices, rest[:layers]), forms, settings, needed, d_out)

        scoped, down = settings.scoped, forms[-1]
        d_hidden = _steps.differentiated_product(
            scoped, down.values, down.meta, hidden.shape[1], d_out, settings.activation, kept, kept_up
        )
        d_results = [*d_hidden[: layers - 1], d_out]
        d_matrices: list[Tensor | None] = [None] * layers
        for layer, (d_result, given) in enumerate(zip(d_results, [*[x] * (layers - 1), hidden], strict=True)):
            if needed.matrices[layer] and settings.masked[layer]:
                d_matrices[layer] = _steps.masked_product(scoped, d_result, given, forms[layer].masks)
            elif needed.matrices[layer]:
                d_matrices[layer] = pytorch.multiply(d_result.t(), given, None, False)
        d_biases = [
            d_result.sum(0) if wanted else None for d_result, wanted in zip(d_results, needed.biases, strict=True)
        ]
        dx = None
        for d_result, form in zip(d_results[:-1], forms[:-1], strict=True) if needed.x else ():
            share = _steps.product(scoped, form.values, form.meta, x.shape[1], d_result, None, True)
            dx = share if dx is None else dx + share
        return None, None, dx, *d_matrices, *d_biases


def mlp(
    x: Tensor,
    matrices: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    held: Sequence[Sparse24Tensor | None],
    algos: Sequence[str],
    fixed: Sequence[Tensor | None],
    masked: Sequence[bool],
    activation: str,
    scoped: str,
) -> Tensor:
    """The sequences have an entry for each layer, with the meanings that `training_product.linear` gives them."""
    pruned = [
        training_product.pruned_for(x, *layer, True, scoped) for layer in zip(matrices, held, algos, fixed, strict=True)
    ]
    inputs, settings = Inputs(operands.as_rows(x), matrices, biases), _Settings(activation, masked, scoped)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs.flat()):
        return operands.shaped_like(_MLP.apply(settings, pruned, *inputs.flat()), x)
    return operands.shaped_like(_forward(inputs.x, biases, pruned, settings, False)[0], x)
