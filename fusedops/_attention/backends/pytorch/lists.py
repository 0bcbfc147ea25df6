"""The `Products` of `lists/passes.py`, and the scores of an indexer, in plain operations."""

from __future__ import annotations

import torch
from torch import Tensor

from ...call import Call
from ...lists.passes import KeySums, for_each_head
from ...lists.rows import NO_ROW


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _places(keys: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """Indexes the keys as `[entries, queries, key heads, listed keys]`."""
    entries, heads = (torch.arange(keys.shape[dim], device=keys.device) for dim in (0, 2))
    return entries.view(-1, 1, 1, 1), rows.clamp_min(0).long(), heads.view(-1, 1)


def _gathered(keys: Tensor, rows: Tensor) -> Tensor:
    return _widened(keys[_places(keys, rows)]).masked_fill_(rows[..., None] == NO_ROW, 0)


def _by_key_head(x: Tensor, keys: Tensor) -> Tensor:
    return _widened(x).unflatten(2, (keys.shape[2], -1))


def copied(keys: Tensor) -> int:
    return keys.shape[2] * keys.shape[3]


def scores(vectors: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    return (_by_key_head(vectors, keys) @ _gathered(keys, rows).mT).flatten(2, 3)


def row_products(a: Tensor, b: Tensor) -> Tensor:
    return (_widened(a) * b).sum(3)


def add_gradients(
    into: KeySums, call: Call, d_out: Tensor, lse: Tensor, deltas: Tensor, rows: Tensor, scale: float
) -> Tensor:
    weights = scores(call.q, call.k, rows).mul_(scale).sub_(lse[..., None]).exp_()
    weights.masked_fill_(for_each_head(rows == NO_ROW, call.q.shape[2]), 0)
    d_scores = scores(d_out, call.v, rows).sub_(deltas[..., None]).mul_(weights)
    add_to_keys(into.dk, rows, d_scores * scale, call.q)
    add_to_keys(into.dk[..., : d_out.shape[3]] if into.dv is None else into.dv, rows, weights, d_out)
    return d_scores


def sum_keys(into: Tensor, weights: Tensor, keys: Tensor, rows: Tensor, scale: float = 1.0) -> None:
    into.copy_((_by_key_head(weights, keys) @ _gathered(keys, rows)).flatten(2, 3).mul_(scale))


def add_to_keys(into: Tensor, rows: Tensor, weights: Tensor, vectors: Tensor) -> None:
    sums = _by_key_head(weights, into).mT @ _by_key_head(vectors, into)
    into.index_put_(_places(into, rows), sums.masked_fill_(rows[..., None] == NO_ROW, 0), accumulate=True)


def index_scores(
    into: Tensor, q: Tensor, k: Tensor, weights: Tensor, key_scale: Tensor | None, first: Tensor, end: Tensor
) -> None:
    """Writes the scores of keys `first` to `end` of each query, and -inf for the others.

    Other backends may leave the others unwritten.
    """
    keys = torch.arange(k.shape[1], device=k.device)
    for_each = (_widened(q).flatten(1, 2) @ _widened(k).mT).relu_().unflatten(1, q.shape[1:3])
    summed = for_each.mul_(weights[..., None]).sum(2)
    if key_scale is not None:
        summed *= key_scale[:, None]
    into[..., : len(keys)] = summed.masked_fill_((keys < first[..., None]) | (keys >= end[..., None]), -torch.inf)


def best_keys(into: Tensor, scores: Tensor, first: Tensor, end: Tensor) -> None:
    """Writes the keys from `first` to `end` that have the highest scores, in rising order, and then -1."""
    keys, count = torch.arange(scores.shape[2], device=scores.device), into.shape[2]
    is_inside = (keys >= first[..., None]) & (keys < end[..., None])
    scores = scores.nan_to_num(torch.inf, torch.inf, -torch.inf).where(is_inside, -torch.inf)
    last = scores.topk(min(count, len(keys)), sorted=False).values.amin(2, keepdim=True)
    is_above, is_tied = scores > last, is_inside & (scores == last)
    is_taken = is_above | (is_tied & (is_tied.cumsum(2) <= count - is_above.sum(2, keepdim=True)))
    places = torch.arange(1, count + 1, device=scores.device).expand(into.shape).contiguous()
    found = torch.searchsorted(is_taken.cumsum(2), places)
    into.copy_(found.where(found < len(keys), -1))
