"""Score functions and block masks in plain operations, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._runtime.arithmetic import ceil_div
from ...._runtime.device_values import require
from ...._runtime.torch_private import without_autocast
from ...call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...functions import evaluation
from ...functions.blocks import classes, grid_of
from ...functions.records import EMPTY_BLOCK, FULL_BLOCK, PARTIAL_BLOCK, Blocks, Function, Functions, ScoreShape
from ...problem import Problem

_SCORES_AT_ONCE = {"cpu": 1 << 20}
_SCORES_AT_ONCE_ELSEWHERE = 1 << 25


class _Chunk(NamedTuple):
    rows: slice
    keys: slice | Tensor
    places: list[Tensor]
    seen: Tensor | None


def _seen(functions: Functions, classes: Tensor, places: list[Tensor]) -> Tensor:
    if functions.mask is None:
        return classes != EMPTY_BLOCK
    visible, in_range = evaluation.visible(functions.mask, places)
    if in_range is not None:
        require((in_range | (classes != PARTIAL_BLOCK)).all(), evaluation.OUT_OF_RANGE)
    return (classes == FULL_BLOCK) | ((classes == PARTIAL_BLOCK) & visible)


def _chunks(q: Tensor, k: Tensor, functions: Functions, may_read: bool, span: range | None = None) -> Iterator[_Chunk]:
    """Yields the chunks of the rows in `span`, or of all.

    Where reading the blocks costs no sync, a chunk leaves out its empty ones.
    """
    (batch, q_len, heads, _), kv_len, device, blocks = q.shape, k.shape[1], q.device, functions.blocks
    at_once = _SCORES_AT_ONCE.get(device.type, _SCORES_AT_ONCE_ELSEWHERE)
    step = max(at_once // max(batch * heads * kv_len, 1), 16)
    grid = None if blocks is None else grid_of(blocks, q_len, kv_len, device)
    start, stop = (0, q_len) if span is None else (span.start, span.stop)
    for first in range(start, max(stop, start + 1), step):
        rows = slice(first, min(first + step, stop))
        places = evaluation.positions((batch, heads, range(rows.start, rows.stop), kv_len), device)
        if blocks is None or grid is None:
            yield _Chunk(rows, slice(None), places, None)
            continue
        keys: slice | Tensor = slice(None)
        if may_read:
            own = grid[:, :, first // blocks.q_size : ceil_div(rows.stop, blocks.q_size)]
            keys = own.flatten(0, 2).any(0)[places[3].flatten() // blocks.kv_size].nonzero()[:, 0]
            places[3] = keys.view(1, 1, 1, -1)
        classes = grid[:, :, places[2][0, 0] // blocks.q_size, places[3][0, 0] // blocks.kv_size]
        yield _Chunk(rows, keys, places, _seen(functions, classes, places))


def _working_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Function | None, chunk: _Chunk, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the stats of the chunk's rows and keys. It can be differentiated any number of times."""
    (batch, rows, heads, head_dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    grouped_rows, seen = heads // max(kv_heads, 1) * rows, chunk.seen
    q = q.transpose(1, 2).reshape(batch, kv_heads, grouped_rows, head_dim)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if seen is not None:  # a key that no query sees may hold NaN
        by_someone = seen.any(2).expand(batch, heads, keys).unflatten(1, (kv_heads, heads // max(kv_heads, 1))).any(2)
        k, v = k.where(by_someone[..., None], 0), v.where(by_someone[..., None], 0)
    scores = (q @ k.mT).view(batch, heads, rows, keys) * scale
    if score_mod is not None and scores.numel():
        scores = evaluation.scores(score_mod, scores, chunk.places, seen)
    if seen is not None:
        scores = scores.where(seen, -torch.inf)

    row_max = scores.detach().amax(-1, keepdim=True) if keys else scores.new_full((batch, heads, rows, 1), -torch.inf)
    sees_nothing = row_max == -torch.inf
    row_max = row_max.masked_fill(sees_nothing, 0)
    weights = (scores - row_max).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(sees_nothing, 1)
    out = (weights / total).reshape(batch, kv_heads, grouped_rows, keys) @ v
    lse = (row_max + total.log()).masked_fill(sees_nothing, -torch.inf)
    stats = torch.stack([row_max, total.detach().log() / math.log(2)])
    return out.view(batch, heads, rows, value_dim).transpose(1, 2), lse[..., 0], stats[..., 0]


def attend(call: Call, scale: float, may_read: bool = False, span: range | None = None) -> tuple[Tensor, ...]:
    """The output, the LSE and the statistics of the rows in `span`, or of all.

    Autograd may follow this, and then keeps every score.
    """
    functions, dtype = call.modifiers.functions, _working_dtype(call.q)
    assert functions is not None
    q, k, v = (x.to(dtype) for x in call.operands)
    with without_autocast():
        results = [
            _attend(q[:, chunk.rows], k[:, chunk.keys], v[:, chunk.keys], functions.score, chunk, scale)
            for chunk in _chunks(q, k, functions, may_read, span)
        ]
    outs, lses, stats = zip(*results, strict=True)
    return torch.cat(outs, 1).to(call.q.dtype), torch.cat(lses, -1), torch.cat(stats, -1)


def plan_forward(problem: Problem) -> Kernel[Forward]:
    def run(call: Call) -> Outputs:
        with torch.no_grad():
            out, lse, stats = attend(call, problem.scale, call.q.is_cpu)
        has_score_function = problem.functions is not None and problem.functions.score is not None
        return Outputs(out, lse, None, stats if has_score_function else None)

    return Kernel(run)


def _chunk_gradients(
    operands: list[Tensor], score_mod: Function | None, chunk: _Chunk, scale: float, d_results: tuple[Tensor, Tensor]
) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k and v, and then of the learned tensors.

    `torch.func` works inside an operator, where autograd is off.
    """
    learned = () if score_mod is None else score_mod.program.learned

    def results(q: Tensor, k: Tensor, v: Tensor, *captured: Tensor) -> tuple[Tensor, Tensor]:
        function = None if score_mod is None else score_mod.with_learned(captured)
        return _attend(q, k, v, function, chunk, scale)[:2]

    captured = [] if score_mod is None else [score_mod.tensors[place] for place in learned]
    return torch.func.vjp(results, *operands, *captured)[1](d_results)  # type: ignore[no-any-return]


def plan_backward(problem: Problem) -> Kernel[Backward]:
    def run(saved: Saved) -> Grads:
        functions, dtype = saved.call.modifiers.functions, _working_dtype(saved.out)
        assert functions is not None
        q, k, v = (x.detach().to(dtype) for x in saved.call.operands)
        if problem.gradient_per_head:
            k, v = (x.repeat_interleave(problem.heads // problem.kv_heads, 2) for x in (k, v))
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        d_lse = torch.zeros_like(saved.lse) if saved.d_lse is None else saved.d_lse
        score_mod = functions.score and functions.score.widened()
        with without_autocast():
            for chunk in _chunks(q, k, functions, q.is_cpu):
                operands = [q[:, chunk.rows], k[:, chunk.keys], v[:, chunk.keys]]
                d_results = (saved.d_out[:, chunk.rows].to(dtype), d_lse[..., chunk.rows])
                own_q, own_k, own_v, *others = _chunk_gradients(operands, score_mod, chunk, problem.scale, d_results)
                dq[:, chunk.rows] = own_q
                dk[:, chunk.keys] += own_k
                dv[:, chunk.keys] += own_v
                for total, share in zip(() if score_mod is None else score_mod.gradients, others, strict=True):
                    total += share
        return Grads(dq.to(problem.dtype), dk.to(problem.dtype), dv.to(problem.dtype))

    return Kernel(run)


_CLASSIFIED_AT_ONCE = 1 << 23


def classify(grid: Tensor, function: Function, sizes: ScoreShape, blocks: Blocks) -> None:
    batch, heads, rows, columns = grid.shape
    _, _, q_len, kv_len = sizes
    q_size, kv_size = min(blocks.q_size, q_len), min(blocks.kv_size, kv_len)
    step = max(_CLASSIFIED_AT_ONCE // (batch * heads * kv_len * q_size), 1)
    for first in range(0, rows, step):
        count = min(step, rows - first)
        queries = range(first * q_size, min((first + count) * q_size, q_len))
        visible, in_range = evaluation.visible(
            function, evaluation.positions((batch, heads, queries, kv_len), grid.device)
        )
        if in_range is not None:
            require(in_range.all(), evaluation.OUT_OF_RANGE)
        padding = (0, columns * kv_size - kv_len, 0, count * q_size - len(queries))
        visible = F.pad(visible.expand(batch, heads, len(queries), kv_len), padding)
        visible = visible.reshape(batch, heads, count, q_size, columns, kv_size).view(torch.uint8)
        whole = (q_size, kv_size) == (blocks.q_size, blocks.kv_size)
        grid[:, :, first : first + count] = classes(visible.amax((3, 5)) > 0, (visible.amin((3, 5)) > 0) & whole)
