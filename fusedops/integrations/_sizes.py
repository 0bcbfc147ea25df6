"""What a mask must fit in one attention call."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Sizes(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    dtype: torch.dtype
    device: torch.device
    head_size: int
