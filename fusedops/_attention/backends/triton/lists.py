"""The `Products` of `lists/passes.py`, and the scores of an indexer. Importing this imports Triton."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._runtime.arithmetic import ceil_div, power_of_two, round_up
from ...._runtime.device import describe
from ...._runtime.triton_launch import launch
from ...call import Call
from ...lists.passes import KeySums
from .kernels import lists as kernels

_FEWEST_QUERIES_IN_A_TILE = 16
_SWEPT_BYTES = 32 << 20
"""A sweep of the backward pass should touch no more keys and sums than this, so that they stay in L2."""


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
        self.programs = entries * queries * kv_heads * ceil_div(group, self._heads)
        self.key_tiles = ceil_div(count, self.side)

    def for_two_programs(self) -> dict[str, int]:
        """If two fit a multiprocessor, the products of one run while the other waits for its atomics."""
        if self.side < 128:
            return {}
        return {"num_warps": 8, "maxnreg": 128} if self._heads < 128 else {"num_stages": 4}

    def launch(self, kernel: Any, parts: int, *arguments: Any, **constants: Any) -> None:
        constants.setdefault("num_warps", 8 if self._heads == 128 else 4)
        launch(kernel, self.programs * parts, self.lists.rows, *arguments, HEADS=self._heads, **constants)


def copied(keys: Tensor) -> int:
    return 0


def scores(vectors: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    tiling = _Tiling(vectors, keys, rows)
    out = vectors.new_empty(*vectors.shape[:3], rows.shape[3], dtype=torch.float32)
    arguments = (out, vectors.contiguous(), _keys(keys), tiling.lists)
    sizes = {"DIM": keys.shape[3], "KEYS": tiling.side, "DEPTH": tiling.depth}
    tiling.launch(kernels.listed_scores, tiling.key_tiles, *arguments, **sizes)
    return out


def row_products(a: Tensor, b: Tensor) -> Tensor:
    out, rows = a.new_empty(a.shape[:3], dtype=torch.float32), 16
    arguments = (out, a.contiguous(), b.contiguous(), out.numel())
    launch(kernels.row_products, ceil_div(out.numel(), rows), a, *arguments, DIM=a.shape[3], ROWS=rows, DEPTH=128)
    return out


def add_gradients(
    into: KeySums, call: Call, d_out: Tensor, lse: Tensor, deltas: Tensor, rows: Tensor, scale: float
) -> Tensor:
    q, k, v = call.operands
    tiling = _Tiling(q, k, rows)
    d_scores = q.new_empty(*q.shape[:3], rows.shape[3])
    columns = k.shape[3] + (0 if into.dv is None else v.shape[3])
    entry_bytes = k.shape[1] * k.shape[2] * columns * (k.element_size() + into.dk.element_size())
    together = ceil_div(tiling.key_tiles, ceil_div(entry_bytes, _SWEPT_BYTES))
    tiling.launch(
        kernels.listed_gradients,
        round_up(tiling.key_tiles, together),
        *(d_scores, _keys(into.dk), _keys(into.dk if into.dv is None else into.dv), q.contiguous(), _keys(k), _keys(v)),
        *(x.contiguous() for x in (d_out, lse, deltas)),
        *(tiling.lists, scale, together, tiling.programs * together),
        DIM=k.shape[3],
        VALUE_DIM=v.shape[3],
        VALUES_IN_KEYS=into.dv is None,
        KEYS=tiling.side,
        DEPTH=tiling.depth,
        **tiling.for_two_programs(),
    )
    return d_scores


def sum_keys(into: Tensor, weights: Tensor, keys: Tensor, rows: Tensor, scale: float = 1.0) -> None:
    weights, dim = weights.to(keys.dtype).contiguous(), keys.shape[3]
    tiling = _Tiling(weights, keys, rows)
    columns = min(max(power_of_two(dim), 16), tiling.side)
    arguments = (into, weights, _keys(keys), tiling.lists, scale)
    tiling.launch(kernels.sum_listed, ceil_div(dim, columns), *arguments, DIM=dim, COLUMNS=columns, DEPTH=tiling.depth)


def add_to_keys(into: Tensor, rows: Tensor, weights: Tensor, vectors: Tensor) -> None:
    tiling = _Tiling(vectors, into, rows)
    arguments = (_keys(into), weights.to(vectors.dtype).contiguous(), vectors.contiguous(), tiling.lists)
    sizes = {"DIM": into.shape[3], "KEYS": tiling.side, "COLUMNS": tiling.depth}
    tiling.launch(kernels.add_to_listed, tiling.key_tiles, *arguments, **sizes)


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
