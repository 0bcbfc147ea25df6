"""What a training loop may do with a model's pruned layers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _validate
from . import sharded
from .operands import oriented
from .pruned import Held, PrunedLayer
from .report import Survey, check_model

M = TypeVar("M", bound=nn.Module)


def _pruned_layers(model: nn.Module) -> dict[str, PrunedLayer]:
    check_model(model)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, PrunedLayer)}


def _some_pruned_layers(model: nn.Module) -> dict[str, PrunedLayer]:
    if layers := _pruned_layers(model):
        return layers
    raise ValueError("model has no pruned layer; call sparsify_linears(model) first")


def check_not_held(layers: dict[str, Any]) -> None:
    for name, layer in layers.items():
        if isinstance(layer, PrunedLayer) and layer._held is not None:
            raise RuntimeError(f"layer {name!r} of model cannot be changed inside reuse_pruned_weights()")


@contextlib.contextmanager
def reuse_pruned_weights(model: nn.Module) -> Iterator[None]:
    """Prunes each pruned layer of `model` once, and multiplies by those weights until the block ends."""
    layers = list(_pruned_layers(model).values())
    sharded.reshard(model)
    outer = [layer._held for layer in layers]
    helds = [Held(layer.weight) for layer in layers]

    def note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A fused optimiser does not count its updates in the weights' versions."""
        updated = {id(x) for group in optimizer.param_groups for x in group["params"] if x.grad is not None}
        for held in helds:
            if id(held.source) in updated:
                held.is_stale = True

    hook = register_optimizer_step_post_hook(note_step)
    try:
        for layer, held in zip(layers, helds, strict=True):
            if not sharded.is_sharded(layer.weight):
                # If compiled code opens the block, Dynamo would look at the sparse tensor while it is half built.
                held.pruned = torch.compiler.disable(layer._prune_to_hold)(oriented(layer, layer.weight), layer._fixed)
            layer._held = held
        yield
    finally:
        hook.remove()
        for layer, before in zip(layers, outer, strict=True):
            layer._held = before


def fix_masks(model: M) -> M:
    """Makes each pruned layer keep its present mask from now on, and writes the zeros into its weight."""
    layers = _some_pruned_layers(model)
    check_not_held(layers)
    sharded.reshard(model)
    survey = Survey(model)
    for name, layer in layers.items():
        layer._may_share_weight = bool(survey.sharers(name))
        layer._fix(layer._kept(sharded.gather(layer.weight)))
    return model


@torch.no_grad()
def decay_pruned_weights(model: nn.Module, strength: float) -> None:
    """Adds `strength` times each pruned element of a weight to its gradient, so that the masks settle.

    Call it between the backward pass and the optimiser's step, after any loss scale is removed.
    """
    layers = _some_pruned_layers(model)
    if not 0 <= _validate.factor("strength", strength) < math.inf:
        raise ValueError(f"strength must be finite and not negative, got {strength}")
    one_for_each_weight = {id(layer.weight): layer for layer in layers.values()}
    for layer in one_for_each_weight.values():
        if layer.weight.grad is not None:
            weight = sharded.gather(layer.weight)
            pruned_part = weight.masked_fill(layer._kept(weight), 0)
            layer.weight.grad.add_(sharded.spread_like(pruned_part, layer.weight), alpha=strength)
