"""Builds sequences from offsets and lengths that a caller keeps on the device. Nothing here reads their values.

The values are checked at every call, where attention runs: see `check_sequences.py`.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from .._runtime.device_values import send
from .mask import PACKED, Packing, Sequences

_INDEX_DTYPES = (torch.int32, torch.int64)


def check_integers(name: str, x: Any, ndim: int = 1, entries: int | None = None) -> None:
    if not isinstance(x, Tensor) or x.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension{'s' * (ndim > 1)}, got shape {list(x.shape)}")
    if entries is not None and x.shape[0] != entries:
        raise ValueError(f"{name} must have {entries} entries, got {x.shape[0]}")


def check_offsets(name: str, x: Any) -> None:
    check_integers(name, x)
    if x.shape[0] < 2:
        raise ValueError(f"{name} must describe at least one sequence, got {list(x.shape)}")


def as_indices(x: Tensor, device: torch.device) -> Tensor:
    """The tensor itself when kernels can read it, so that they see updates in place; else a copy."""
    if x.dtype == torch.int32 and x.device == device and x.is_contiguous():
        return x
    return send(x, device, torch.int32).contiguous()


def longest_bound(name: str, given: Any, rows: int) -> int:
    """A bound on the longest sequence. Where reading the given one would be a sync, the rows are that bound."""
    if type(given) is int:
        return min(given, rows)
    if given is None or (isinstance(given, Tensor) and (not given.is_cpu or torch.compiler.is_compiling())):
        return rows
    if not isinstance(given, torch.SymInt):
        try:
            given = operator.index(given)
        except TypeError:
            raise TypeError(f"{name} must be an int, got {given!r:.80}") from None
    return min(given, rows)


def packed_sequences(
    q_offsets: Any, kv_offsets: Any, q_rows: int, kv_rows: int, max_q_len: Any, max_kv_len: Any, device: torch.device
) -> Sequences:
    """Builds sequences from what FlashAttention calls `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and
    `max_seqlen_k`.
    """
    check_offsets("cu_seqlens_q", q_offsets)
    q_start = kv_start = as_indices(q_offsets, device)
    if kv_offsets is not q_offsets:
        check_offsets("cu_seqlens_k", kv_offsets)
        kv_start = as_indices(kv_offsets, device)
        if kv_start.shape != q_start.shape:
            counts = q_start.shape[0] - 1, kv_start.shape[0] - 1
            raise ValueError(f"cu_seqlens_q describes {counts[0]} sequences, but cu_seqlens_k {counts[1]}")
    max_q_len = longest_bound("max_seqlen_q", max_q_len, q_rows)
    max_kv_len = longest_bound("max_seqlen_k", max_kv_len, kv_rows)
    packing = Packing(PACKED, q_rows, kv_rows, max_q_len, max_kv_len, q_start is kv_start, 0, False)
    return Sequences(packing, q_start, kv_start)
