"""From a mask function to the class of each block, by the route that the situation needs."""

from __future__ import annotations

import torch
from torch import Tensor

from .._attention.functions import opaque
from .._attention.functions.records import Blocks, Sizes
from .._attention.functions.symbols import Uncompilable
from .._attention.functions.tracing import trace
from .._runtime.tracing import needs_operator
from . import _classify, _functions, _operators
from ._arguments import Mod
from ._routes import report_uncompilable


def grid_from(mask_mod: Mod, sizes: Sizes, blocks: Blocks, device: torch.device, scoped: str) -> Tensor:
    found = _functions.traced("mask_mod", mask_mod, torch.bool, device) or trace(mask_mod, torch.bool, device)
    if isinstance(found, Uncompilable):
        grid = _classify.classify(opaque.unrecorded(mask_mod, torch.bool), sizes, blocks, device, scoped)
        report_uncompilable("mask_mod", found, scoped)
        return grid
    if needs_operator(*found.tensors) or device.type == "meta":
        return _operators.classify(found, sizes, blocks, device, scoped)
    return _classify.classify(_functions.compiled("mask_mod", found, sizes, []), sizes, blocks, device, scoped)
