"""Checks the arguments of `flex_attention`, and finds the lists in a block mask. Dynamo can trace all of this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import validate
from .._attention.functions.records import Blocks, Lists

Mod = Callable[..., Any]

_WHOLE = 1 << 30
"""The size of the one block of PyTorch's mask that hides nothing. It fits any lengths."""


class Request(NamedTuple):
    """A call, with q, k and v as `[batch, heads, length, dim]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Mod | None
    mask_mod: Mod | None
    blocks: Blocks | None
    scale: float | None
    scoped: str
    """The names of the enclosing `fusedops.backend` block."""

    @property
    def score_dtype(self) -> torch.dtype:
        return torch.promote_types(self.query.dtype, torch.float32)


def check_operands(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    """What the engine would word for another layout, or cannot know."""
    validate.check_types(query=query, key=key, value=value)

    def fail(cause: str) -> ValueError:
        return ValueError(
            f"{cause}: query is {list(query.shape)}, key is {list(key.shape)}, value is {list(value.shape)}"
        )

    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor; lay sequences end to end, and part them with a mask")
        if not x.is_floating_point() or x.dtype.itemsize == 1:
            raise TypeError(f"{name} must have a floating-point dtype of 16 bits or more, got {x.dtype}")
    if not query.ndim == key.ndim == value.ndim == 4:
        raise fail("query, key and value must be [batch, heads, length, dim]")
    if query.shape[3] != key.shape[3]:
        raise fail("query and key have different head sizes")
    if key.shape[:3] != value.shape[:3]:
        raise fail("key and value must have the same batch size, heads and length")
    if key.shape[0] != query.shape[0] and key.shape[0] != 1:
        raise fail("key must have the batch size of query, or 1")
    if query.shape[1] != key.shape[1]:
        if not enable_gqa:
            raise fail("query and key have different numbers of heads, which needs enable_gqa=True")
        if key.shape[1] == 0 or query.shape[1] == 0 or query.shape[1] % key.shape[1]:
            raise fail("the heads of query must be a multiple of those of key and value")


def check_lists(name: str, counts: Any, columns: Any) -> None:
    for x in (counts, columns):
        if not isinstance(x, Tensor) or x.dtype not in (torch.int16, torch.int32, torch.int64):
            raise TypeError(f"{name} must be tensors of integers, got {getattr(x, 'dtype', type(x).__name__)}")
    if not 2 <= columns.ndim <= 4 or counts.shape != columns.shape[:-1] or counts.device != columns.device:
        raise ValueError(
            f"{name} must be [batch, heads, rows] and [batch, heads, rows, blocks] on one device, "
            f"got {list(counts.shape)} on {counts.device} and {list(columns.shape)} on {columns.device}"
        )


def _lists(name: str, counts: Any, columns: Any, query: Tensor, rows: int) -> Lists:
    check_lists(name, counts, columns)
    if counts.device != query.device:
        raise ValueError(f"block_mask is on {counts.device}, but query is on {query.device}")
    while counts.ndim < 3:
        counts, columns = counts[None], columns[None]
    batch, heads = query.shape[:2]
    if counts.shape[0] > batch > 0:  # as PyTorch allows, for a smaller last batch
        counts, columns = counts[:batch], columns[:batch]
    fits = (counts.shape[0] == 1 or counts.shape[0] >= batch) and (counts.shape[1] == 1 or counts.shape[1] == heads)
    if not fits or counts.shape[2] < rows:
        raise ValueError(
            f"{name} must have shape [{batch} or 1, {heads} or 1, {rows}, blocks], got {list(columns.shape)}"
        )
    return Lists(counts.int().contiguous(), columns.int().contiguous())


def blocks_of(block_mask: Any, query: Tensor, key: Tensor) -> Blocks | None:
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}; see create_block_mask")
    q_size, kv_size = block_mask.BLOCK_SIZE
    q_len, kv_len = query.shape[2], key.shape[2]
    lengths = block_mask.seq_lengths
    if (q_size != _WHOLE or kv_size != _WHOLE) and (lengths[0] != q_len or lengths[1] != kv_len):
        raise ValueError(
            f"block_mask was made for {lengths[0]} queries and {lengths[1]} keys, but there are {q_len} and {kv_len}"
        )
    rows = (q_len + q_size - 1) // q_size
    partial = _lists(
        "block_mask's kv_num_blocks and kv_indices", block_mask.kv_num_blocks, block_mask.kv_indices, query, rows
    )
    if block_mask.full_kv_num_blocks is None:
        return Blocks(q_size, kv_size, partial, None)
    name = "block_mask's full_kv_num_blocks and full_kv_indices"
    full = _lists(name, block_mask.full_kv_num_blocks, block_mask.full_kv_indices, query, rows)
    if full.counts.shape != partial.counts.shape:
        raise ValueError(
            f"{name} have {list(full.counts.shape)} rows, but its others have {list(partial.counts.shape)}"
        )
    return Blocks(q_size, kv_size, partial, full)
