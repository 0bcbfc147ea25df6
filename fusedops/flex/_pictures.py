"""Shows which tiles of a mask the kernels skip, compute whole, or mask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._attention.functions.blocks import regridded
from .._attention.functions.records import EMPTY_BLOCK, FULL_BLOCK, PARTIAL_BLOCK, TILE, Blocks, Lists
from .._runtime.arithmetic import ceil_div
from ._functions import grid_from, in_whole_tiles

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_LETTERS = {EMPTY_BLOCK: "·", FULL_BLOCK: "█", PARTIAL_BLOCK: "▒"}
_COLOURS = {EMPTY_BLOCK: "#f2f2f2", FULL_BLOCK: "#1f5fa8", PARTIAL_BLOCK: "#f0a830"}


def _own(counts: Tensor | None, columns: Tensor | None, batch: int, head: int) -> Lists | None:
    if counts is None or columns is None:
        return None
    while counts.ndim < 3:
        counts, columns = counts[None], columns[None]
    index = (batch if counts.shape[0] > 1 else 0, head if counts.shape[1] > 1 else 0, None, None)
    return Lists(counts[index], columns[index])


def _tiles(block_mask: BlockMask, batch: int, head: int) -> Tensor:
    """The class of each tile, as `[queries, keys]`."""
    (q_len, kv_len), device = block_mask.seq_lengths, block_mask.kv_indices.device
    partial = _own(block_mask.kv_num_blocks, block_mask.kv_indices, batch, head)
    full = _own(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, batch, head)
    blocks = Blocks(*block_mask.BLOCK_SIZE, partial, full)

    def own_mask_mod(first_batch: Tensor, first_head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return block_mask.mask_mod(first_batch + batch, first_head + head, query, key)

    _, is_seen = in_whole_tiles(blocks, own_mask_mod, q_len, kv_len)
    return grid_from(is_seen, (1, 1, q_len, kv_len), Blocks(), device, "")[0, 0].cpu()


def _summary(tiles: Tensor) -> str:
    full, partial = (int((tiles == kind).sum()) for kind in (FULL_BLOCK, PARTIAL_BLOCK))
    return f"{full} full, {partial} partial and {tiles.numel() - full - partial} empty tiles of {TILE} x {TILE}"


def format_tiles(block_mask: BlockMask, batch: int = 0, head: int = 0, width: int = 64) -> str:
    """The tiles as text, with the queries running down: `█` is full, `▒` partial and `·` skipped.

    A letter stands for as many tiles as it takes to stay within `width` letters each way.
    """
    tiles = _tiles(block_mask, batch, head)
    shown = regridded(tiles, Blocks(1, 1), *tiles.shape, max(ceil_div(max(tiles.shape), width), 1))  # type: ignore[call-arg]
    return "\n".join([*("".join(_LETTERS[kind] for kind in row) for row in shown.tolist()), _summary(tiles)])


def plot_tiles(block_mask: BlockMask, batch: int = 0, head: int = 0, axes: Any = None) -> Any:
    """Draws them on Matplotlib's `axes`, or its current ones, and returns those. Full is blue, and partial orange."""
    from matplotlib import colors, pyplot

    tiles = _tiles(block_mask, batch, head)
    axes = axes or pyplot.gca()
    palette = colors.ListedColormap([_COLOURS[kind] for kind in sorted(_COLOURS)])
    extent = (0, TILE * tiles.shape[1], TILE * tiles.shape[0], 0)
    axes.imshow(tiles, cmap=palette, vmin=min(_COLOURS), vmax=max(_COLOURS), interpolation="nearest", extent=extent)
    axes.set(xlabel="key", ylabel="query", title=_summary(tiles))
    return axes
