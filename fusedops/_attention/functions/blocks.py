"""Between lists of blocks and a grid of their classes, in plain operations on any device."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.arithmetic import ceil_div
from .records import EMPTY, FULL, PARTIAL, Blocks, Lists


def grid_of(blocks: Blocks, q_len: int, kv_len: int, device: torch.device) -> Tensor:
    """The class of each block, as uint8 `[batch or 1, heads or 1, rows, columns]`."""
    rows, columns = ceil_div(q_len, blocks.q_size), ceil_div(kv_len, blocks.kv_size)
    if blocks.partial is None:
        return torch.full((1, 1, rows, columns), PARTIAL, dtype=torch.uint8, device=device)
    grid = torch.zeros((*blocks.partial.counts.shape, columns + 1), dtype=torch.uint8, device=device)
    for kind, lists in ((PARTIAL, blocks.partial), (FULL, blocks.full)):
        if lists is not None:
            listed = torch.arange(lists.columns.shape[-1], device=device) < lists.counts[..., None]
            real = listed & (lists.columns >= 0) & (lists.columns < columns)
            grid = grid.scatter(-1, lists.columns.where(real, columns).long(), kind)
    return grid[:, :, :rows, :columns]


def lists_of(chosen: Tensor) -> Lists:
    """The columns with the largest values come first, in their order."""
    columns = chosen.to(torch.uint8).contiguous().argsort(dim=-1, descending=True, stable=True)
    return Lists(chosen.sum(-1, dtype=torch.int32).contiguous(), columns.int())


def _count_along(flags: Tensor, dim: int, length: int, size: int, new_size: int) -> Tensor:
    """The sum over the blocks of `size` that each block of `new_size` touches."""
    starts = torch.arange(0, length, new_size, device=flags.device)
    ends = (starts + new_size).clamp(max=length)
    before = F.pad(flags.cumsum(dim, dtype=torch.int32), (1, 0) if dim == -1 else (0, 0, 1, 0))
    return before.index_select(dim, (ends - 1) // size + 1) - before.index_select(dim, starts // size)


def regridded(grid: Tensor, blocks: Blocks, q_len: int, kv_len: int, size: int) -> Tensor:
    """The classes of square blocks of another size."""

    def touches(flags: Tensor) -> Tensor:
        by_column = _count_along(flags, -1, kv_len, blocks.kv_size, size)
        return _count_along(by_column, -2, q_len, blocks.q_size, size) > 0

    return classes(touches(grid != EMPTY), ~touches(grid != FULL))


def classes(some_visible: Tensor, all_visible: Tensor) -> Tensor:
    return some_visible.to(torch.uint8) * PARTIAL - (some_visible & all_visible).to(torch.uint8) * (PARTIAL - FULL)
