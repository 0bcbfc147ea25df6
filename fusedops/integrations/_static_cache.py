"""Steps of decoding from a static cache, whose mask must be a plain tensor, since it enters compiled code.

Outside the graph, the mask is marked if each batch entry sees one run of keys. Inside, the runs are read from the
tensor as it is by then, with no sync.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._attention.mask import PADDED, Mask, Packing, Sequences
from .._runtime.assertions import require
from ._patterns import Spans


class _Runs(NamedTuple):
    first: Tensor
    length: Tensor
    are_exact: Tensor
    """Whether they say all that the mask does."""

    @classmethod
    def of(cls, additive: Tensor) -> _Runs:
        rows = additive[:, 0, 0]
        keys, seen = torch.arange(rows.shape[1], device=rows.device), rows == 0
        first = keys.where(seen, rows.shape[1]).amin(1, keepdim=True)
        length = seen.sum(1, keepdim=True)
        inside = (keys >= first) & (keys < first + length)
        return cls(first, length, seen.where(inside, rows <= torch.finfo(rows.dtype).min).all())


def mark(additive: Tensor | None, may_have_holes: bool) -> None:
    """Looking for holes takes a sync."""
    if additive is None or additive.shape[1:3] != (1, 1) or not additive.numel():
        return
    if not may_have_holes or _Runs.of(additive).are_exact:
        additive.has_runs = True  # type: ignore[attr-defined]


def causal_step(batch: int, keys: int, position: Tensor, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The marked mask of one causal query, in few launches: at small batches a step waits for the host."""
    seen = torch.arange(keys, device=position.device) <= position
    if padding is not None:
        seen = seen & torch.nn.functional.pad(padding.bool(), (0, keys - padding.shape[1])).view(batch, 1, 1, keys)
    additive = seen.new_full((batch, 1, 1, keys), torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)
    if Spans.of(padding, batch, 0, keys) is not None:
        mark(additive, may_have_holes=False)
    return additive


def by_key_head(additive: Tensor | None, key: Tensor) -> Mask | None:
    """For a marked mask: its structure if each key head of `[batch, heads, length, size]` is a sequence."""
    batch, heads, capacity, _ = key.shape
    if additive is None or not getattr(additive, "has_runs", False) or additive.shape != (batch, 1, 1, capacity):
        return None
    runs, count = _Runs.of(additive), batch * heads
    require(runs.are_exact, 'the model changed its attention_mask in place; use a dynamic cache, or "eager"')
    numbers = torch.arange(count + 1, dtype=torch.int32, device=key.device)
    first, length = (x.expand(batch, heads).flatten().int() for x in (runs.first, runs.length))
    starts = numbers * capacity + torch.nn.functional.pad(first, (0, 1))
    return Mask(seqs=Sequences(Packing(PADDED, count, count * capacity, 1, capacity), numbers, starts, length))
