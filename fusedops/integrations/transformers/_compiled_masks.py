"""Masks for compiled code, which takes only plain tensors and can neither read a value nor look into a function.

A mask is marked where it is made. Inside the graph, its structure is then read from the tensor, with no sync:

- A step of decoding from a static cache, in which each batch entry sees one run of keys, becomes a padded cache.
- A causal mask without padding becomes packed documents, with room for one at every token.
- Any other becomes boolean, which the kernels take as a tile mask.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._attention.mask import CAUSAL, PADDED, Mask, Packing, Sequences
from ..._attention.routes import inquiries
from ..._runtime.device_values import require
from ..._runtime.settings import scoped_names
from . import _block_masks
from ._patterns import Spans


class MaskSizes(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    dtype: torch.dtype
    device: torch.device
    head_size: int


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


def mark_runs(additive: Tensor | None, may_have_holes: bool) -> None:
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
        mark_runs(additive, may_have_holes=False)
    return additive


def by_key_head(additive: Tensor | None, key: Tensor) -> Mask | None:
    """Returns a marked mask's structure if each key head of `[batch, heads, length, size]` is a sequence."""
    batch, heads, capacity, _ = key.shape
    if additive is None or not getattr(additive, "has_runs", False) or additive.shape != (batch, 1, 1, capacity):
        return None
    runs, count = _Runs.of(additive), batch * heads
    require(runs.are_exact, 'the model changed its attention_mask in place; use a dynamic cache, or "eager"')
    numbers = torch.arange(count + 1, dtype=torch.int32, device=key.device)
    first, length = (x.expand(batch, heads).flatten().int() for x in (runs.first, runs.length))
    starts = numbers * capacity + torch.nn.functional.pad(first, (0, 1))
    return Mask(seqs=Sequences(Packing(PADDED, count, count * capacity, 1, capacity), numbers, starts, length))


_MOST_TOKENS = 1 << 17
_EDITED = 'the model changed its attention_mask in place; run it uncompiled, or use "eager"'


def mark_documents(additive: Tensor | None, options: dict[str, Any]) -> None:
    """`options` are those of transformers' mask interface. Without `use_vmap`, all the parts are transformers' own."""
    from transformers.masking_utils import causal_mask_function

    # Only our own kernels spend nothing on empty sequences and hidden tiles.
    if additive is None or not inquiries.has_own_kernels(additive.device, scoped_names()):
        return
    additive.only_hides = True  # type: ignore[attr-defined]
    if additive.shape[2] != additive.shape[3]:
        return
    if options.get("attention_mask") is not None or options.get("local_size") or options.get("use_vmap"):
        return
    function = options.get("mask_function", causal_mask_function)
    if function is causal_mask_function or function.__name__ == "and_mask":
        additive.has_documents = True  # type: ignore[attr-defined]


def suits(additive: Tensor, sizes: MaskSizes) -> bool:
    batch, length = sizes.batch, sizes.q_len
    if not getattr(additive, "has_documents", False) or additive.shape != (batch, 1, length, sizes.kv_len):
        return False
    return sizes.dtype.itemsize == 2 and sizes.head_size <= 256 and batch * length <= _MOST_TOKENS


def suits_tiles(additive: Tensor, sizes: MaskSizes) -> bool:
    large = sizes.q_len * sizes.kv_len >= _block_masks.LEAST_SCORES
    return getattr(additive, "only_hides", False) and large and sizes.dtype.itemsize == 2 and sizes.head_size <= 256


def visible(additive: Tensor) -> Tensor:
    seen = additive == 0
    require((seen | (additive <= torch.finfo(additive.dtype).min)).all(), _EDITED)
    return seen


def structure(additive: Tensor) -> Mask:
    """Returns the mask for the batch laid end to end."""
    batch, _, length, _ = additive.shape
    seen, places = additive[:, 0] == 0, torch.arange(length, device=additive.device)
    starts = torch.nn.functional.pad(~seen.diagonal(-1, 1, 2), (1, 0), value=True)
    numbers = starts.flatten().cumsum(0)
    documents = numbers.view(batch, length)
    inside = (documents[:, :, None] == documents[:, None]) & (places[:, None] >= places)
    is_exact = seen.where(inside, additive[:, 0] <= torch.finfo(additive.dtype).min).all()
    require(is_exact, _EDITED)
    rows = batch * length
    offsets = torch.searchsorted(numbers, torch.arange(1, rows + 2, device=additive.device), out_int32=True)
    return Mask(CAUSAL, Sequences.from_offsets(offsets, offsets, rows, rows, length, length, True))
