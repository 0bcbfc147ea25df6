"""The 2:4 forms of `nn.Linear`. Pickled models name this module."""

from __future__ import annotations

import torch
from torch import nn

from ._api import GRADIENT_DENSE
from ._layers.frozen import FrozenLayer
from ._layers.pruned import BY_MAGNITUDE, PrunedLayer, check_options


class Sparse24Linear(PrunedLayer, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with the same parameters, whose weight is pruned anew on every call.

    With `gradient="24dense"` the weight's gradient is zero where it was pruned; with "ste" it is
    whole. `reuse_pruned_weights` prunes once for many calls, and `fix_masks` stops the mask from changing.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        algo: str = BY_MAGNITUDE,
        gradient: str = GRADIENT_DENSE,
    ) -> None:
        check_options(algo, gradient)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_up(algo, gradient)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._options()}"


class FrozenLinear(FrozenLayer, nn.Linear):  # type: ignore[misc, override]
    """What `freeze` makes of an `nn.Linear`."""
