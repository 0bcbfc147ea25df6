"""The `torch` backend: plain operations, for any device and dtype."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._attention.mask import FULL, Sequences, row_keys
from ..._runtime.device_values import require
from .._rotation import Rotation


def gate(both: Tensor) -> Tensor:
    """`silu(a) * b` for the two halves of the last dimension."""
    a, b = both.tensor_split(2, -1)
    return F.silu(a) * b


def gate_backward(both: Tensor, d_out: Tensor) -> Tensor:
    a, b = both.tensor_split(2, -1)
    sigmoid = a.sigmoid()
    return torch.cat([d_out * b * sigmoid * (1 + a * (1 - sigmoid)), d_out * a * sigmoid], -1)


def rope(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    rotation: Rotation,
    seqs: Sequences,
    first_position: Tensor | None,
    positions: Tensor | None,
    adjacent: bool,
) -> None:
    frequencies = rotation.frequencies()
    tokens = torch.arange(len(sources[0]), device=frequencies.device)
    rows = row_keys(seqs, FULL, tokens)
    slots = rows.end - seqs.q_start[rows.sequence + 1] + tokens
    require(
        ((slots >= 0) & (slots < seqs.packing.max_kv_len)).all(),
        "attn_bias: a new token lies outside its sequence's slots",
    )
    if positions is None:
        positions = slots if first_position is None else slots + first_position[rows.sequence]
    angle = (positions[:, None] * frequencies)[:, None, None]
    cos, sin = angle.cos(), angle.sin()

    def rotated(x: Tensor) -> Tensor:
        a, b = (x[..., ::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
        return torch.stack((a * cos - b * sin, b * cos + a * sin), -1 if adjacent else -2).flatten(-2)

    targets[0].copy_(rotated(sources[0]))
    for cache, new in ((targets[1], rotated(sources[1])), (targets[2], sources[2])):
        cache[seqs.kv_start[rows.sequence] + slots] = new.to(cache.dtype)
