"""Turns the plain linear layers of a model into pruned ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .._api import GRADIENT_DENSE
from . import forms
from .frozen import FrozenLayer
from .pruned import BY_MAGNITUDE, PrunedLayer, check_options
from .survey import Survey

M = TypeVar("M", bound=nn.Module)
Where = Callable[[str, Any], bool]


def _asks_for(where: Where, name: str, layer: Any) -> bool:
    """A `where` written for `nn.Linear` finds its sizes on a `Conv1D` too."""
    if hasattr(layer, "in_features"):
        return where(name, layer)
    layer.in_features, layer.out_features = layer.nx, layer.nf
    try:
        return where(name, layer)
    finally:
        del layer.in_features, layer.out_features


def choose(survey: Survey, where: Where | None) -> tuple[dict[str, Any], list[str]]:
    """The plain or pruned layers to work on, and the names of all those that the caller may have meant."""
    chosen, meant = {}, []
    for name, layer in survey.linear_layers().items():
        if isinstance(layer, FrozenLayer):
            continue
        if survey.obstacle(name):
            meant.append(name)
        elif where is None or _asks_for(where, name, layer):
            meant.append(name)
            if where is not None or not survey.risk(name):
                chosen[name] = layer
    return chosen, meant


def warn_of_surprises(survey: Survey, meant: list[str]) -> None:
    """Warns on behalf of the caller's caller."""
    report = survey.report(meant)
    if any(entry.reason for entry in report):
        warnings.warn(str(report), stacklevel=3)


def sparsify_linears(
    model: M, where: Where | None = None, *, algo: str = BY_MAGNITUDE, gradient: str = GRADIENT_DENSE
) -> M:
    """Makes each `nn.Linear` or `Conv1D` for which `where(name, layer)` holds prune its weight on every call, in place.

    Parameters, hooks and the state dict stay as they are, and so do the results of a weight that is already 2:4.
    Without `where`, a weight that is tied to an embedding is left alone. A warning lists what stayed dense, and why.
    """
    survey = Survey(model)
    check_options(algo, gradient)
    chosen, meant = choose(survey, where)
    for layer in chosen.values():
        if not isinstance(layer, PrunedLayer):
            forms.change_class(layer, "pruned")
            layer._set_up(algo, gradient)
            layer._spare_sparse_rows()
    warn_of_surprises(survey, meant)
    return model
