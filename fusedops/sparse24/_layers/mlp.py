"""Fused MLPs, each as one autograd node.

On pruned weights, the activation and its derivative run inside the products. On pruned activations, they run inside the
packing. A backward pass that is itself differentiated or batched takes dense operations.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_private import without_autocast
from .. import _activations, _dense, _steps
from .._backends import pytorch
from .._packed import Packed
from .._tensor import Sparse24Tensor
from . import operands, pruned_product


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


def _dense_output(inputs: Inputs, activation: str, keep: Tensor | None) -> Tensor:
    """`keep` is the mask of the activations."""
    x, matrices, biases = inputs
    with without_autocast():
        first, *up = (
            F.linear(x, matrix.to(x.dtype), bias) for matrix, bias in zip(matrices[:-1], biases[:-1], strict=True)
        )
        hidden = _activations.activated(first, activation, up[0] if up else None)
        return F.linear(hidden if keep is None else hidden.where(keep, 0), matrices[-1].to(x.dtype), biases[-1])


def _aliases(inputs: Inputs) -> Inputs:
    """So that a tensor that is given twice gets each of its gradients apart."""
    return Inputs.of([None if x is None else x.view_as(x) for x in inputs.flat()])


def _dense_gradients(out: Tensor, inputs: Inputs, needed: Inputs, d_out: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [x for x, is_wanted in zip(inputs.flat(), needed.flat(), strict=True) if is_wanted]
    found = iter(torch.autograd.grad(out, wanted, d_out, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if is_wanted else None for is_wanted in needed.flat())


class _WeightSettings(NamedTuple):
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
    x: Tensor, biases: Sequence[Tensor | None], pruned: Sequence[Packed], settings: _WeightSettings, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The output, the input of the last layer, and in strips the sums that were activated and those of `up`."""
    first, scoped, kept_up = pruned[0], settings.scoped, None
    if len(pruned) == 3:
        kept_up = _steps.kept_product(scoped, pruned[1].values, pruned[1].meta, first.rows, x, biases[1])
    hidden, kept = _steps.activated_product(
        scoped, first.values, first.meta, first.rows, x, biases[0], settings.activation, kept_up, keep
    )
    return pruned[-1].t().after(hidden, biases[-1]), hidden, kept, kept_up


def _plain_weight_gradients(
    inputs: Inputs, forms: Sequence[_Transposed], settings: _WeightSettings, needed: Inputs, d_out: Tensor
) -> tuple[Tensor | None, ...]:
    with torch.enable_grad():
        inputs, stand_ins = _aliases(inputs), []
        for matrix, form, masked in zip(inputs.matrices, forms, settings.masked, strict=True):
            rows, columns = matrix.shape
            value = _steps.unpack(settings.scoped, form.values, form.meta, columns, rows).t()
            keep = pytorch.decode_masks(form.masks, False, rows, columns)
            stand_ins.append(_dense.StandIn.apply(matrix, value, keep, 0.0 if masked else 1.0, 1.0))
        out = _dense_output(inputs._replace(matrices=stand_ins), settings.activation, None)
    return _dense_gradients(out, inputs, needed, d_out)


class _OnWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _WeightSettings, pruned: Sequence[Packed], *flat: Any) -> Tensor:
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
            return (
                None,
                None,
                *_plain_weight_gradients(Inputs(x, ctx.matrices, rest[:layers]), forms, settings, needed, d_out),
            )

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


def on_weights(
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
    """The sequences have an entry for each layer, with the meanings that `pruned_product.linear` gives them."""
    pruned = [
        pruned_product.pruned_for(x, *layer, True, scoped) for layer in zip(matrices, held, algos, fixed, strict=True)
    ]
    inputs, settings = Inputs(operands.as_rows(x), matrices, biases), _WeightSettings(activation, masked, scoped)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs.flat()):
        return operands.shaped_like(_OnWeights.apply(settings, pruned, *inputs.flat()), x)
    return operands.shaped_like(_forward(inputs.x, biases, pruned, settings, False)[0], x)


