"""Builds PyTorch's `BlockMask`, from a function or from lists."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._attention.functions import partial_count
from .._attention.functions.records import Blocks
from .._attention.routes import block_masks
from .._runtime.device_values import require
from .._runtime.settings import scoped_names
from .._runtime.tracing import is_capturing, needs_operator
from ._arguments import Mod, check_lists
from ._functions import grid_from

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_LONGEST = 1 << 30


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r:.80}")
        value = operator.index(value)
    if value < least or value > _LONGEST:
        raise ValueError(f"{name} must lie between {least} and 2^30, got {value}")
    return value  # type: ignore[no-any-return]


def _block_sizes(size: Any) -> tuple[int, int]:
    q_size, kv_size = size if isinstance(size, (tuple, list)) else (size, size)
    return _count("BLOCK_SIZE", q_size, 1), _count("BLOCK_SIZE", kv_size, 1)


def _full_name(device: Any) -> torch.device:
    """Returns the device with its index."""
    return torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu").device


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """PyTorch's `create_block_mask`, without a sync, and without ever holding the mask's scores.

    Args:
        mask_mod: `mask_mod(batch, head, query, key)` is true where the query sees the key.
        B: The batch size, or None if the blocks are the same for every entry.
        H: Likewise, the query heads.
        Q_LEN: The queries.
        KV_LEN: The keys.
        device: Defaults to the accelerator.
        BLOCK_SIZE: For both, or for the queries and the keys. Multiples of 64 are fastest.
        _compile: Ignored.
        separate_full_blocks: If false, `mask_mod` is applied to every block that is not empty.
        compute_dq_write_order: Ignored, as is `dq_kv_order`. Our deterministic backward needs neither.
    """
    from torch.nn.attention.flex_attention import BlockMask

    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function, got {type(mask_mod).__name__}")
    batch, heads = _count("B", 1 if B is None else B, 0), _count("H", 1 if H is None else H, 0)
    sizes = (batch, heads, _count("Q_LEN", Q_LEN, 0), _count("KV_LEN", KV_LEN, 0))
    block_size, device = _block_sizes(BLOCK_SIZE), _full_name(device)
    if torch.compiler.is_dynamo_compiling():
        from . import _dynamo

        grid = _dynamo.grid_from(mask_mod, sizes, block_size, device, scoped_names())
        by_query = block_masks.lists(grid, separate_full_blocks)
    else:
        with torch.inference_mode(False), torch.no_grad():  # so that the lists count their edits
            grid = grid_from(mask_mod, sizes, Blocks(*block_size), device, scoped_names())
            by_query = block_masks.lists(grid, separate_full_blocks)
        if device.type == "cuda" and not needs_operator(grid) and not is_capturing(device.index):
            partial_count.note_made(by_query[0])
    return BlockMask(sizes[2:], *by_query, *block_masks.lists(grid.mT, separate_full_blocks), block_size, mask_mod)  # type: ignore[arg-type, call-arg]


def _check_values(counts: Tensor | None, indices: Tensor, blocks: int) -> None:
    """What lies past a row's count may be anything."""
    exists = indices.clamp(-1, blocks - 1) == indices
    if counts is not None:
        require((counts.clamp(0, indices.shape[-1]) == counts).all(), "counts must lie between 0 and the k of indices")
        exists = exists | (torch.arange(indices.shape[-1], device=indices.device) >= counts[..., None])
    require(exists.all(), "indices must name a block of keys within seq_lengths, or be -1 for none")


def block_mask_from_lists(
    indices: Tensor,
    counts: Tensor | None = None,
    *,
    seq_lengths: tuple[int, int],
    BLOCK_SIZE: int | tuple[int, int] = 128,
    mask_mod: Mod | None = None,
) -> BlockMask:
    """A mask from the blocks of keys that each block of queries sees, as a top-k selection gives them.

    Args:
        indices: Integers `[batch or 1, heads or 1, blocks of queries, k]`, in any order. -1 stands for none.
        counts: How many of the k count in each row. Defaults to all.
        seq_lengths: The queries and the keys.
        BLOCK_SIZE: For both, or for the queries and the keys.
        mask_mod: Applied within the listed blocks.

    It has no lists by key, which only PyTorch's backward pass needs.
    """
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    given_counts = counts
    if counts is None and isinstance(indices, Tensor) and indices.ndim:
        counts = indices.new_full(indices.shape[:-1], indices.shape[-1], dtype=torch.int32)
    check_lists("counts and indices", counts, indices)
    assert counts is not None
    lengths = _count("seq_lengths", seq_lengths[0], 0), _count("seq_lengths", seq_lengths[1], 0)
    block_size = _block_sizes(BLOCK_SIZE)
    _check_values(given_counts, indices, (lengths[1] + block_size[1] - 1) // block_size[1])
    lists = counts.int().contiguous(), indices.int().contiguous()
    absent = (None,) * 6
    return BlockMask(lengths, *lists, *absent, block_size, mask_mod or noop_mask)  # type: ignore[arg-type, call-arg]
