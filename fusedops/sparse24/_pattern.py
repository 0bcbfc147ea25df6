"""Whether a mask of booleans is 2:4."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.arithmetic import ceil_div


def groups_of_four(x: Tensor) -> Tensor:
    """`[rows, groups, 4]`, with zeros after the last column."""
    rows, columns = x.shape
    return F.pad(x, (0, -columns % 4)).reshape(rows, ceil_div(columns, 4), 4)


def rows_are_24(keep: Tensor) -> bool:
    return bool((groups_of_four(keep).sum(-1, dtype=torch.uint8) <= 2).all())
