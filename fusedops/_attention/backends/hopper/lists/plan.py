"""Plans attention over lists on the kernels that serve other calls.

As bits, the lists go to the dense kernels, which test them on their way over the band or take them as a tile mask. For
gathering, each query becomes a sequence of its own, whose pages of one key are its list, and the ragged or the latent
kernel takes those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....._runtime.arithmetic import ceil_div
from .... import adapters
from ....call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ....mask import FULL, NO_MASK, PAGED, KeyLists, Mask, Packing, Sequences
from ....problem import Problem
from ....strides import Operand
from .. import jobs, latent, tuning
from ..backward import in_blocks, workspace
from ..backward import plan as backward
from ..block_mask import tile_mask
from ..forward import plan as forward
from ..operands import NO_BOUND
from ..ragged import plan as ragged
from . import choice
from .resolve import Resolver


class _EachKeyHead(adapters.Adapter):
    """Runs a kernel that takes one list for all heads once for each key head."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        assert problem.lists is not None
        self._group = problem.heads // problem.kv_heads
        if problem.lists.heads > 1:
            lists = problem.lists._replace(heads=1)
            self.inner = problem._replace(heads=self._group, kv_heads=1, lists=lists, shared_gradients=False)

    def _parts(self, call: Call) -> Iterator[tuple[slice, Call]]:
        lists, sinks = call.mask.lists, call.modifiers.sinks
        assert lists is not None
        for kv_head in range(self.problem.kv_heads):
            heads = slice(kv_head * self._group, (kv_head + 1) * self._group)
            k, v, indices = (x.narrow(2, kv_head, 1) for x in (call.k, call.v, lists.indices))
            modifiers = call.modifiers if sinks is None else call.modifiers.replacing(sinks=sinks[heads])
            mask = call.mask._replace(lists=lists._replace(indices=indices))
            yield heads, Call(call.q[:, :, heads], k, v, mask, modifiers)

    def forward(self, kernel: Forward) -> Forward:
        def run(call: Call) -> Outputs:
            outs, lses, *_ = zip(*(kernel(part) for _, part in self._parts(call)), strict=True)
            return Outputs(torch.cat(outs, 2), torch.cat(lses, 1) if self.problem.needs_lse else None)

        return run

    def backward(self, kernel: Backward) -> Backward:
        def run(saved: Saved) -> Grads:
            parts = []
            for heads, call in self._parts(saved.call):
                d_lse = None if saved.d_lse is None else saved.d_lse[:, heads].contiguous()
                lse = saved.lse[:, heads].contiguous()
                parts.append(kernel(Saved(call, saved.out[:, :, heads], lse, saved.d_out[:, :, heads], d_lse)))
            dq, dk, dv, _, d_sinks, _ = zip(*parts, strict=True)
            sinks = torch.cat(d_sinks) if self.problem.modifiers.sinks else None
            return Grads(torch.cat(dq, 2), torch.cat(dk, 2), torch.cat(dv, 2), None, sinks)

        return run


def _fit_bits_in_memory(problem: Problem) -> adapters.Adapter:
    assert problem.lists is not None
    return adapters.Adapter(problem) if choice.bits_fit(problem, problem.lists.heads) else _EachKeyHead(problem)


