"""From the user's functions and blocks to what the engine takes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from .._attention.functions import opaque
from .._attention.functions.blocks import grid_of, lists_of, regridded
from .._attention.functions.records import FULL, PARTIAL, TILE, Blocks, Function, Sizes
from .._attention.functions.symbols import Uncompilable
from .._attention.functions.tracing import Trace, trace
from ._arguments import Mod, Request

_HIDES_NOTHING = trace(lambda *_: True, torch.bool, torch.device("cpu")).text

Traced = Trace | Uncompilable | None
"""A function's record, or why it has none, or nothing for a function that does nothing."""


@contextlib.contextmanager
def _named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        raise (IndexError if isinstance(error, IndexError) else ValueError)(f"{name}: {error}") from error


def traced(name: str, function: Mod | None, dtype: torch.dtype, device: torch.device) -> Traced:
    if function is None:
        return None
    try:
        with _named_errors(name):
            found = trace(function, dtype, device)
    except Uncompilable as cause:
        return cause
    return None if found.text == _HIDES_NOTHING else found


def learned_flags(found: Trace) -> list[bool]:
    return [x.requires_grad and torch.is_grad_enabled() for x in found.tensors]


def compiled(name: str, found: Trace, sizes: Sizes, learned: list[bool]) -> Function:
    with _named_errors(name):
        return Function.of(found, sizes, learned)


def uncompiled(name: str, function: Mod, cause: Uncompilable, dtype: torch.dtype, device: torch.device) -> Function:
    with _named_errors(name):
        return opaque.recorded(function, dtype, device, str(cause))


def warn_of(name: str, cause: str) -> None:
    message = f"fusedops: {name} uses {cause}, which our kernels cannot compile, so the slower torch backend runs it"
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def in_whole_tiles(request: Request) -> Request:
    """Blocks of other sizes become tiles, whose mask function looks up the block of each score."""
    blocks, (_, _, q_len, kv_len) = request.blocks, request.sizes
    if blocks is None or not (blocks.q_size % TILE or blocks.kv_size % TILE):
        return request
    grid, inner = grid_of(blocks, q_len, kv_len, request.query.device), request.mask_mod

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        of_mask = (batch if grid.shape[0] > 1 else 0, head if grid.shape[1] > 1 else 0)
        found = grid[(*of_mask, query // blocks.q_size, key // blocks.kv_size)]
        return (found == FULL) | ((found == PARTIAL) & (True if inner is None else inner(batch, head, query, key)))

    tiles = regridded(grid, blocks, q_len, kv_len, TILE)
    return request._replace(
        mask_mod=mask_mod, blocks=Blocks(TILE, TILE, lists_of(tiles == PARTIAL), lists_of(tiles == FULL))
    )
