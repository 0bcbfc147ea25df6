"""Masks in compiled code, where no value may be read and no mask function looked into.

A mask is marked where it is made. The documents of a causal one without padding are then found in the graph, with room
for one at every token. Any other becomes boolean, which the kernels take as a tile mask.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.mask import CAUSAL, Mask, Sequences
from .._runtime.assertions import require
from . import _flexible
from ._sizes import Sizes

_MOST_TOKENS = 1 << 17
_EDITED = 'the model changed its attention_mask in place; run it uncompiled, or use "eager"'


def has_own_kernels(additive: Tensor) -> bool:
    """Only `hopper` spends nothing on empty sequences and hidden tiles."""
    return additive.is_cuda and torch.cuda.get_device_capability(additive.device) == (9, 0)


def mark(additive: Tensor | None, options: dict[str, Any]) -> None:
    """`options` are those of transformers' mask interface. Without `use_vmap`, all the parts are transformers' own."""
    from transformers.masking_utils import causal_mask_function

    if additive is None or not has_own_kernels(additive):
        return
    additive.only_hides = True  # type: ignore[attr-defined]
    if additive.shape[2] != additive.shape[3]:
        return
    if options.get("attention_mask") is not None or options.get("local_size") or options.get("use_vmap"):
        return
    function = options.get("mask_function", causal_mask_function)
    if function is causal_mask_function or function.__name__ == "and_mask":
        additive.has_documents = True  # type: ignore[attr-defined]


def suits(additive: Tensor, sizes: Sizes) -> bool:
    batch, length = sizes.batch, sizes.q_len
    if not getattr(additive, "has_documents", False) or additive.shape != (batch, 1, length, sizes.kv_len):
        return False
    return sizes.dtype.itemsize == 2 and sizes.head_size <= 256 and batch * length <= _MOST_TOKENS


def suits_tiles(additive: Tensor, sizes: Sizes) -> bool:
    large = sizes.q_len * sizes.kv_len >= _flexible.LEAST_SCORES
    return getattr(additive, "only_hides", False) and large and sizes.dtype.itemsize == 2 and sizes.head_size <= 256


def visible(additive: Tensor) -> Tensor:
    seen = additive == 0
    require((seen | (additive <= torch.finfo(additive.dtype).min)).all(), _EDITED)
    return seen


def structure(additive: Tensor) -> Mask:
    """For the batch laid end to end."""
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
