"""Causal masks without padding in compiled code, where no value may be read and no mask function looked into.

Where it is made, such a mask is marked. Its documents are then found in the graph, with room for one at every token.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.mask import CAUSAL, Mask, Sequences
from .._runtime.torch_private import assert_async
from ._sizes import Sizes

_MOST_TOKENS = 1 << 17


def empty_sequences_are_free(additive: Tensor) -> bool:
    """Only `hopper` spends nothing on them."""
    return additive.is_cuda and torch.cuda.get_device_capability(additive.device) == (9, 0)


def mark(additive: Tensor | None, options: dict[str, Any]) -> None:
    """`options` are those of transformers' mask interface. Without `use_vmap`, all the parts are transformers' own."""
    from transformers.masking_utils import causal_mask_function

    if additive is None or additive.shape[2] != additive.shape[3] or not empty_sequences_are_free(additive):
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


def structure(additive: Tensor) -> Mask:
    """For the batch laid end to end."""
    batch, _, length, _ = additive.shape
    seen, places = additive[:, 0] == 0, torch.arange(length, device=additive.device)
    starts = torch.nn.functional.pad(~seen.diagonal(-1, 1, 2), (1, 0), value=True)
    numbers = starts.flatten().cumsum(0)
    documents = numbers.view(batch, length)
    inside = (documents[:, :, None] == documents[:, None]) & (places[:, None] >= places)
    is_exact = seen.where(inside, additive[:, 0] <= torch.finfo(additive.dtype).min).all()
    assert_async(is_exact, 'the model changed its attention_mask in place; run it uncompiled, or use "eager"')
    rows = batch * length
    offsets = torch.searchsorted(numbers, torch.arange(1, rows + 2, device=additive.device), out_int32=True)
    return Mask(CAUSAL, Sequences.from_offsets(offsets, offsets, rows, rows, length, length, True))
