"""Helpers for tests: random masks, plain attention, and paged caches."""

from __future__ import annotations

import itertools
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.fmha import attn_bias as masks

_WINDOWS = (3, 128, 300)


def _random_lengths(draw: random.Random, count: int, total: int, most: int) -> list[int]:
    """Draws lengths from 1 to `most`. Equal lengths are made uneven by moving rows between neighbours."""
    lengths = [total // count] * count
    for a, b in itertools.pairwise(range(count)):
        moved = draw.randint(0, max(min(lengths[a] - 1, most - lengths[b]), 0))
        lengths[a] -= moved
        lengths[b] += moved
    return lengths


def _packed(kind: Any, draw: random.Random, batch: int, q_len: int, kv_len: int, device: Any) -> Any:
    """Sequences differ in queries and keys as the whole does, so any mask that suits the whole suits them."""
    shorter = min(q_len, kv_len)
    common = _random_lengths(draw, batch, batch * shorter, batch * shorter)
    queries, keys = ([length + own - shorter for length in common] for own in (q_len, kv_len))
    plain, window = masks.BlockDiagonalMask.from_seqlens(queries, keys, device=device), draw.choice(_WINDOWS)
    if kind is masks.BlockDiagonalLocalAttentionFromBottomRightMask:
        return plain.make_window(window, draw.choice(_WINDOWS))
    windows = [window + q_len - shorter] if hasattr(kind, "_window_size") else []
    return kind(plain.q_seqinfo, plain.k_seqinfo, None, *windows)


def _cached(kind: Any, draw: random.Random, batch: int, q_len: int, kv_len: int, device: Any, page_size: Any) -> Any:
    queries = _random_lengths(draw, batch, batch * q_len, kv_len)
    keys = [draw.randint(min(length, kv_len), kv_len) for length in queries]
    starts = [draw.randint(0, kv_len - length) for length in keys]
    if hasattr(kind, "_UNPAGED_TYPE"):
        if page_size is None:
            raise ValueError(f"page_size is needed for a {kind.__name__}")
        pages = batch * -(-kv_len // page_size)
        table = torch.tensor(draw.sample(range(pages), pages), dtype=torch.int32, device=device).view(batch, -1)
        spans = [starts, keys] if issubclass(kind, masks.PagedBlockDiagonalGappyKeysMask) else [keys]
        return kind.from_seqlens(queries, *spans, table, page_size, device=device)
    if issubclass(kind, masks.BlockDiagonalGappyKeysMask):
        rows = [b * kv_len + start for b, start in enumerate([*starts, 0])]
        return kind.from_seqlens(queries, rows, keys, device=device)
    if hasattr(kind, "from_seqlens_local"):
        sides = 2 if issubclass(kind, masks.BlockDiagonalLocalAttentionPaddedKeysMask) else 1
        return kind.from_seqlens_local(queries, kv_len, keys, *draw.choices(_WINDOWS, k=sides), device=device)
    return kind.from_seqlens(queries, kv_len, keys, device=device)


def create_attn_bias(
    bias_type: Any,
    batch_size: int,
    num_heads: int,
    num_heads_groups: int,
    q_len: int,
    kv_len: int,
    device: Any,
    dtype: torch.dtype,
    requires_grad: bool,
    fmt: str,
    op: Any = None,
    page_size: int | None = None,
) -> Any:
    """A random mask or bias of a class. One over several sequences is for the whole batch laid end to end.

    `fmt` is "BMK", "BMHK" or "BMGHK". Lengths and windows depend on the sizes alone.
    """
    if bias_type in (None, type(None)):
        return None
    draw = random.Random(f"{batch_size} {q_len} {kv_len}")
    if bias_type in (Tensor, masks.LowerTriangularMaskWithTensorBias):
        leading = {"BMK": (batch_size * num_heads,), "BMHK": (batch_size, num_heads)}
        shape = (*leading.get(fmt, (batch_size, num_heads_groups, num_heads)), q_len, kv_len)
        bias = (3 * torch.randn(shape, dtype=dtype, device=device)).requires_grad_(requires_grad)
        return bias if bias_type is Tensor else bias_type(bias)
    if bias_type in (masks.LowerTriangularMask, masks.LowerTriangularFromBottomRightMask):
        return bias_type()
    if bias_type is masks.LowerTriangularFromBottomRightLocalAttentionMask:
        return bias_type(draw.choice(_WINDOWS))
    if bias_type is masks.LocalAttentionFromBottomRightMask:
        return bias_type(draw.randint(0, 5), draw.randint(0, 5))
    if issubclass(bias_type, masks.BlockDiagonalMask):
        return _packed(bias_type, draw, batch_size, q_len, kv_len, device)
    if issubclass(bias_type, masks.VARLEN_BIASES):
        return _cached(bias_type, draw, batch_size, q_len, kv_len, device, page_size)
    raise ValueError(f"bias_type must be a tensor or one of fusedops' masks, got {bias_type}")


def ref_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Any = None,
    drop_mask: Tensor | None = None,
    p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attention by its definition, in float32 and for any layout. `drop_mask` is 1 for the weights that are kept."""
    q, k, v = (x.float().movedim(1, -2) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if isinstance(attn_bias, masks.AttentionBias):
        attn_bias = attn_bias.materialize(scores.shape, device=q.device)
    if attn_bias is not None:
        scores = scores + (attn_bias.flatten(0, 1) if attn_bias.ndim > scores.ndim else attn_bias).float()
    weights = scores.softmax(-1)
    if drop_mask is not None:
        weights = weights * drop_mask / (1 - p)
    return (weights @ v).movedim(-2, 1)


def ref_attention_bmhk(q: Tensor, k: Tensor, v: Tensor, attn_bias: Any, scale: float | None = None) -> Tensor:
    return ref_attention(q, k, v, attn_bias, scale=scale)


def pack_kv_cache(cache_k: Tensor, cache_v: Tensor, kv_seqlens: list[int], BLOCK_N: int) -> tuple[Tensor, ...]:
    """Cuts caches `[batch, length, heads, dim]` into pages of `BLOCK_N` rows.

    Returns the page table and both caches.
    """
    pages = [-(-length // BLOCK_N) for length in kv_seqlens]
    first = torch.tensor([0, *itertools.accumulate(pages[:-1])])
    table = first[:, None] + torch.arange(-(-cache_k.shape[1] // BLOCK_N))

    def in_pages(cache: Tensor) -> Tensor:
        used = [rows[:length] for rows, length in zip(cache, kv_seqlens, strict=True)]
        return torch.cat([F.pad(rows, (0, 0, 0, 0, 0, -len(rows) % BLOCK_N)) for rows in used])[None]

    return table.to(cache_k.device, torch.int32), in_pages(cache_k), in_pages(cache_v)
