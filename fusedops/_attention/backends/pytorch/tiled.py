"""Attention over a dense batch, one tile of scores at a time, in float32 or float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...call import Call, Grads, Saved
from .dropout import Dropout

ROUNDED_LSE = 2.0**12
"""From this LSE on, float32 keeps too little of the logarithm in `maximum + log(sum)`."""


class Settings(NamedTuple):
    scale: float
    dropout: Dropout | None = None
    bias_gradient: bool = False
    gradient_per_head: bool = False

    def fork(self, salt: int) -> Settings:
        return self if self.dropout is None else self._replace(dropout=self.dropout.fork(salt))


def work_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def scores_per_tile(device: torch.device) -> int:
    """A CPU wants a tile in its cache; an accelerator wants few launches."""
    return 1 << 20 if device.type == "cpu" else 1 << 25


def _cut(whole: range, step: int) -> Iterator[range]:
    return (whole[i : i + step] for i in range(0, len(whole), step))


def _rows(x: Tensor, dim: int, span: range) -> Tensor:
    return x.narrow(dim, span.start, len(span))


def _bias_tile(bias: Tensor, rows: range, keys: range) -> Tensor:
    bias = bias if bias.shape[2] == 1 else _rows(bias, 2, rows)
    return bias if bias.shape[3] == 1 else _rows(bias, 3, keys)


class _Tiles:
    """Queries are `[batch, heads, rows, dim]`. Those that share a key head multiply it as one matrix."""

    def __init__(self, call: Call, settings: Settings) -> None:
        self.q, self.k, self.v = q, k, _ = call.operands
        self.band = call.mask.band
        self.modifiers = call.modifiers
        self.settings = settings
        self.batch, self.q_len, self.heads, _ = q.shape
        self.kv_len, self.kv_heads, self.dtype = k.shape[1], k.shape[2], work_dtype(q)
        area = scores_per_tile(q.device) // (self.batch * self.heads)
        self.height = min(max(math.isqrt(area), 32), self.q_len)
        self.width = min(max(area // self.height, 32), 8192)

    def row_spans(self) -> Iterator[range]:
        return _cut(range(self.q_len), self.height)

    def take(self, x: Tensor, span: range) -> Tensor:
        return _rows(x, 1, span).transpose(1, 2).to(self.dtype).contiguous()

    def grouped(self, x: Tensor, heads: int) -> Tensor:
        return x.view(self.batch, heads, self.heads // heads * x.shape[2], x.shape[3])

    def times(self, x: Tensor, matrix: Tensor) -> Tensor:
        return (self.grouped(x, self.kv_heads) @ matrix).view(*x.shape[:3], matrix.shape[3])

    def _ahead(self, rows: range, keys: range, shift: int) -> Tensor:
        """How far each key lies past each row's diagonal."""
        corner, device = keys.start - rows.start - shift, self.q.device
        return torch.arange(corner, corner + len(keys), device=device) - torch.arange(len(rows), device=device)[:, None]

    def _outside_band(self, rows: range, keys: range) -> Tensor | None:
        band = self.band
        corner = keys.start - rows.start - band.shift(self.q_len, self.kv_len)
        left = math.inf if band.left is None else band.left
        right = math.inf if band.right is None else band.right
        if corner - len(rows) + 1 >= -left and corner + len(keys) - 1 <= right:
            return None
        return band.hides(self._ahead(rows, keys, band.shift(self.q_len, self.kv_len)))

    def scores(self, q: Tensor, rows: range) -> Iterator[tuple[range, Tensor, Tensor, Tensor | None, Tensor]]:
        """Yields each tile that the band reaches: its keys, K, V, softcap's tanh, and the scores, -inf if hidden."""
        for keys in _cut(self.band.keys(rows, self.q_len, self.kv_len), self.width):
            k, v, hidden, bias = self.take(self.k, keys), self.take(self.v, keys), self._outside_band(rows, keys), None
            if self.modifiers.bias is not None:
                bias = _bias_tile(self.modifiers.bias, rows, keys)
                barred = ~bias if bias.dtype == torch.bool else bias == -torch.inf
                hidden = barred if hidden is None else hidden | barred
                # A key that no row sees may hold NaN, which a weight of 0 would let through.
                unseen = hidden.all(2)
                unseen = unseen if unseen.shape[1] == 1 else unseen.unflatten(1, (self.kv_heads, -1)).all(2)
                k, v = k.masked_fill(unseen[..., None], 0), v.masked_fill(unseen[..., None], 0)
            s, capped = self.times(q, k.mT).mul_(self.settings.scale), None
            if self.modifiers.softcap:
                capped = s.div_(self.modifiers.softcap).tanh_()
                s = capped * self.modifiers.softcap
            if self.modifiers.slopes is not None:
                distance = self._ahead(rows, keys, self.kv_len - self.q_len).abs()
                s -= self.modifiers.slopes.to(self.dtype)[..., None, None] * distance
            if bias is not None and bias.dtype != torch.bool:
                s += bias
            yield keys, k, v, capped, s if hidden is None else s.masked_fill_(hidden, -torch.inf)

    def dropout(self, rows: range, keys: range) -> Tensor | None:
        dropout = self.settings.dropout
        return None if dropout is None else dropout.factors(self.batch, self.heads, rows, keys, self.dtype)


