"""The names under which earlier releases pickled a `ScaledTensor`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.quantization import scaled_tensor

_times_scale = scaled_tensor.dequantized


class ScaledTensor(Tensor):
    """Turns into today's class once it has its attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        codes = self.as_subclass(Tensor).detach()
        torch.utils.swap_tensors(self, scaled_tensor.ScaledTensor(codes, **state))