class _ActivationSettings(NamedTuple):
    activation: str
    algo: str
    scoped: str


def _hidden_gradients(
    d_hidden: Tensor, first: Tensor, up: Tensor | None, hidden: Packed, activation: str
) -> list[Packed]:
    """Those of the sums that were activated, and of any `up`. They have the mask of `hidden`."""
    terms = [(True, up)] if up is None else [(True, up), (False, None)]
    forms = [
        _steps.pack_activated(
            hidden.scoped, first, activation, derivative, d_hidden, second, hidden.masks, hidden.transposable
        )
        for derivative, second in terms
    ]
    return [hidden._replace(values=values, values_t=values_t) for values, values_t in forms]


def _first_layer_gradients(d_result: Packed, x: Tensor, of_matrix: bool, of_bias: bool) -> tuple[Tensor | None, ...]:
    """Both sum over the tokens, which is a sparse product only if the mask is 2:4 along them too."""
    if d_result.transposable or not (of_matrix or of_bias):
        d_bias = d_result.after(x.new_ones(1, len(x)))[0] if of_bias else None
        return d_result.t().times(x) if of_matrix else None, d_bias
    dense = d_result.to_dense()
    return pytorch.multiply(dense.t(), x, None, False) if of_matrix else None, dense.sum(0) if of_bias else None


class _OnActivations(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _ActivationSettings, *flat: Any) -> Tensor:
        x, matrices, biases = Inputs.of(flat)
        first = pytorch.multiply(matrices[0], x, biases[0], True)
        up = pytorch.multiply(matrices[1], x, biases[1], True) if len(matrices) == 3 else None
        parts = _steps.prune_activated(settings.scoped, first, settings.activation, up, settings.algo)
        values, meta, values_t, meta_t, masks = parts
        hidden = Packed(len(x), first.shape[1], values, meta, values_t, meta_t, masks, False, settings.scoped)
        # The gradient of `down` needs the transpose, or where that is not 2:4, the activations themselves.
        ctx.save_for_backward(first, up, meta, values_t if hidden.transposable else values, meta_t, masks, *flat)
        ctx.settings = settings
        return hidden.times(matrices[-1].t(), biases[-1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        activation, _, scoped = ctx.settings
        first, up, meta, values, meta_t, masks, *flat = ctx.saved_tensors
        inputs, needed = Inputs.of(flat), Inputs.of(ctx.needs_input_grad[1:])
        hidden = Packed(len(first), first.shape[1], values, meta, values, meta_t, masks, False, scoped)
        if isinstance(d_out, Sparse24Tensor):
            d_out = d_out.to_dense()
        if operands.needs_plain_gradients(d_out):
            with torch.enable_grad():
                inputs = _aliases(inputs)
                out = _dense_output(inputs, activation, hidden.keep())
            return None, *_dense_gradients(out, inputs, needed, d_out)

        x, matrices, _ = inputs
        d_results = _hidden_gradients(pytorch.multiply(d_out, matrices[-1], None, False), first, up, hidden, activation)
        dx, d_matrices, d_biases = None, [], []
        for layer, d_result in enumerate(d_results):
            if needed.x:
                share = d_result.times(matrices[layer])
                dx = share if dx is None else dx + share
            d_matrix, d_bias = _first_layer_gradients(d_result, x, needed.matrices[layer], needed.biases[layer])
            d_matrices.append(d_matrix)
            d_biases.append(d_bias)
        d_down = hidden.after(d_out.t()) if needed.matrices[-1] else None
        return None, dx, *d_matrices, d_down, *d_biases, d_out.sum(0) if needed.biases[-1] else None


def on_activations(
    x: Tensor, matrices: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str, algo: str, scoped: str
) -> Tensor:
    """`x` and the biases have the dtype to compute in."""
    inputs = Inputs(operands.as_rows(x), [matrix.to(x.dtype) for matrix in matrices], biases)
    return operands.shaped_like(_OnActivations.apply(_ActivationSettings(activation, algo, scoped), *inputs.flat()), x)
