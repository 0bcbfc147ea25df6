"""The three forms of a linear layer."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import nn

from .._linear import FrozenLinear, Sparse24Linear
from .frozen import FrozenLayer
from .pruned import PrunedLayer
from .switching import saved_forwards, switch_class


class Forms(NamedTuple):
    plain: type[nn.Module]
    pruned: type[PrunedLayer]
    frozen: type[FrozenLayer]


def forms_of(layer: nn.Module) -> Forms | None:
    """None unless it is an `nn.Linear` or transformers' `Conv1D`, or of a subclass."""
    if isinstance(layer, nn.Linear):
        return Forms(nn.Linear, Sparse24Linear, FrozenLinear)
    transformers = sys.modules.get("transformers.pytorch_utils")
    if transformers is not None and isinstance(layer, transformers.Conv1D):
        from .._conv1d import FrozenConv1D, Sparse24Conv1D

        return Forms(transformers.Conv1D, Sparse24Conv1D, FrozenConv1D)
    return None


def obstacle(layer: nn.Module) -> str | None:
    """Why a linear layer cannot change form."""
    if type(layer) not in (forms_of(layer) or ()):
        return f"it is of a subclass, {type(layer).__name__}"
    if "forward" in vars(layer) and not saved_forwards(layer):
        return "its forward was replaced"
    return None


def change_class(layer: Any, form: str) -> None:
    """`form` is a field of `Forms`."""
    switch_class(layer, getattr(forms_of(layer), form))
