"""Cuts a long dense call into square blocks whose dS fits the workspace, so that each can take a stored form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ....._runtime.arithmetic import ceil_div, round_up
from ....call import Backward, Grads, Kernel, Saved
from ....mask import FULL, Band
from ....problem import Problem
from .. import halves, tuning
from ..modifiers import RowBits
from ..schedule import keys_ahead
from . import workspace
from .workspace import JOB_ROWS, DsLayout, HeadChunks


class _Block(NamedTuple):
    queries: slice
    keys: slice
    band: Band

    def problem(self, whole: Problem) -> Problem:
        q_len, kv_len = (span.stop - span.start for span in (self.queries, self.keys))
        return whole._replace(q_len=q_len, kv_len=kv_len, band=self.band, shared_gradients=False, trimmed=(0, 0))


def _cut(length: int, most: int) -> list[slice]:
    step = round_up(ceil_div(length, ceil_div(length, most)), JOB_ROWS) if length else 1
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _side(problem: Problem) -> int:
    heads = 1 if halves.are_needed(problem) else HeadChunks.single(problem).heads_per_unit
    return max(math.isqrt(tuning.MOST_BLOCK_SCORES // heads) // JOB_ROWS, 1) * JOB_ROWS


def _blocks(problem: Problem) -> Iterator[_Block]:
    side, ahead = _side(problem), keys_ahead(problem)
    for queries in _cut(problem.q_len, side):
        diagonal = min(queries.start + ahead, problem.kv_len)
        yield from (_Block(queries, keys, FULL) for keys in _cut(diagonal, side))
        if diagonal < problem.kv_len:
            yield _Block(queries, slice(diagonal, min(queries.stop + ahead, problem.kv_len)), Band(right=0))


def are_possible(problem: Problem) -> bool:
    """No modifier may depend on the positions, and the bits of lists can be cut only between their groups."""
    if problem.lists is not None and problem.band != FULL and keys_ahead(problem) % RowBits.GROUP_KEYS:
        return False
    is_dense = problem.packing is None and problem.band.left is None and keys_ahead(problem) >= 0
    return is_dense and not problem.dropout and problem.modifiers.has_only("softcap", "sinks")


def suit(problem: Problem) -> bool:
    if max(problem.head_dim, problem.value_dim) <= 128 or not are_possible(problem):
        return False
    if halves.are_needed(problem):
        return DsLayout.of(problem).head_bytes > tuning.MOST_WORKSPACE_BYTES
    if max(problem.q_len, problem.kv_len) <= _side(problem) or workspace.for_stored_scores(problem) is not None:
        return False
    *_, last = (block for block in _blocks(problem) if block.band == FULL or not block.keys.start)
    return workspace.for_stored_scores(last.problem(problem)) is not None


def plan(problem: Problem, plan_block: Callable[[Problem], Kernel[Backward]]) -> Kernel[Backward]:
    problems = [(block, block.problem(problem)) for block in _blocks(problem)]
    kernels = {own: plan_block(own).run for own in dict.fromkeys(own for _, own in problems)}
    heads = workspace.gradient_heads(problem)

    def run(saved: Saved) -> Grads:
        call, out, lse, d_out, d_lse, *_ = saved
        q, k, v = call.operands
        shapes = (q.shape, *((*x.shape[:2], heads, x.shape[3]) for x in (k, v)))
        dq, dk, dv = (q.new_zeros(shape, dtype=torch.float32) for shape in shapes)
        of_sinks = []
        for (rows, keys, _), own in problems:
            own_call = call.with_operands(q[:, rows], k[:, keys], v[:, keys])
            if (lists := call.mask.lists) is not None:
                bits = lists._replace(indices=lists.indices[:, rows, :, keys.start // 32 :])
                own_call = own_call._replace(mask=call.mask._replace(lists=bits))
            own_d_lse = None if d_lse is None else d_lse[..., rows]
            grads = kernels[own](Saved(own_call, out[:, rows], lse[..., rows], d_out[:, rows], own_d_lse))
            dq[:, rows] += grads.q
            dk[:, keys] += grads.k
            dv[:, keys] += grads.v
            if grads.sinks is not None and keys.start == 0:  # every block of these rows has the same
                of_sinks.append(grads.sinks)
        return Grads(
            dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), None, torch.stack(of_sinks).sum(0) if of_sinks else None
        )

    return Kernel(run)
