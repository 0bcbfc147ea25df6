"""Converts between lists of blocks and a grid of their classes, in plain operations on any device."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.arithmetic import ceil_div, power_of_two
from .records import EMPTY_BLOCK, FULL_BLOCK, PARTIAL_BLOCK, TILE, Blocks, Lists


def _is_listed(lists: Lists, columns: int) -> Tensor:
    counted = torch.arange(lists.columns.shape[-1], device=lists.counts.device) < lists.counts[..., None]
    return counted & (lists.columns >= 0) & (lists.columns < columns)


def sorted_columns(lists: Lists, columns: int) -> Tensor:
    """Each row's listed columns in rising order, filled up to a power of two with `columns`, which no block has."""
    width = int(lists.columns.shape[-1])
    listed = lists.columns.where(_is_listed(lists, columns), columns)
    return F.pad(listed, (0, power_of_two(max(width, 1)) - width), value=columns).sort(-1).values


def touched_tiles(blocks: Blocks, q_len: int, kv_len: int) -> Tensor:
    """Which tiles hold a part of some listed block, in memory that goes with the lists and not with all the blocks."""
    assert blocks.partial is not None
    (batch, heads, _), device = blocks.partial.counts.shape, blocks.partial.counts.device
    rows, tile_rows, tile_columns = ceil_div(q_len, blocks.q_size), ceil_div(q_len, TILE), ceil_div(kv_len, TILE)

    def tiles_of(block: Tensor, size: int, length: int) -> Tensor:
        """Adds a dimension, which repeats the last tile of a block that touches fewer than the most."""
        first = block.long()[..., None] * size
        steps = torch.arange(ceil_div(min(size, length) - 1, TILE) + 1, device=device)
        return (first // TILE + steps).minimum(((first + size).clamp_max(length) - 1) // TILE)

    down = tiles_of(torch.arange(rows, device=device), blocks.q_size, q_len)[:, None, :, None]
    spare = tile_rows * tile_columns
    touched = torch.zeros(batch, heads, spare + 1, dtype=torch.bool, device=device)
    for lists in (blocks.partial, blocks.full):
        if lists is not None:
            listed = _is_listed(lists, ceil_div(kv_len, blocks.kv_size))[:, :, :rows, :, None, None]
            across = tiles_of(lists.columns[:, :, :rows], blocks.kv_size, kv_len)[..., None, :]
            touched = touched.scatter(2, (down * tile_columns + across).where(listed, spare).flatten(2), True)
    return touched[..., :spare].unflatten(2, (tile_rows, tile_columns))


def grid_of(blocks: Blocks, q_len: int, kv_len: int, device: torch.device) -> Tensor:
    """The class of each block, as uint8 `[batch or 1, heads or 1, rows, columns]`."""
    rows, columns = ceil_div(q_len, blocks.q_size), ceil_div(kv_len, blocks.kv_size)
    if blocks.partial is None:
        return torch.full((1, 1, rows, columns), PARTIAL_BLOCK, dtype=torch.uint8, device=device)
    grid = torch.zeros((*blocks.partial.counts.shape, columns + 1), dtype=torch.uint8, device=device)
    for kind, lists in ((PARTIAL_BLOCK, blocks.partial), (FULL_BLOCK, blocks.full)):
        if lists is not None:
            grid = grid.scatter(-1, lists.columns.where(_is_listed(lists, columns), columns).long(), kind)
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

    return classes(touches(grid != EMPTY_BLOCK), ~touches(grid != FULL_BLOCK))


def classes(some_visible: Tensor, all_visible: Tensor) -> Tensor:
    return some_visible.to(torch.uint8) * PARTIAL_BLOCK - (some_visible & all_visible).to(torch.uint8) * (
        PARTIAL_BLOCK - FULL_BLOCK
    )
