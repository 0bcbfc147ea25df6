"""The three forms of a linear layer, and how a layer changes form while it stays the same object."""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any, NamedTuple

from torch import nn

from .._linear import FrozenLinear, Sparse24Linear
from .frozen import FrozenLayer
from .pruned import PrunedLayer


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


def _saved_forwards(layer: nn.Module) -> list[str]:
    """The attributes in which a wrapper, such as accelerate's, has put the layer's own `forward` aside."""
    own = type(layer).forward
    return [
        name for name, x in vars(layer).items() if inspect.ismethod(x) and x.__self__ is layer and x.__func__ is own
    ]


def obstacle(layer: nn.Module) -> str | None:
    """Why a linear layer cannot change form."""
    if type(layer) not in (forms_of(layer) or ()):
        return f"it is of a subclass, {type(layer).__name__}"
    if "forward" in vars(layer) and not _saved_forwards(layer):
        return "its forward was replaced"
    return None


def change_class(layer: Any, form: str) -> None:
    """`form` is a field of `Forms`. The layer loses what its present form added, and the caller sets up the new one."""
    saved = _saved_forwards(layer)
    new = getattr(forms_of(layer), form)
    if isinstance(layer, (PrunedLayer, FrozenLayer)):
        layer._tear_down()
    layer.__class__ = new
    for name in saved:
        setattr(layer, name, types.MethodType(new.forward, layer))
