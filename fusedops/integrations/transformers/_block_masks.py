"""Sends a mask that has no structure of ours, such as an image prefix, through `flex_attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._attention.call import HALF
from ..._attention.functions.symbols import Uncompilable
from ..._attention.functions.tracing import trace
from ..._attention.routes import inquiries
from ..._runtime.settings import scoped_names
from ...flex import create_block_mask, flex_attention

LEAST_SCORES, _LEAST_QUERIES, _LARGEST_HEAD = 1 << 20, 64, 256
"""A smaller mask is quicker to read than to turn into tiles."""


def block_mask(batch: int, q_length: int, kv_length: int, q_offset: int, options: dict[str, Any]) -> Any:
    """Builds a block mask from the arguments of transformers' mask interface.

    It is None where a dense mask serves better.
    """
    from transformers import masking_utils

    if q_length < _LEAST_QUERIES or q_length * kv_length < LEAST_SCORES:
        return None
    device, kv_offset = torch.empty(0, device=options.get("device", "cpu")).device, options.get("kv_offset", 0)
    if not (isinstance(kv_offset, int) and inquiries.has_own_kernels(device, scoped_names())):
        return None
    function = options.get("mask_function", masking_utils.causal_mask_function)
    padding = masking_utils.prepare_padding_mask(options.get("attention_mask"), kv_length, kv_offset)
    padding = None if padding is None else padding.to(device, torch.bool, copy=True)

    def mask_mod(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """transformers gives every head the mask of the first."""
        visible = function(entry, entry.new_zeros(()), query + q_offset, key + kv_offset)
        return visible if padding is None else visible & padding[entry, key + kv_offset]

    try:
        trace(mask_mod, torch.bool, device)
    except (Uncompilable, ValueError):
        return None
    return create_block_mask(mask_mod, batch, None, q_length, kv_length, device)


def takes(mask: Any, query: Tensor, key: Tensor, value: Tensor) -> bool:
    fits = (mask.shape[0], *mask.seq_lengths) == (query.shape[0], query.shape[2], key.shape[2])
    usual = query.dtype in HALF and max(query.shape[3], value.shape[3]) <= _LARGEST_HEAD
    return fits and usual and mask.kv_indices.device == query.device


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None, softcap: float | None) -> Tensor:
    """Returns `[batch, length, heads, dim]`."""
    score_mod = (lambda score, *_: softcap * torch.tanh(score / softcap)) if softcap else None
    return flex_attention(query, key, value, score_mod, mask, scale, enable_gqa=True).transpose(1, 2).contiguous()
