"""Launches the kernels of `kernels/flex.py`. Importing this imports Triton."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...._runtime.arithmetic import ceil_div
from ...._runtime.triton_launch import launch, opaque
from ...adapters import compact
from ...call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...functions.blocks import grid_of, lists_of
from ...functions.lowering import Program
from ...functions.records import EMPTY_BLOCK, FULL_BLOCK, Blocks, Functions
from ...problem import Problem
from . import arguments, function_source
from .kernels import flex, records
from .tiles import Tile, tiles_for


def _operand(x: Tensor) -> records.Operand:
    return records.Operand(x, arguments.in_chunks(x.stride(), x.dtype))


def _walk(grid: Tensor | None, blocks: Blocks | None, over_keys: bool) -> flex.Walk | None:
    if grid is None or blocks is None:
        return None
    grid = grid.mT if over_keys else grid
    batch, heads, rows, width = grid.shape
    full, listed = grid == FULL_BLOCK, grid != EMPTY_BLOCK
    order = lists_of(full.to(torch.uint8) + listed).columns
    steps = (heads * rows * (batch > 1), rows * (heads > 1))
    sizes = [min(size, 1 << 28) for size in (blocks.q_size, blocks.kv_size)]
    full, listed = (x.sum(-1, dtype=torch.int32).contiguous() for x in (full, listed))
    return flex.Walk(full, listed, order, *opaque((*steps, width, *(sizes[::-1] if over_keys else sizes))))


class _Launcher:
    """Captured values may change Triton's choice of kernel, so every launch searches for it."""

    def __init__(self, problem: Problem, call: Call, backward: bool) -> None:
        functions, tiles = call.modifiers.functions, tiles_for(problem)
        assert functions is not None and tiles is not None
        self.tiles = tiles
        self._problem, self._call, self._blocks = problem, call, functions.blocks
        self._grid = functions.blocks and grid_of(functions.blocks, problem.q_len, problem.kv_len, call.q.device)
        self._captured, self._constants = self._sources(functions, backward)

    def _sources(self, functions: Functions, backward: bool) -> tuple[tuple[Any, Any], dict[str, Any]]:
        score_program, mask_program = functions.signature.score, functions.signature.mask
        score = function_source.of_score(score_program, backward)
        mask = function_source.of_mask(mask_program)
        constants = {
            "SCORE": score.function,
            "MASK": mask.function,
            "DIM": self._problem.head_dim,
            "VALUE_DIM": self._problem.value_dim,
            "PRECISION": arguments.precision(self._problem),
            "debug": isinstance(mask_program, Program) and mask_program.in_range is not None,
            "enable_fp_fusion": not (score.has_steps or mask.has_steps),
        }
        if backward:
            constants["DIFFERENTIATE"] = score.derivative
        return (score.arguments(functions.score), mask.arguments(functions.mask)), constants

    def __call__(self, kernel: Any, tile: Tile, *tensors: Any, together: int = 0) -> None:
        """With `together`, the pass is over keys."""
        problem, blocks = self._problem, self._blocks
        if blocks is not None:
            tile = tile._replace(rows=math.gcd(tile.rows, blocks.q_size), keys=math.gcd(tile.keys, blocks.kv_size))
        tiles = ceil_div(problem.kv_len, tile.keys) if together else ceil_div(problem.q_len, tile.rows)
        group = problem.heads // problem.kv_heads
        sizes = flex.FlexSizes(*opaque((problem.heads, group, problem.q_len, problem.kv_len, tiles)))
        numbers = (
            _walk(self._grid, blocks, together > 0),
            sizes,
            *opaque([together] if together else []),
            problem.scale,
        )
        programs = tiles * problem.batch * problem.heads // max(together, 1)
        operands = map(_operand, self._call.operands)
        launch(
            kernel,
            programs,
            self._call.q,
            *operands,
            *tensors,
            *numbers,
            *self._captured,
            **self._constants,
            **tile.constants(),
        )


def plan_forward(problem: Problem) -> Kernel[Forward]:
    def run(call: Call) -> Outputs:
        start, q = _Launcher(problem, call, backward=False), call.q
        out = q.new_empty_strided((*q.shape[:3], problem.value_dim), problem.out_strides)
        lse = q.new_empty(problem.batch, problem.heads, problem.q_len, dtype=torch.float32)
        stats = lse.new_empty(2, *lse.shape) if problem.functions and problem.functions.score else None
        start(flex.flex_forward, start.tiles.forward, _operand(out), lse, *((None, None) if stats is None else stats))
        return Outputs(out, lse, None, stats)

    return Kernel(run)


def plan_backward(problem: Problem) -> Kernel[Backward]:
    heads = problem.heads if problem.gradient_per_head else problem.kv_heads

    def run(saved: Saved) -> Grads:
        start, (q, k, v) = _Launcher(problem, saved.call, backward=True), saved.call.operands
        d_out = saved.d_out.new_empty(saved.d_out.shape).copy_(saved.d_out)
        deltas = (d_out.float() * saved.out).sum(-1).transpose(1, 2)
        deltas = (deltas if saved.d_lse is None else deltas - saved.d_lse).contiguous()
        stats = saved.softmax_stats
        row_maxima, log_row_sums = (compact(saved.lse), None) if stats is None else compact(stats)
        rows = flex.Rows(row_maxima, log_row_sums, deltas)
        dq = q.new_empty(q.shape)
        dk, dv = (x.new_empty(*x.shape[:2], heads, x.shape[3]) for x in (k, v))
        # The pass over queries adds to the captured gradients, so it runs only once the other is known to compile.
        start(flex.flex_dkv, start.tiles.dkv, *map(_operand, (d_out, dk, dv)), rows, together=problem.heads // heads)
        start(flex.flex_dq, start.tiles.dq, *map(_operand, (d_out, dq)), rows)
        return Grads(dq, dk, dv)

    return Kernel(run)
