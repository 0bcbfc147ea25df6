"""Packed sequences on a CPU, where lengths can be read: each run of equal ones is a dense batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...call import Call, Grads, Saved
from ...mask import Mask, Sequences
from . import dense, tiled
from .tiled import Settings


@dataclass
class _Run:
    q_start: int
    q_len: int
    kv_start: int
    kv_len: int
    sequences: list[int]
    paged_rows: Tensor | None = None

    @property
    def count(self) -> int:
        return len(self.sequences)

    def call(self, whole: Call) -> Call:
        modifiers, slopes = whole.modifiers, whole.modifiers.slopes
        if slopes is not None and slopes.ndim == 2 and len(slopes) > 1:
            modifiers = modifiers.replacing(slopes=slopes[self.sequences])
        return Call(self.queries(whole.q), self.keys(whole.k), self.keys(whole.v), Mask(whole.mask.band), modifiers)

    def queries(self, x: Tensor) -> Tensor:
        return x[0].narrow(0, self.q_start, self.count * self.q_len).unflatten(0, (self.count, self.q_len))

    def lse(self, x: Tensor) -> Tensor:
        return self.queries(x.transpose(1, 2)).transpose(1, 2)

    def keys(self, x: Tensor) -> Tensor:
        if self.paged_rows is not None:
            return x[:, self.paged_rows]
        return x[0].narrow(0, self.kv_start, self.count * self.kv_len).unflatten(0, (self.count, self.kv_len))

    def add_to_keys(self, total: Tensor, part: Tensor) -> None:
        if self.paged_rows is None:
            self.keys(total).add_(part)
        else:
            total.index_add_(1, self.paged_rows, part.to(total.dtype))


def _paged_rows(seqs: Sequences, sequence: int, start: int, length: int, kv_rows: int) -> Tensor:
    """A page that no query sees may have any number, so the rows are clipped to K."""
    assert seqs.page_table is not None
    positions, size = torch.arange(start, start + length, device="cpu"), seqs.packing.page_size
    rows = seqs.page_table[sequence].long()[positions // size] * size + positions % size
    return rows.clamp(0, kv_rows - 1)


def _runs(seqs: Sequences, kv_rows: int) -> Iterator[_Run]:
    q_starts, (kv_starts, kv_lens) = seqs.q_start.tolist(), (x.tolist() for x in seqs.key_spans())
    run = None
    for b, (kv_start, kv_len) in enumerate(zip(kv_starts, kv_lens, strict=True)):
        q_start, q_len = q_starts[b], q_starts[b + 1] - q_starts[b]
        if not (q_len and kv_len):
            continue
        if seqs.page_table is not None:
            yield _Run(q_start, q_len, 0, kv_len, [b], _paged_rows(seqs, b, kv_start, kv_len, kv_rows))
        elif run and (q_start, q_len, kv_start, kv_len) == (
            run.q_start + run.count * run.q_len,
            run.q_len,
            run.kv_start + run.count * run.kv_len,
            run.kv_len,
        ):
            run.sequences.append(b)
        else:
            if run:
                yield run
            run = _Run(q_start, q_len, kv_start, kv_len, [b])
    if run:
        yield run


def forward(call: Call, settings: Settings) -> tuple[Tensor, Tensor]:
    q, k, v = call.operands
    assert call.mask.seqs is not None
    out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=torch.float32 if q.element_size() == 1 else q.dtype)
    lse = q.new_full((1, q.shape[2], q.shape[1]), -torch.inf, dtype=tiled.work_dtype(q))
    for run in _runs(call.mask.seqs, k.shape[1]):
        part, part_lse = dense.forward(run.call(call), settings.fork(run.q_start))
        run.queries(out).copy_(part)
        run.lse(lse).copy_(part_lse)
    return out, lse


def backward(saved: Saved, settings: Settings) -> Grads:
    call = saved.call
    q, k, v = call.operands
    assert call.mask.seqs is not None
    heads = q.shape[2] if settings.gradient_per_head else k.shape[2]
    dq = q.new_zeros(q.shape)
    dk, dv = (x.new_zeros(1, x.shape[1], heads, x.shape[3], dtype=tiled.work_dtype(q)) for x in (k, v))
    for run in _runs(call.mask.seqs, k.shape[1]):
        d_lse = None if saved.d_lse is None else run.lse(saved.d_lse)
        part = Saved(run.call(call), run.queries(saved.out), run.lse(saved.lse), run.queries(saved.d_out), d_lse)
        grads = dense.backward(part, settings.fork(run.q_start))
        run.queries(dq).copy_(grads.q)
        run.add_to_keys(dk, grads.k)
        run.add_to_keys(dv, grads.v)
    return Grads(dq, dk, dv)
