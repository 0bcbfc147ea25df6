"""One-shot pruning by each weight's magnitude times the norm of its input (Wanda, arXiv 2306.11695)."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._runtime import progress
from ..._runtime.settings import scoped_names
from .. import _dense, _validate
from .._api import GRADIENT_DENSE
from . import conversion, forms, operands, sharded
from .pruned import BY_MAGNITUDE, BY_MAGNITUDE_IN_ROWS, PrunedLayer
from .survey import Survey
from .training import check_not_held

M = TypeVar("M", bound=nn.Module)


class _InputSquares:
    """Sums each input channel's square over the tokens, for each layer that was called."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.real_tokens: Tensor | None = None

    def add(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        (x,) = (*args, *kwargs.values())
        if x.is_nested:
            x = torch.cat([operands.as_rows(part) for part in x.unbind()])
        if self.real_tokens is not None and x.shape[:-1] in (self.real_tokens.shape, (self.real_tokens.numel(),)):
            x = operands.as_rows(x)[self.real_tokens.flatten().to(x.device)]
        rows = operands.as_rows(x)
        if len(rows):
            self.sums[name] = rows.float().square().sum(0) + self.sums.get(name, 0)

    def run(self, model: nn.Module, batch: Any) -> None:
        self.real_tokens = None
        if isinstance(batch, Mapping):
            mask = batch.get("attention_mask")
            if isinstance(mask, Tensor) and mask.dim() == 2:
                self.real_tokens = mask != 0
            model(**batch)
        elif isinstance(batch, (tuple, list)):
            model(*batch)
        else:
            model(batch)


def _input_norms(model: nn.Module, layers: dict[str, Any], batches: list[Any]) -> dict[str, Tensor]:
    squares = _InputSquares()
    modes = {module: module.training for module in model.modules()}
    hooks = [
        layer.register_forward_hook(functools.partial(squares.add, name), with_kwargs=True)
        for name, layer in layers.items()
    ]
    try:
        model.eval()
        for done, batch in enumerate(batches, 1):
            squares.run(model, batch)
            progress.show(done, len(batches))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    for name, sums in squares.sums.items():
        if not sums.isfinite().all():
            raise ValueError(f"batches give layer {name!r} inputs that are not finite")
    return {name: sums.sqrt() for name, sums in squares.sums.items()}


def _mask(layer: Any, norms: Tensor | None, algo: str) -> Tensor:
    matrix = operands.oriented(layer, layer.weight.detach())
    scores = matrix.abs().float() if norms is None else matrix.abs().float() * norms.to(matrix.device)
    # A channel that the batches left at zero still ranks above a weight of zero.
    scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).where(matrix != 0, 0)
    return operands.oriented(layer, _dense.kept(scores, algo, scoped_names()))


def prune_linears(
    model: M, batches: Iterable[Any], where: conversion.Where | None = None, *, transposable: bool = False
) -> M:
    """Prunes the layers that `sparsify_linears` would, by weight times input norm over `batches`, and fixes the masks.

    A batch is a mapping of keyword arguments, a tuple or list of positional ones, or one argument. Tokens that its
    `attention_mask` hides do not count. `transposable` masks also speed up the backward pass, and cost more accuracy.
    """
    survey = Survey(model)
    if isinstance(batches, (Tensor, Mapping)):
        raise TypeError(
            f"batches must hold several calls' arguments, got one {type(batches).__name__}; put it in a list"
        )
    batches = list(batches)
    if not batches:
        raise ValueError("batches is empty")
    layers, meant = conversion.choose(survey, where)
    check_not_held(layers)
    for name, layer in layers.items():
        _validate.matrix(f"the weight of layer {name!r}", layer.weight)
        if sharded.is_sharded(layer.weight) or not sharded.has_values(layer.weight):
            raise RuntimeError(
                f"layer {name!r} of model does not hold its whole weight; prune before sharding or offloading"
            )

    algo = BY_MAGNITUDE if transposable else BY_MAGNITUDE_IN_ROWS
    with torch.no_grad():
        norms = _input_norms(model, layers, batches)
        if unseen := [name for name in layers if name not in norms]:
            warnings.warn(f"batches never reached {', '.join(unseen)}, so magnitude alone prunes them", stacklevel=2)
        for name, layer in layers.items():
            mask = _mask(layer, norms.get(name), algo)
            if not isinstance(layer, PrunedLayer):
                forms.change_class(layer, "pruned")
                layer._set_up(algo, GRADIENT_DENSE)
            layer._fix(mask)
            if not survey.sharers(name):
                layer.weight.masked_fill_(~mask, 0)
    conversion.warn_of_surprises(survey, meant)
    return model