def forward(call: Call, settings: Settings) -> tuple[Tensor, Tensor]:
    q, _, v = call.operands
    tiles = _Tiles(call, settings)
    out = q.new_empty(*q.shape[:3], v.shape[3], dtype=tiles.dtype if q.element_size() == 1 else q.dtype)
    lse = q.new_empty(tiles.batch, tiles.heads, tiles.q_len, dtype=tiles.dtype)
    for rows in tiles.row_spans():
        queries = tiles.take(q, rows)
        top = queries.new_full((*queries.shape[:3], 1), -torch.inf)
        total, result = torch.zeros_like(top), queries.new_zeros(*queries.shape[:3], v.shape[3])
        for keys, _, values, _, s in tiles.scores(queries, rows):
            previous, top = top, torch.maximum(top, s.amax(-1, keepdim=True))
            base = top.masked_fill(top == -torch.inf, 0)
            weights, shrink = s.sub_(base).exp_(), (previous - base).exp_()
            total = torch.addcmul(weights.sum(-1, keepdim=True), total, shrink)
            if (factors := tiles.dropout(rows, keys)) is not None:
                weights *= factors
            result = tiles.times(weights, values).addcmul_(result, shrink)
        _rows(out, 1, rows).copy_(result.div_(total).masked_fill_(total == 0, 0).transpose(1, 2))
        _rows(lse, 2, rows).copy_((top + total.log()).squeeze(-1))
    return out, lse


def _lse_may_be_rounded(saved: Saved) -> bool:
    if saved.lse.device.type == "cpu":
        return bool(saved.lse.nan_to_num(0, 0, 0).abs().max() >= ROUNDED_LSE)
    return saved.call.modifiers.bias is not None and saved.call.modifiers.bias.dtype != torch.bool


def backward(saved: Saved, settings: Settings) -> Grads:
    """dk and dv come back in the working dtype."""
    call, bias = saved.call, saved.call.modifiers.bias
    q, k, v = call.operands
    tiles = _Tiles(call, settings)
    grad_heads = tiles.heads if settings.gradient_per_head else tiles.kv_heads
    dq = q.new_empty(q.shape)
    dk, dv = (x.new_zeros(*x.shape[:2], grad_heads, x.shape[3], dtype=tiles.dtype) for x in (k, v))
    d_bias = None
    if settings.bias_gradient and bias is not None:
        d_bias = bias.new_zeros(bias.shape, dtype=tiles.dtype if 1 in bias.shape[2:] else None)
    renormalize = _lse_may_be_rounded(saved)

    for rows in tiles.row_spans():
        lse = _rows(saved.lse, 2, rows).unsqueeze(-1)
        empty = lse.isinf()
        lse = lse.masked_fill(empty, torch.inf)
        queries, d_out = (tiles.take(x, rows).masked_fill(empty, 0) for x in (q, saved.d_out))
        delta = (d_out * tiles.take(saved.out, rows)).sum(-1, keepdim=True)
        if saved.d_lse is not None:
            delta -= _rows(saved.d_lse, 2, rows).unsqueeze(-1)
        delta.masked_fill_(empty, 0)
        if renormalize:
            # A row of finfo.min has an LSE that lost log(sum), so its weights would add up to the
            # number of keys. A sum too small to come from rounding is right, under a merged LSE.
            weight_sum = sum(
                (s.sub_(lse).exp_().sum(-1, keepdim=True) for *_, s in tiles.scores(queries, rows)),
                torch.zeros_like(lse),
            )
            from_rounding = (lse.abs() >= ROUNDED_LSE) & (weight_sum.log() > -lse.abs() * torch.finfo(lse.dtype).eps)
            weight_sum = weight_sum.where(from_rounding, 1)
            d_out, delta = d_out / weight_sum, delta / weight_sum

        d_queries = torch.zeros_like(queries)
        for keys, key_tile, values, capped, s in tiles.scores(queries, rows):
            weights, d_weights = s.sub_(lse).exp_(), tiles.times(d_out, values.mT)
            kept = weights
            if (factors := tiles.dropout(rows, keys)) is not None:
                d_weights *= factors
                kept = factors.mul_(weights)
            d_scores = d_weights.sub_(delta).mul_(weights)
            if d_bias is not None:
                part = _bias_tile(d_bias, rows, keys)
                part += d_scores.sum_to_size(part.shape)
            if capped is not None:
                d_scores *= 1 - capped.square_()
            d_queries += tiles.times(d_scores, key_tile)
            for total, left, right in ((dv, kept, d_out), (dk, d_scores, queries)):
                _rows(total, 1, keys).add_(
                    (tiles.grouped(left, grad_heads).mT @ tiles.grouped(right, grad_heads)).transpose(1, 2)
                )
        _rows(dq, 1, rows).copy_(d_queries.mul_(settings.scale).transpose(1, 2))
    return Grads(dq, dk.mul_(settings.scale), dv, None if d_bias is None or bias is None else d_bias.to(bias.dtype))