class _AsTileMask(adapters.Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._shape = choice.bits_shape(problem)
        self._resolve = Resolver(problem, 2 * self._shape[3])
        dense = problem._replace(lists=None, packing=None, sequences=0)
        self.inner = tile_mask.with_bits(dense, self._shape, fills_band=problem.packing is None)

    def inputs(self, call: Call) -> Call:
        bits = call.q.new_empty(self._shape, dtype=torch.int64)
        self._resolve(call.mask, range(math.prod(self._shape[:3])), bits)
        return call._replace(mask=NO_MASK).with_functions(tile_mask.from_bits(bits))


class _AsRowBits(adapters.Adapter):
    """Puts the words of `csrc/fmha/lists/row_bits.cuh` in the place of the indices."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        assert problem.lists is not None
        self._shape = _, heads, rows, pitch = choice.row_bits_shape(problem)
        self._resolve = Resolver(problem, pitch, as_row_bits=True)
        strides = (heads * rows * pitch, pitch, rows * pitch if heads > 1 else 0)
        self.inner = problem._replace(lists=problem.lists._replace(bit_strides=strides))

    def inputs(self, call: Call) -> Call:
        bits = call.q.new_empty(self._shape, dtype=torch.int32)
        self._resolve(call.mask, range(math.prod(self._shape[:3])), bits)
        return call._replace(mask=call.mask._replace(lists=KeyLists(bits.transpose(1, 2))))


def _entry_rows(problem: Problem) -> int | None:
    """How many rows lie between the entries of K and of V, if one number says so."""
    if problem.batch == 1:
        return 0
    _, (k_strides, _), (v_strides, _) = problem.operands
    rows = k_strides[0] // max(k_strides[1], 1)
    is_even = all(entry == rows * row for entry, row, *_ in (k_strides, v_strides))
    return rows if is_even and problem.batch * rows < NO_BOUND else None


class _AlignEntries(adapters.Align):
    """Also copies keys whose batch entries cannot be named by their rows."""

    def fits(self, operand: Operand, shape: tuple[int, ...]) -> bool:
        is_aligned = super().fits
        if operand is self.problem.operands[0]:
            return is_aligned(operand, shape)
        return all(is_aligned(x, shape) for x in self.problem.operands[1:]) and _entry_rows(self.problem) is not None


def _plan_gathering(problem: Problem) -> Kernel[Forward]:
    entry_rows = _entry_rows(problem)
    assert problem.lists is not None and entry_rows is not None
    all_queries, kv_rows = problem.batch * problem.q_len, (problem.batch - 1) * entry_rows + problem.kv_len
    width = max(min(problem.lists.keys, problem.max_kv_len), 1)
    at_once = ceil_div(all_queries, ceil_div(all_queries * width, tuning.MOST_TABLE_ROWS))
    spans = [range(first, min(first + at_once, all_queries)) for first in range(0, all_queries, at_once)]
    resolve = Resolver(problem, width, entry_rows)
    q_operand = problem.operands[0] if problem.batch == 1 else Operand.contiguous(problem.shapes[0])

    def paged(queries: int) -> Problem:
        packing = Packing(PAGED, queries, 0, 1, width, page_size=1)
        sizes = problem._replace(batch=1, q_len=queries, kv_len=kv_rows, sequences=queries, table_width=width)
        return sizes._replace(band=FULL, packing=packing, lists=None, operands=(q_operand, *problem.operands[1:]))

    plan: Any = latent.plan if problem.latent else ragged.plan
    listed = jobs.Listed(shares_keys=problem.max_q_len > 1)
    problems = {queries: paged(queries) for queries in set(map(len, spans))}
    kernels: dict[int, Any] = {queries: plan(each, listed=listed).run for queries, each in problems.items()}

    def as_one_entry(x: Tensor) -> Tensor:
        return x.as_strided((1, kv_rows, *x.shape[2:]), x.stride())

    def run(call: Call) -> Outputs:
        q = call.q if problem.batch == 1 else adapters.compact(call.q).view(1, all_queries, *call.q.shape[2:])
        k, v = as_one_entry(call.k), as_one_entry(call.v)
        out = q.new_empty(problem.batch, problem.q_len, problem.heads, problem.value_dim)
        starts = torch.arange(at_once + 1, dtype=torch.int32, device=q.device)
        table, lengths = starts.new_empty(at_once, width), starts.new_empty(at_once)
        lses = []
        for span in spans:
            resolve(call.mask, span, table, lengths)
            packing = problems[len(span)].packing
            assert packing is not None
            mask = Mask(FULL, Sequences(packing, starts, starts, lengths, table))
            part = Call(q.narrow(1, span.start, len(span)), k, v, mask, call.modifiers)
            lses.append(kernels[len(span)](part, out.flatten(0, 1)[None, span.start : span.stop]).lse)
        if not problem.needs_lse:
            return Outputs(out, None)
        lse = torch.cat(lses, 2).view(problem.heads, problem.batch, problem.q_len)
        return Outputs(out, lse.transpose(0, 1).contiguous())

    return Kernel(run)


def _plan_forward_with_bits(problem: Problem) -> Kernel[Forward]:
    step = _AsRowBits if choice.row_bits_are_possible(problem) else _AsTileMask
    return adapters.adapted_forward((step,), forward.plan, problem)


def _plan_backward_with_bits(problem: Problem) -> Kernel[Backward]:
    """Only the stored form tests row bits. Up to head size 128, a tile mask costs little."""
    if choice.row_bits_are_possible(problem) and max(problem.head_dim, problem.value_dim) > 128:
        if in_blocks.suit(problem):
            in_stored_blocks = functools.partial(in_blocks.plan, plan_block=backward.plan)
            return adapters.adapted_backward((_AsRowBits,), in_stored_blocks, problem)
        if workspace.for_stored_scores(problem) is not None:
            return adapters.adapted_backward((_AsRowBits,), backward.plan, problem)
    return adapters.adapted_backward((_AsTileMask,), backward.plan, problem)


_BEFORE_BITS = (adapters.PadHeads, adapters.Align, _fit_bits_in_memory)


def plan_forward(problem: Problem) -> Kernel[Forward]:
    if choice.prefers_bits(problem, backward=False):
        return adapters.adapted_forward(_BEFORE_BITS, _plan_forward_with_bits, problem)
    return adapters.adapted_forward((adapters.PadHeads, _AlignEntries, _EachKeyHead), _plan_gathering, problem)


def plan_backward(problem: Problem) -> Kernel[Backward]:
    return adapters.adapted_backward(_BEFORE_BITS, _plan_backward_with_bits, problem)
