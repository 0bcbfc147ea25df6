"""Finds the documents that are packed into a row, from its `position_ids`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

POSITIONS_KEYWORD = "fusedops_position_ids"
"""Brings `position_ids` to the attention layers of a model that does not pass them on itself."""


def positions_in(options: dict[str, Any]) -> Any:
    """The `position_ids` among the keywords of an attention call."""
    position_ids = options.get("position_ids")
    return options.get(POSITIONS_KEYWORD) if position_ids is None else position_ids


def fits(position_ids: Any, batch: int, length: int) -> bool:
    """Whether `position_ids` could describe documents in such a batch."""
    if not isinstance(position_ids, Tensor) or position_ids.ndim != 2 or length < 2:
        return False
    return position_ids.shape[1] == length and (position_ids.shape[0] == 1 or position_ids.shape[0] == batch)


def document_starts(position_ids: Tensor, real: Tensor | None = None) -> Tensor:
    """Which tokens begin a document, other than each row's first. `real` is false for padding.

    A row holds documents only if the positions of its real tokens are runs that start alike and rise by one. Any other
    row is one sequence, and so is a row whose positions never rise. No row depends on another.
    """
    real = torch.ones_like(position_ids, dtype=torch.bool) if real is None else real
    positions, real = torch.broadcast_tensors(position_ids, real)
    places = torch.arange(positions.shape[1], device=positions.device)
    last_real = F.pad(places.where(real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    follows = real & (last_real >= 0)
    step = positions - positions.gather(1, last_real.clamp_min(0))
    rises = follows & ((step == 1) | (step == places - last_real))  # positions may count the padding, or skip it
    starts = follows & ~rises
    first_position = positions.gather(1, real.to(torch.uint8).argmax(1, keepdim=True))
    start_alike = ((positions == first_position) | ~starts).all(1, keepdim=True)
    return starts & start_alike & rises.any(1, keepdim=True)


def read_starts(position_ids: Tensor, real: Tensor | None = None) -> Tensor | None:
    """`document_starts` on the host, which takes a sync. It is None if no row holds several documents."""
    positions = position_ids.cpu()
    if (positions.diff() == 1).all():
        return None
    starts = document_starts(positions, None if real is None else real.cpu())
    return starts if starts.any() else None


def numbered(starts: Tensor, batch: int, keys: int) -> Tensor:
    """The document of each key, as `[batch, keys]`. The empty rows of a static cache count to the last one."""
    return F.pad(starts, (0, keys - starts.shape[1])).cumsum(1).expand(batch, -1)


def each_from_the_start(function: Callable[..., Any], numbers: Tensor) -> Callable[..., Any]:
    """The mask function as if each document stood where its row's first does, so that chunks start anew."""
    shift = torch.searchsorted(numbers.contiguous(), numbers.contiguous())

    def shifted(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        return function(entry, head, query - shift[entry, query], key - shift[entry, query])

    return shifted


def cut_dense_mask(additive: Tensor, position_ids: Any) -> Tensor:
    """Hides other documents in a mask that we wrote out. It leaves alone the user's own, and one with cached keys."""
    if not hasattr(additive, "has_no_past"):
        return additive
    batch, _, length, keys = additive.shape
    if keys < length or not fits(position_ids, batch, length):
        return additive
    real = additive[:, 0].diagonal(dim1=1, dim2=2) == 0  # a real token sees itself
    starts = document_starts(position_ids.to(additive.device), real)
    numbers = numbered(starts & additive.has_no_past, batch, keys)[:, None]
    return additive.where(numbers[..., :length, None] == numbers[..., None, :], torch.finfo(additive.dtype).min)
