"""Converts between padded batches and packed rows. Finding the rows takes a sync."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`input[indices]`, and `input`."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros of `first_axis_dim` rows, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def _unpad(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if lengths.numel() else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, longest


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(f"{name} must have shape {list(hidden_states.shape[:2])}, got {list(mask.shape)}")


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The rows of `[batch, length, ...]` that a mask keeps, their indices, `cu_seqlens`, `max_seqlen` and `seqused`.

    `unused_mask` marks rows that are kept but not counted in `seqused`.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    used = kept = attention_mask != 0
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = used | (unused_mask != 0)
    return *_unpad(hidden_states, kept, kept.sum(1, dtype=torch.int32)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where each row of the mask lists its documents' lengths, then zeros."""
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
