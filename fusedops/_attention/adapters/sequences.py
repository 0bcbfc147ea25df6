"""Adapters for packed sequences and caches."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._runtime.tracing import is_capturing
from ..call import Call, Grads, Saved
from ..mask import GAPPY, PACKED, Mask, Sequences
from ..problem import Problem
from .base import Adapter


class ZeroLeftoverRows(Adapter):
    """Zeroes the rows after the last packed sequence, for a kernel that leaves them unwritten.

    Even where the host knows of none, the replays of a CUDA graph may have them, since its lengths may shrink.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.packing is not None:
            self.inner = problem

    @staticmethod
    def _may_leave_rows(seqs: Sequences) -> bool:
        return not seqs.packing.filled or (seqs.q_start.is_cuda and is_capturing(seqs.q_start.get_device()))

    @staticmethod
    def _fill(x: Tensor, starts: Tensor, value: float, dim: int) -> Tensor:
        leftover = torch.arange(x.shape[dim], device=x.device) >= starts[-1]
        return x.masked_fill(leftover.view(-1, *[1] * (x.ndim - 1 - dim)), value)

    def outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> tuple[Tensor, Tensor | None]:
        seqs = call.mask.seqs
        if seqs is None or not self._may_leave_rows(seqs):
            return out, lse
        return self._fill(out, seqs.q_start, 0, 1), None if lse is None else self._fill(
            lse, seqs.q_start, -torch.inf, 2
        )

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        seqs = saved.call.mask.seqs
        if seqs is None or not self._may_leave_rows(seqs):
            return grads
        if seqs.packing.layout == PACKED:  # the gradients of a cache start as zeros
            dk, dv = (self._fill(x, seqs.kv_start, 0, 1) for x in (grads.k, grads.v))
            grads = grads._replace(k=dk, v=dv)
        return grads._replace(q=self._fill(grads.q, seqs.q_start, 0, 1))


class GatherPages(Adapter):
    """Copies each sequence's pages into one run of a gappy cache. For the forward pass."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.packing is not None and problem.table_width and self.applies():
            rows = problem.sequences * problem.max_kv_len
            packing = problem.packing._replace(layout=GAPPY, kv_rows=rows, page_size=0)
            gathered = problem._replace(kv_len=rows, packing=packing, table_width=0)
            _, k, v = gathered.with_contiguous_operands().operands
            self.inner = gathered._replace(operands=(problem.operands[0], k, v))

    def applies(self) -> bool:
        return True

    def inputs(self, call: Call) -> Call:
        seqs, inner = call.mask.seqs, self.inner
        assert seqs is not None and seqs.page_table is not None and inner is not None and inner.packing is not None
        page_size, capacity = seqs.packing.page_size, seqs.packing.max_kv_len
        pages = seqs.page_table[: seqs.size].flatten().clamp(0, call.k.shape[1] // page_size - 1)
        k, v = (x.unflatten(1, (-1, page_size)).index_select(1, pages).flatten(1, 2) for x in (call.k, call.v))
        starts, lengths = seqs.key_spans()
        lengths = lengths.minimum(capacity - starts)
        slots = torch.arange(0, inner.kv_len + 1, capacity, dtype=torch.int32, device=starts.device)
        starts = slots + torch.nn.functional.pad(starts, (0, 1))
        return call._replace(
            k=k, v=v, mask=Mask(call.mask.band, Sequences(inner.packing, seqs.q_start, starts, lengths))
        )
