"""2:4 matrices of FP8 codes, in plain operations. The codes are held as bytes, which every operator takes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._backends import pytorch
from ._format import FP8, LARGEST_CODE, SQUARE, codes_shape

_LEAST_LARGEST = 1e-30
"""Keeps the scale of a row of zeros from being zero."""


def wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def scales_for(largest: Tensor) -> Tensor:
    """What a row's codes are multiplied by, from its largest magnitude."""
    return largest.float().clamp_min(_LEAST_LARGEST) / LARGEST_CODE


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8, and the largest magnitude of each row."""
    largest = x.abs().amax(1) if x.shape[1] else x.new_zeros(len(x))
    return (x.float() / scales_for(largest)[:, None]).clamp(-LARGEST_CODE, LARGEST_CODE).to(FP8), largest


def pack(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The kept pairs of a matrix whose rows are 2:4, in its own dtype, and their metadata."""
    rows, columns = matrix.shape
    padded = F.pad(matrix.to(wide(matrix.dtype)), (0, -columns % SQUARE, 0, -rows % SQUARE))
    groups = padded.unflatten(1, (padded.shape[1] // 4, 4))
    pairs, nibbles = pytorch.split(groups, groups != 0)
    kept = pairs.flatten(1)[:rows, : codes_shape(rows, columns)[1]]
    return kept.contiguous().to(matrix.dtype), pytorch.meta_of(nibbles)


def unpack(codes: Tensor, meta: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """The dense matrix, without its scales."""
    rows, groups = len(codes), codes.shape[1] // 2
    pairs = codes.view(FP8).to(dtype).reshape(rows, groups, 2)
    return pytorch.join(pairs, pytorch.nibbles_of(meta)[:rows, :groups]).flatten(1)[:, :columns]
