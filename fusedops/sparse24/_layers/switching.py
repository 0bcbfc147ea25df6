"""Changes the class of a layer, which stays the same object with the same hooks."""

from __future__ import annotations

import inspect
import types
from typing import Any

from torch import nn


def saved_forwards(layer: nn.Module) -> list[str]:
    """The attributes in which a wrapper, such as accelerate's, has put the layer's own `forward` aside."""
    own = type(layer).forward
    return [
        name for name, x in vars(layer).items() if inspect.ismethod(x) and x.__self__ is layer and x.__func__ is own
    ]


def switch_class(layer: Any, new: type[nn.Module]) -> None:
    """The layer loses what its present form added, and the caller sets up the new one."""
    saved = saved_forwards(layer)
    if hasattr(layer, "_tear_down"):
        layer._tear_down()
    layer.__class__ = new
    for name in saved:
        setattr(layer, name, types.MethodType(new.forward, layer))
