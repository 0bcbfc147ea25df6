"""Builds a call of the engine from the user's functions and blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._attention import routes
from .._attention.call import Call, Options
from .._attention.functions import opaque
from .._attention.functions.blocks import grid_of, lists_of, regridded, sorted_columns, touched_tiles
from .._attention.functions.records import (
    FULL_BLOCK,
    PARTIAL_BLOCK,
    TILE,
    Blocks,
    Function,
    Functions,
    Lists,
    ScoreShape,
)
from .._attention.functions.symbols import Uncompilable
from .._attention.functions.tracing import trace
from .._attention.mask import NO_MASK
from .._attention.modifiers import Modifiers
from .._attention.routes import block_masks
from .._runtime.tracing import needs_operator
from ._arguments import Mod, Request

_HIDES_NOTHING = trace(lambda *_: True, torch.bool, torch.device("cpu")).text
_SPARSE_FROM = 16
"""Lists are searched if a row has this many times as many blocks as they have room for. Else a grid is no larger."""


def _traced(name: str, function: Mod, dtype: torch.dtype, device: torch.device, records: bool = True) -> Function:
    """A function that cannot be traced is opaque. With `records`, that is recorded unless something traces us."""
    try:
        try:
            return trace(function, dtype, device)
        except Uncompilable as cause:
            if records and not needs_operator() and device.type != "meta":
                return opaque.recorded(function, dtype, device, str(cause))
            return opaque.unrecorded(function, dtype, str(cause))
    except (ValueError, IndexError) as error:
        raise (IndexError if isinstance(error, IndexError) else ValueError)(f"{name}: {error}") from error


def _of_mask(table: Tensor, batch: Tensor, head: Tensor) -> tuple[Any, Any]:
    return batch if table.shape[0] > 1 else 0, head if table.shape[1] > 1 else 0


def _searcher(lists: Lists | None, columns: int) -> Callable[..., Any]:
    """A function of scalars that says whether a block is listed, by an unrolled binary search."""
    if lists is None:
        return lambda *_: False
    table = sorted_columns(lists, columns)

    def is_listed(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        own, place, step = (*_of_mask(table, batch, head), row), torch.zeros_like(column), table.shape[3] // 2
        while step:
            place = torch.where(table[(*own, place + step)] <= column, place + step, place)
            step //= 2
        return table[(*own, place)] == column

    return is_listed


def in_whole_tiles(blocks: Blocks, inner: Mod | None, q_len: int, kv_len: int) -> tuple[Blocks, Mod]:
    """Blocks of any size as tiles, whose mask function looks up the block of each score."""
    assert blocks.partial is not None
    columns = (kv_len + blocks.kv_size - 1) // blocks.kv_size
    width = sum(lists.columns.shape[3] for lists in (blocks.partial, blocks.full) if lists is not None)
    if columns >= _SPARSE_FROM * width:
        is_partial, is_full = _searcher(blocks.partial, columns), _searcher(blocks.full, columns)
        tiles = Blocks(TILE, TILE, lists_of(touched_tiles(blocks, q_len, kv_len)))
    else:
        grid = grid_of(blocks, q_len, kv_len, blocks.partial.counts.device)
        classes = regridded(grid, blocks, q_len, kv_len, TILE)
        tiles = Blocks(TILE, TILE, lists_of(classes == PARTIAL_BLOCK), lists_of(classes == FULL_BLOCK))

        def has_class(wanted: int) -> Callable[..., Any]:
            return lambda batch, head, row, column: grid[(*_of_mask(grid, batch, head), row, column)] == wanted

        is_partial, is_full = has_class(PARTIAL_BLOCK), has_class(FULL_BLOCK)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        block = (batch, head, query // blocks.q_size, key // blocks.kv_size)
        full, partial = is_full(*block), is_partial(*block)  # before `inner`, which may change its arguments in place
        return full | (partial & (True if inner is None else inner(batch, head, query, key)))

    return tiles, mask_mod


def call_of(request: Request) -> tuple[Call, Options]:
    """The call has the layout `routes.HEADS_FIRST`. Without any function or block, every backend can serve it."""
    query, key, value, score_mod, mask_mod, blocks, scale, scoped = request
    if blocks is not None and (blocks.q_size % TILE or blocks.kv_size % TILE):
        blocks, mask_mod = in_whole_tiles(blocks, mask_mod, query.shape[2], key.shape[2])
    call = Call(query, key, value)
    if score_mod is not None or blocks is not None:
        score = None if score_mod is None else _traced("score_mod", score_mod, request.score_dtype, query.device)
        mask = None if mask_mod is None else _traced("mask_mod", mask_mod, torch.bool, query.device)
        functions = Functions(score, None if mask is None or mask.text == _HIDES_NOTHING else mask, blocks)
        call = Call(query, key, value, NO_MASK, Modifiers(functions=functions))
    options = routes.make_options(call, scale=scale, needs_lse=True)
    heads_first = call.modifiers.functions is not None and heads_come_first(query)
    return call, options._replace(scoped=scoped, heads_first=heads_first)


def heads_come_first(query: Tensor) -> bool:
    """Says whether the heads come before the length in memory."""
    return bool(query.stride(1) >= query.stride(2))


def attend(request: Request) -> tuple[Tensor, Tensor, Any]:
    """The results of `routes.attend`, with an output that lies in memory as the query does."""
    out, lse, softmax_stats = routes.attend(*call_of(request), routes.HEADS_FIRST)
    if heads_come_first(request.query):
        return out.transpose(1, 2).contiguous(), lse, softmax_stats  # our own kernels leave nothing to copy
    return out.contiguous().transpose(1, 2), lse, softmax_stats


def grid_from(mask_mod: Mod, sizes: ScoreShape, blocks: Blocks, device: torch.device, scoped: str) -> Tensor:
    """The class of each block."""
    return block_masks.classify(_traced("mask_mod", mask_mod, torch.bool, device, False), sizes, blocks, device, scoped)
