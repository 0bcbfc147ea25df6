"""Packed sequences on an accelerator, where reading a length would be a sync.

Every sequence's queries are gathered into slots of equal height, which form a dense batch. Each step
gathers the next keys that each slot sees. All shapes follow from bounds that the host knows.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...adapters.modifiers import slopes_by_sequence
from ...call import Call, Grads, Saved
from ...mask import row_keys
from ...modifiers import Modifiers
from . import tiled
from .tiled import Settings


class _Slots:
    def __init__(self, call: Call) -> None:
        q, k, _ = call.operands
        band, seqs, _ = call.mask
        assert seqs is not None
        self.seqs, self.q_rows, self.kv_rows = seqs, q.shape[1], k.shape[1]
        starts, packing = self.seqs.q_start.long(), self.seqs.packing
        count = len(starts) - 1
        height = min(max(self.q_rows // count, 1), 256)
        slot = torch.arange(self.q_rows if height == 1 else self.q_rows // height + count, device=q.device)

        used = (starts.diff() + height - 1) // height
        ends = used.cumsum(0)
        self.sequence = torch.searchsorted(ends, slot, right=True).clamp_max(count - 1)
        first_row = starts[self.sequence] + (slot - (ends - used)[self.sequence]) * height
        rows = first_row[:, None] + torch.arange(height, device=q.device)
        self.real = rows < starts[self.sequence + 1, None].clamp_max(self.q_rows)
        self.rows = rows.masked_fill(~self.real, 0)
        keys = row_keys(self.seqs, band, self.rows)
        self.first, self.end = keys.first, keys.end.masked_fill(~self.real, 0)

        self.modifiers, self.slopes = call.modifiers, None
        if call.modifiers.slopes is not None:
            self.slopes = slopes_by_sequence(call.modifiers.slopes, count, tiled.work_dtype(q))[
                self.sequence, :, None, None
            ]
            self.diagonal = keys.position + (self.seqs.key_spans()[1] - starts.diff())[keys.sequence]

        self.most_keys = packing.max_kv_len
        if band.left is not None and band.right is not None:
            self.most_keys = min(self.most_keys, band.left + band.right + height)
        per_key = len(slot) * max(q.shape[2] * height, k.shape[2] * k.shape[3])
        self.width = max(tiled.scores_per_tile(q.device) // per_key, min(height, 64))

    def take(self, x: Tensor) -> Tensor:
        return x[0, self.rows]

    def take_lse(self, x: Tensor, absent: float) -> Tensor:
        return self.take(x.transpose(1, 2)).masked_fill(~self.real[..., None], absent).transpose(1, 2)

    def put(self, x: Tensor, absent: float) -> Tensor:
        """The inverse of `take`. Rows that only fill a slot go to a spare row, which is cut off."""
        whole = x.new_full((self.q_rows + 1, *x.shape[2:]), absent)
        whole[self.rows.masked_fill(~self.real, self.q_rows)] = x
        return whole[None, :-1]

    def steps(self) -> Iterator[tuple[int, Tensor, Tensor, Modifiers]]:
        """Yields each step's number, the rows of K for each slot, which of them each query sees, and that as a bias."""
        seqs, start = self.seqs, self.seqs.key_spans()[0].long()[self.sequence, None]
        for done in range(0, self.most_keys, self.width):
            key = self.first[:, :1] + torch.arange(done, min(done + self.width, self.most_keys), device=start.device)
            visible = (key[:, None] >= self.first[..., None]) & (key[:, None] < self.end[..., None])
            row = start + key
            if seqs.page_table is not None:
                size = seqs.packing.page_size
                page = seqs.page_table[self.sequence[:, None], (row // size).clamp(0, seqs.page_table.shape[1] - 1)]
                row = page.long() * size + row % size
            bias = visible[:, None]
            if self.slopes is not None:
                bias = torch.where(
                    bias, -self.slopes * (key[:, None] - self.diagonal[..., None]).abs()[:, None], -torch.inf
                )
            yield (
                done,
                row.clamp(0, self.kv_rows - 1),
                visible,
                self.modifiers.replacing(bias=bias, slopes=None, sinks=None),
            )


def forward(call: Call, settings: Settings) -> tuple[Tensor, Tensor]:
    q, k, v = call.operands
    slots = _Slots(call)
    queries = slots.take(q).to(tiled.work_dtype(q))
    out = queries.new_zeros(*queries.shape[:3], v.shape[3])
    lse = queries.new_full((*queries.shape[:3], 1), -torch.inf)
    for step, rows, _, modifiers in slots.steps():
        part, part_lse = tiled.forward(Call(queries, k[0, rows], v[0, rows], modifiers=modifiers), settings.fork(step))
        part_lse = part_lse.transpose(1, 2).unsqueeze(-1)
        share = torch.sigmoid(part_lse - lse).masked_fill_(part_lse == -torch.inf, 0)
        out, lse = out.mul_(1 - share).addcmul_(part, share), torch.logaddexp(lse, part_lse)
    return slots.put(out, 0), slots.put(lse.squeeze(-1), -torch.inf).transpose(1, 2)


def backward(saved: Saved, settings: Settings) -> Grads:
    call = saved.call
    q, k, v = call.operands
    slots, dtype = _Slots(call), tiled.work_dtype(q)
    queries, out, d_out = (slots.take(x).to(dtype) for x in (q, saved.out, saved.d_out))
    lse, d_lse = slots.take_lse(saved.lse, -torch.inf), None if saved.d_lse is None else slots.take_lse(saved.d_lse, 0)
    heads = q.shape[2] if settings.gradient_per_head else k.shape[2]
    dq = torch.zeros_like(queries)
    dk, dv = (x.new_zeros(x.shape[1], heads, x.shape[3], dtype=dtype) for x in (k, v))
    for step, rows, visible, modifiers in slots.steps():
        grads = tiled.backward(
            Saved(Call(queries, k[0, rows], v[0, rows], modifiers=modifiers), out, lse, d_out, d_lse),
            settings.fork(step),
        )
        dq += grads.q
        unseen = ~visible.any(1).view(*rows.shape, 1, 1)
        for total, part in ((dk, grads.k), (dv, grads.v)):
            total.index_add_(0, rows.flatten(), part.masked_fill_(unseen, 0).flatten(0, 1))
    return Grads(slots.put(dq, 0), dk[None], dv[None])
