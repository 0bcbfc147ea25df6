"""Prunes a trained model in one go, from a few batches of its inputs."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..._runtime import progress
from ..._runtime.settings import scoped_names
from .. import _dense, _validate
from .._api import GRADIENT_DENSE
from .._backends import pytorch
from . import calibration, convert, forms, second_order, sharded
from .operands import oriented, oriented_shape
from .pruned import BY_MAGNITUDE, BY_MAGNITUDE_IN_ROWS, PrunedLayer
from .report import Survey
from .training import check_not_held

M = TypeVar("M", bound=nn.Module)
_METHODS = ("sparsegpt", "wanda")


class _FirstPass(NamedTuple):
    norms: dict[str, Tensor]
    """Those of each input channel, for each layer that was called, in the order of the calls."""
    called_once: set[nn.Module]
    """No batch called these blocks again."""


def _first_pass(
    model: nn.Module, layers: dict[str, Any], blocks: set[nn.Module], batches: list[Any], steps: int
) -> _FirstPass:
    """Runs the model as it is, so that a bad batch raises before anything has changed."""
    squares: dict[str, Tensor] = {}
    calls: list[nn.Module] = []
    called_once = set(blocks)

    def add(name: str, rows: Tensor) -> None:
        squares[name] = rows.square().sum(0) + squares.get(name, 0)

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda module, _: calls.append(module)))
        for done, batch in enumerate(batches, 1):
            calibration.observe(model, batch, layers, add)
            called_once -= {block for block, count in collections.Counter(calls).items() if count > 1}
            calls.clear()
            progress.show(done, steps)
    for name, sums in squares.items():
        if not sums.isfinite().all():
            raise ValueError(f"batches give layer {name!r} inputs that are not finite")
    return _FirstPass({name: sums.sqrt() for name, sums in squares.items()}, called_once)


def _by_norms(matrix: Tensor, norms: Tensor | None, transposable: bool) -> tuple[Tensor, Tensor]:
    """Ranks each weight by its magnitude times the norm of its input (Wanda, arXiv 2306.11695)."""
    scores = matrix.abs().float() if norms is None else matrix.abs().float() * norms.to(matrix.device)
    # A channel that the batches left at zero still ranks above a weight of zero.
    scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).where(matrix != 0, 0)
    keep = _dense.kept(scores, BY_MAGNITUDE if transposable else BY_MAGNITUDE_IN_ROWS, scoped_names())
    return matrix.where(keep, 0), keep


def _moments(runner: calibration.BlockByBlock, block: nn.Module, layers: dict[str, Any]) -> dict[str, Tensor]:
    moments: dict[str, Tensor] = {}

    def add(name: str, rows: Tensor) -> None:
        if name in moments:
            moments[name].addmm_(rows.t(), rows)
        else:
            moments[name] = rows.t() @ rows

    runner.show(block, layers, add)
    return moments


def _write(layer: Any, matrix: Tensor, keep: Tensor, is_shared: bool) -> None:
    """A plain layer stays so for now, which is the quicker to run. One that shared its weight gets its own."""
    if is_shared:
        layer.weight = nn.Parameter(oriented(layer, matrix).contiguous(), layer.weight.requires_grad)
    else:
        layer.weight.copy_(oriented(layer, matrix))
    if isinstance(layer, PrunedLayer):
        layer._may_share_weight = False
        layer._fix(oriented(layer, keep))


def _check(layers: dict[str, Any]) -> None:
    check_not_held(layers)
    for name, layer in layers.items():
        _validate.matrix(f"the weight of layer {name!r}", layer.weight)
        if sharded.is_sharded(layer.weight) or not sharded.has_values(layer.weight):
            raise RuntimeError(
                f"layer {name!r} of model does not hold its whole weight; prune before sharding or offloading"
            )


def prune_linears(
    model: M,
    batches: Iterable[Any],
    where: convert.Where | None = None,
    *,
    transposable: bool = False,
    method: str = "sparsegpt",
) -> M:
    """Gives the layers that `sparsify_linears` would take fixed masks, which change little on `batches`.

    Args:
        batches: Each is a mapping of keyword arguments, a tuple or list of positional ones, or one argument. Tokens
            that its `attention_mask` hides do not count.
        transposable: Makes the columns 2:4 too, which speeds up the backward pass and costs more accuracy.
        method: "sparsegpt" also updates the kept weights, block after block. "wanda" only ranks each weight by its
            magnitude times the norm of its input.
    """
    survey = Survey(model)
    _validate.one_of("method", method, _METHODS, ValueError)
    if isinstance(batches, (Tensor, Mapping)):
        raise TypeError(
            f"batches must hold several calls' arguments, got one {type(batches).__name__}; put it in a list"
        )
    batches = list(batches)
    if not batches:
        raise ValueError("batches is empty")
    layers, meant = convert.choose(survey, where)
    _check(layers)
    shared = {name for name in layers if survey.sharers(name)}
    block_of = {name: survey.modules[calibration.block_of(name, survey.modules)] for name in layers}
    steps = len(batches) + len(layers)
    masks: dict[str, Tensor] = {}

    with torch.no_grad(), calibration.evaluating(model):
        norms, called_once = _first_pass(model, layers, set(block_of.values()), batches, steps)
        if unseen := [name for name in layers if name not in norms]:
            warnings.warn(f"batches never reached {', '.join(unseen)}, so magnitude alone prunes them", stacklevel=2)
        runner = calibration.BlockByBlock(model, batches, called_once)
        for block in dict.fromkeys(block_of[name] for name in (*norms, *unseen)):
            own = {name: layer for name, layer in layers.items() if block_of[name] is block}
            moments = _moments(runner, block, own) if method == "sparsegpt" and own.keys() & norms else {}
            for name, layer in own.items():
                matrix = oriented(layer, layer.weight.detach())
                if name in moments and moments[name].isfinite().all():
                    with torch.autocast(matrix.device.type, enabled=False):
                        matrix, keep = second_order.prune(matrix, moments.pop(name), transposable)
                else:
                    matrix, keep = _by_norms(matrix, norms.get(name), transposable)
                _write(layer, matrix, keep, name in shared)
                masks[name] = pytorch.encode_masks(keep)
                progress.show(len(batches) + len(masks), steps)

    for name, layer in layers.items():
        if not isinstance(layer, PrunedLayer):
            keep = pytorch.decode_masks(masks.pop(name), False, *oriented_shape(layer, layer.weight.shape))
            forms.change_class(layer, "pruned")
            layer._set_up(BY_MAGNITUDE, GRADIENT_DENSE)
            layer._fix(oriented(layer, keep))
    convert.guard(model)
    convert.warn_of_surprises(Survey(model), meant)
    return model
