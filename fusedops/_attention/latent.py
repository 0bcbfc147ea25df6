"""Latent attention, as in DeepSeek's models: a key of 576 channels, whose first 512 are also the value."""

from __future__ import annotations

import torch
from torch import Tensor

VALUE_DIM, ROTARY_DIM = 512, 64

JOINED, APART = 1, 2
"""V is that view of K; or K holds only the last channels, which are the rotary ones."""


def has_latent_sizes(q: Tensor, v: Tensor) -> bool:
    return (
        q.shape[-1] == VALUE_DIM + ROTARY_DIM
        and v.shape[-1] == VALUE_DIM
        and q.dtype in (torch.float16, torch.bfloat16)
    )


def is_joined(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not has_latent_sizes(q, v) or k.dtype != q.dtype or k.data_ptr() != v.data_ptr():
        return False
    return all(size == 1 or of_k == of_v for size, of_k, of_v in zip(k.shape, k.stride(), v.stride(), strict=True))
