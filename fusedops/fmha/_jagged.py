"""Attention on jagged nested tensors, as packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import routes
from .._attention.mask import CAUSAL, FULL, Mask, Sequences
from .._runtime import torch_private
from .._runtime.assertions import require


def _rows_and_offsets(name: str, x: Any) -> tuple[Tensor, Tensor, int]:
    """`[1, rows, heads, dim]`, where each sequence starts, and a bound on their lengths."""
    if not x.is_nested or x.layout != torch.jagged:
        raise TypeError(f"{name} must be a jagged nested tensor if any of query, key and value is nested")
    ragged_dim, longest = torch_private.jagged_parts(x)
    if x.ndim not in (3, 4) or ragged_dim != x.ndim - 2:
        raise ValueError(f"{name} must be [batch, (heads,) ragged length, dim], got {list(x.shape)}")
    if x.lengths() is not None:
        raise ValueError(f"{name} has gaps between its sequences; pack them first")
    offsets = x.offsets()
    require(offsets[0] == 0, f"the first sequence of {name} must start at offset 0")
    rows = x.values()[:, None] if x.ndim == 3 else x.values().transpose(0, 1)
    return rows[None], offsets, len(rows) if longest is None else longest


def attend(
    query: Any, key: Any, value: Any, p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    q, q_offsets, max_q_len = _rows_and_offsets("query", query)
    k, kv_offsets, max_kv_len = _rows_and_offsets("key", key)
    v, value_offsets, _ = _rows_and_offsets("value", value)
    if len(kv_offsets) != len(value_offsets):
        raise ValueError(f"key has {len(kv_offsets) - 1} sequences, but value has {len(value_offsets) - 1}")
    if value_offsets is not kv_offsets:
        require((value_offsets == kv_offsets).all(), "key and value must have the same lengths")
    if k.shape[2] not in (1, q.shape[2]) and not enable_gqa:
        raise ValueError(f"query has {q.shape[2]} heads and key has {k.shape[2]}, and enable_gqa is not set")

    q_start = q_offsets.int().contiguous()
    kv_start = q_start if kv_offsets is q_offsets else kv_offsets.int().contiguous()
    seqs = Sequences.from_offsets(q_start, kv_start, q.shape[1], k.shape[1], max_q_len, max_kv_len)
    call = routes.make_call(q, k, v, Mask(CAUSAL if is_causal else FULL, seqs))
    out = routes.attend(call, routes.make_options(call, p, scale)._replace(refuses_tf32=True))[0][0]
    _, longest = torch_private.jagged_parts(query)
    if query.ndim == 3:
        return torch.nested.nested_tensor_from_jagged(out[:, 0], q_offsets, max_seqlen=longest)
    return torch.nested.nested_tensor_from_jagged(out, q_offsets, max_seqlen=longest).transpose(1, 2)
