"""Keeps packed documents apart in a model with an indexer.

The indexer is the model's own, and may know nothing of documents. Keys of another document then take the places of the
query's own keys, and hiding them afterwards would not bring those back. Such a call is an error.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.device_values import require
from . import _documents

_CHOSE_FOREIGN_KEYS = (
    "the model's indexer chose keys from other packed documents; "
    "pass cu_seq_lens_q and use_cache=False if the model takes them, or give each document a row"
)
_BLOCKS_SPAN_DOCUMENTS = "the model's block_indices cannot follow packed documents; give each document a row"


def _starts(options: dict[str, Any], like: Tensor, real: Tensor | None = None) -> Tensor | None:
    """Which tokens begin a document, each row's first among them. `like` is `[batch, heads, queries, any]`."""
    batch, _, length, _ = like.shape
    position_ids = _documents.positions_in(options)
    if (offsets := options.get("cu_seq_lens_q")) is not None:
        tokens = torch.arange(batch * length, device=like.device).view(batch, length)
        starts = (tokens[..., None] == offsets.to(like.device)).any(2)
    elif _documents.fits(position_ids, batch, length):
        starts = _documents.document_starts(position_ids.to(like.device), real).expand(batch, -1)
    else:
        return None
    return F.pad(starts[:, 1:], (1, 0), value=True)


def _stands_alone(starts: Tensor) -> Tensor:
    """Padding looks like documents of one token."""
    return starts & F.pad(starts[:, 1:], (0, 1), value=True)


def _require_none(is_foreign: Tensor, starts: Tensor) -> None:
    require((_stands_alone(starts)[:, None] | ~is_foreign.any(3)).all(), _CHOSE_FOREIGN_KEYS)


def in_own_document(keys: Tensor, options: dict[str, Any]) -> Tensor:
    """Returns the lists without other documents' keys. The call has as many keys as queries."""
    _, _, length, places = keys.shape
    has_blocks = options.get("indices") is None
    lists_every_key = places >= length and not has_blocks
    real = None
    if lists_every_key:  # a real token then lists itself
        real = (keys[:, 0] == torch.arange(length, device=keys.device)[:, None]).any(2)
    starts = _starts(options, keys, real)
    if starts is None:
        return keys
    if has_blocks:
        require(((starts & ~_stands_alone(starts)).sum(1) <= 1).all(), _BLOCKS_SPAN_DOCUMENTS)
    numbers = starts.cumsum(1, dtype=torch.int32)
    of_keys = numbers.gather(1, keys.clamp(0, length - 1).flatten(1).long()).view(keys.shape)
    is_foreign = (keys >= 0) & (of_keys != numbers[:, None, :, None])
    if not lists_every_key:
        _require_none(is_foreign, starts)
    return keys.where(~is_foreign, -1)


def check_own_mask(additive: Tensor, options: dict[str, Any]) -> None:
    """Some models pass no lists, only the mask that they made of them."""
    if additive.shape[2] == additive.shape[3] > 1 and (starts := _starts(options, additive)) is not None:
        numbers = starts.cumsum(1)[:, None]
        _require_none((additive == 0) & (numbers[..., None] != numbers[..., None, :]), starts)
