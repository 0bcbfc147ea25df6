"""A warm step whose kernels read only addresses. It makes no views, since each costs as much as half a launch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._runtime.dispatch import Fallback
from ..call import Call
from ..mask import Mask, Sequences
from ..plans.planning import Plan
from .arguments import NO_DESCALES, Attention, CacheCall, common_length
from .layout import in_layout
from .step import CacheStep, Prepared, Rotary

_INDEX_BYTES = 4


class _Address(int):
    """Stands for a tensor at this address."""

    data_ptr = int.__index__


def reads_indices_in_place(given: CacheCall, step: CacheStep) -> bool:
    """Whether the step has the caller's own indices, and what bounds its queries is part of the plan's key."""
    pairs = (
        (given.cache_batch_idx, step.slots),
        (given.cache_leftpad, step.left_padding),
        (given.page_table, step.page_table),
        (given.cu_seqlens_q, step.q_start),
        (given.cu_seqlens_k_new, step.new_start),
        (given.rotary_seqlens, step.positions),
    )
    has_own_lengths = isinstance(step.lengths, int) or step.lengths is given.cache_seqlens
    has_spaced_pages = step.page_table is not None and step.pitch != step.k_cache.shape[1]
    has_plain_bound = given.max_seqlen_q is None or type(given.max_seqlen_q) is int
    return all(x is own for x, own in pairs) and has_own_lengths and has_plain_bound and not has_spaced_pages


class DirectStep:
    """Serves the steps that have the signature of this one. It keeps no tensor."""

    def __init__(self, given: CacheCall, step: CacheStep, call: Call, attention: Plan, append: Fallback) -> None:
        assert call.mask.seqs is not None
        self._attention, self._append, self._packing = attention, append, call.mask.seqs.packing
        self._queries_advance, self._pitch = step.queries_advance, step.pitch
        self._needs_launch, self._needs_lse = not step.describes_itself, attention.problem.needs_lse
        self._out_shape = (*given.q.shape[:-1], attention.problem.value_dim)
        self._out_is_like_q = self._out_shape == given.q.shape and given.q.is_contiguous()

        # One buffer holds the rotated queries, and then the three arrays of `Prepared`.
        element_bytes = step.q.element_size()
        array_bytes = _INDEX_BYTES * (step.sequences + 1)
        self._q_start_at = 0 if step.rotary is None else step.q.numel() * element_bytes
        self._kv_start_at = self._q_start_at + array_bytes
        self._kv_len_at = self._kv_start_at + array_bytes
        self._elements = -(-(self._kv_len_at + array_bytes) // element_bytes)

    def is_ready(self) -> bool:
        if not self._attention.forward.takes_any_view:
            return False
        is_warm = getattr(self._append.run, "is_warm", None)  # only Triton's launch has that
        return not self._needs_launch or (is_warm is not None and is_warm())

    def _launch_append(self, given: CacheCall) -> tuple[Tensor, Prepared]:
        """The first result holds the second's memory."""
        q, k_cache, v_cache, k, v, cos, sin, interleaved, lengths, slots, left, table, _, q_start, new_start, _, at = (
            given
        )
        if not isinstance(lengths, Tensor):
            lengths = common_length(given, table)
        rotary = None if cos is None else Rotary(cos, sin, interleaved)
        buffer = q.new_empty(self._elements)
        start = buffer.data_ptr()
        arrays: tuple[Any, ...] = (
            _Address(start + self._q_start_at) if q_start is None else q_start,
            _Address(start + self._kv_start_at),
            _Address(start + self._kv_len_at),
        )
        prepared = Prepared(q if rotary is None else buffer, *arrays)
        indices = (lengths, slots, left, table, q_start, new_start)
        step = CacheStep(
            q, k_cache, v_cache, k, v, *indices, rotary, at, self._queries_advance, self._pitch, NO_DESCALES
        )
        self._append.run(step, prepared)
        return buffer, prepared

    def run(self, given: CacheCall, attention: Attention, out: Tensor | None) -> tuple[Tensor, Any]:
        if self._needs_launch:
            _buffer, (q, q_start, kv_start, kv_len) = self._launch_append(given)
        else:
            q, q_start, kv_start, kv_len = given.q, given.cu_seqlens_q, given.cu_seqlens_q, given.cache_seqlens
        seqs = Sequences(self._packing, q_start, kv_start, kv_len, given.page_table)
        call = Call(q, given.k_cache, given.v_cache, Mask(attention.band, seqs), attention.modifiers)
        if out is None and not self._needs_lse:  # the output then gets the caller's layout without a view
            result = torch.empty_like(given.q) if self._out_is_like_q else given.q.new_empty(*self._out_shape)
            return self._attention.forward.run(call, result)[0], None
        outputs = self._attention.forward.run(call) if out is None else self._attention.forward_into(out, call)
        return in_layout(given.q, outputs.out, outputs.lse, out)
