"""The `Products` of `lists/passes.py`, and the scores of an indexer. Importing this imports Triton."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._runtime.arithmetic import ceil_div, power_of_two
from ...._runtime.device import describe
from ...._runtime.triton_launch import launch
from ...call import Call
from ...lists.passes import Term
from .kernels import lists as kernels

_FEWEST_QUERIES_IN_A_TILE = 16


def _keys(x: Tensor) -> kernels.Keys:
    x = x if x.stride(3) == 1 else x.contiguous()
    return kernels.Keys(x, *x.stride()[:3])


class _Tiling:
    """How the heads of a chunk's queries are cut, for vectors or weights like `x`."""

    def __init__(self, x: Tensor, keys: Tensor, rows: Tensor) -> None:
        entries, queries, heads, _ = x.shape
        kv_heads, count = keys.shape[2], rows.shape[3]
        group = heads // kv_heads
        self.lists = kernels.Lists(rows, count, queries, kv_heads, rows.shape[2], group)
        self.side, self.depth = (128, 64) if x.dtype.itemsize == 2 else (32, 32)
        if describe(x.device).arch != 90:  # most other cards have half the shared memory
            self.side = min(self.side, 64)
        self._heads = min(max(power_of_two(group), 16), self.side)
        self._programs = entries * queries * kv_heads * ceil_div(group, self._heads)
        self.key_tiles = ceil_div(count, self.side)

    def launch(self, kernel: Any, parts: int, *arguments: Any, **constants: Any) -> None:
        warps = 8 if self._heads == 128 else 4
        on = self.lists.rows
        launch(kernel, self._programs * parts, on, *arguments, HEADS=self._heads, num_warps=warps, **constants)


def copied(keys: Tensor) -> int:
    return 0


def scores(vectors: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    tiling = _Tiling(vectors, keys, rows)
    out = vectors.new_empty(*vectors.shape[:3], rows.shape[3], dtype=torch.float32)
    arguments = (out, vectors.contiguous(), _keys(keys), tiling.lists)
    sizes = {"DIM": keys.shape[3], "KEYS": tiling.side, "DEPTH": tiling.depth}
    tiling.launch(kernels.listed_scores, tiling.key_tiles, *arguments, **sizes)
    return out


def score_gradients(
    call: Call, d_out: Tensor, lse: Tensor, deltas: Tensor, rows: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    q, k, v = call.operands
    tiling = _Tiling(q, k, rows)
    weights, d_scores = q.new_empty(2, *q.shape[:3], rows.shape[3])
    by_query = (x.contiguous() for x in (d_out, lse, deltas))
    arguments = (weights, d_scores, q.contiguous(), _keys(k), _keys(v), *by_query, tiling.lists, scale)
    sizes = {"DIM": k.shape[3], "VALUE_DIM": v.shape[3], "KEYS": tiling.side, "DEPTH": tiling.depth}
    tiling.launch(kernels.listed_score_gradients, tiling.key_tiles, *arguments, **sizes)
    return weights, d_scores


def sum_keys(into: Tensor, weights: Tensor, keys: Tensor, rows: Tensor, scale: float = 1.0) -> None:
    weights, dim = weights.to(keys.dtype).contiguous(), keys.shape[3]
    tiling = _Tiling(weights, keys, rows)
    columns = min(max(power_of_two(dim), 16), tiling.side)
    arguments = (into, weights, _keys(keys), tiling.lists, scale)
    tiling.launch(kernels.sum_listed, ceil_div(dim, columns), *arguments, DIM=dim, COLUMNS=columns, DEPTH=tiling.depth)


def add_to_keys(into: Tensor, rows: Tensor, term: Term, scale: float = 1.0, more: Term | None = None) -> None:
    tiling = _Tiling(term.vectors, into, rows)
    terms = [x.to(term.vectors.dtype).contiguous() for x in term]
    terms += terms if more is None else [x.to(term.vectors.dtype).contiguous() for x in more]
    sizes = {"DIM": into.shape[3], "MORE_DIM": 0 if more is None else more.vectors.shape[3]}
    sizes |= {"KEYS": tiling.side, "COLUMNS": tiling.depth}
    tiling.launch(kernels.add_to_listed, tiling.key_tiles, _keys(into), *terms, tiling.lists, scale, **sizes)


def index_scores(
    into: Tensor, q: Tensor, k: Tensor, weights: Tensor, key_scale: Tensor | None, first: Tensor, end: Tensor
) -> None:
    (entries, q_len, heads, dim), kv_len = q.shape, k.shape[1]
    padded_dim = max(power_of_two(dim), 32)
    keys = min(max((32 << 10) // (padded_dim * q.dtype.itemsize), 32), 128)
    queries, heads_at_once = keys // 2, 1
    if q_len < _FEWEST_QUERIES_IN_A_TILE:
        queries, heads_at_once = 1, min(max(power_of_two(heads), 16), queries)
    launch(
        kernels.index_scores,
        entries * ceil_div(q_len, queries) * ceil_div(kv_len, keys),
        q,
        *(into, q.contiguous(), _keys(k[:, :, None]), weights.contiguous(), key_scale, first, end),
        *(q_len, kv_len, into.shape[2]),
        HEADS=heads,
        DIM=dim,
        PADDED_DIM=padded_dim,
        QUERIES=queries,
        KEYS=keys,
        HEADS_AT_ONCE=heads_at_once,
    )
