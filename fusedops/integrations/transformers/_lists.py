"""Attention for models whose indexer passes a list of keys for each query.

Releases differ in what a list means. One may name future and padded keys, and leave those to the mask. Another has
removed them. So every list is filtered by whatever mask comes with it.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.device_values import require
from ...top_k import sparse_attention
from . import _packed_lists
from ._masks import StructuredMask
from ._names import NAME

_COUNTS_KEYWORD = "fusedops_key_counts"
_HIDE_THEIR_PADDING = ("MiniMaxM3VLAttention",)
"""These get running counts of the real tokens for a mask, and pass no mask on."""


def _passing_counts_on(forward: Callable[..., Any]) -> Callable[..., Any]:
    place = list(inspect.signature(forward).parameters).index("attention_mask") - 1

    @functools.wraps(forward)
    def wrapper(module: Any, *arguments: Any, **options: Any) -> Any:
        mask = arguments[place] if place < len(arguments) else options.get("attention_mask")
        if module.config._attn_implementation == NAME and isinstance(mask, Tensor) and mask.ndim == 2:
            options[_COUNTS_KEYWORD] = mask
        return forward(module, *arguments, **options)

    return wrapper


@functools.cache
def reveal_padding(module_name: str) -> None:
    classes = vars(sys.modules[module_name])
    for name in classes.keys() & _HIDE_THEIR_PADDING:
        classes[name].forward = _passing_counts_on(classes[name].forward)


def _listed_keys(module: Any, options: dict[str, Any], kv_len: int) -> Tensor:
    """`[batch, 1 or key heads, queries, count]`"""
    if (indices := options.get("indices")) is not None:
        return indices if indices.ndim == 4 else indices[:, None]
    block_size, blocks = module.indexer.block_size, options["block_indices"].int()
    keys = (blocks[..., None] * block_size + torch.arange(block_size, device=blocks.device).int()).flatten(3)
    return keys.where((keys >= 0) & (keys < kv_len), -1)


def _visible_by_mask(mask: Tensor, keys: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(mask.shape[:3], keys.shape[:3])
    picked = mask.expand(*shape, -1).gather(3, keys.clamp(0, mask.shape[3] - 1).long().expand(*shape, -1))
    if mask.dtype == torch.bool:
        return picked
    is_mask = (picked == 0) | (picked <= torch.finfo(mask.dtype).min / 2)
    require(is_mask.all(), "beside an indexer's lists, attention_mask may only hide keys")
    return picked == 0


def _visible_by_counts(counts: Tensor, keys: Tensor) -> Tensor:
    """The first count is also the slot of the first token, which is negative before a static cache is full."""
    slots = counts[:, :1, None, None]
    is_real = counts.diff() > 0
    tokens = (keys - slots).clamp(0, is_real.shape[1] - 1)
    return is_real.gather(1, tokens.flatten(1)).view(keys.shape)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """The inputs have their heads first, and the result has not."""
    keys, positions = _listed_keys(module, options, key.shape[2]), options.get("cache_position")
    if mask is not None:
        keys = keys.where(_visible_by_mask(mask.dense() if isinstance(mask, StructuredMask) else mask, keys), -1)
    elif positions is not None:
        keys = keys.where(keys <= positions[:, None], -1)
    if (counts := options.get(_COUNTS_KEYWORD)) is not None:
        keys = keys.where(_visible_by_counts(counts, keys), -1)
    if query.shape[2] == key.shape[2] > 1:
        keys = _packed_lists.in_own_document(keys, options)
    causal = mask is None and positions is None and getattr(module, "is_causal", False)
    q, k, v, indices = (x.transpose(1, 2) for x in (query, key, value, keys))
    return sparse_attention(q, k, v, indices, causal=causal, scale=scale, sinks=sinks)
