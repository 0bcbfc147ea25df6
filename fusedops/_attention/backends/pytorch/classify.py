"""Finds the class of every block of a mask, in plain operations on a few rows at a time."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._runtime.assertions import require
from ...functions import evaluation
from ...functions.blocks import classes
from ...functions.records import Blocks, Function, Sizes

_SCORES_AT_ONCE = 1 << 23


def classify(grid: Tensor, function: Function, sizes: Sizes, blocks: Blocks) -> None:
    batch, heads, rows, columns = grid.shape
    _, _, q_len, kv_len = sizes
    q_size, kv_size = min(blocks.q_size, q_len), min(blocks.kv_size, kv_len)
    step = max(_SCORES_AT_ONCE // (batch * heads * kv_len * q_size), 1)
    for first in range(0, rows, step):
        count = min(step, rows - first)
        queries = range(first * q_size, min((first + count) * q_size, q_len))
        visible, in_range = evaluation.visible(
            function, evaluation.positions((batch, heads, queries, kv_len), grid.device)
        )
        if in_range is not None:
            require(in_range.all(), evaluation.OUT_OF_RANGE)
        padding = (0, columns * kv_size - kv_len, 0, count * q_size - len(queries))
        visible = F.pad(visible.expand(batch, heads, len(queries), kv_len), padding)
        visible = visible.reshape(batch, heads, count, q_size, columns, kv_size).view(torch.uint8)
        whole = (q_size, kv_size) == (blocks.q_size, blocks.kv_size)
        grid[:, :, first : first + count] = classes(visible.amax((3, 5)) > 0, (visible.amin((3, 5)) > 0) & whole)
