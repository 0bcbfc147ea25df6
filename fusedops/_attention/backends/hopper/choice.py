"""Picks the kernel of a forward pass.

The ragged kernel takes any batch, and plans its work on the device. Two others are faster where the host can tell that
all jobs are alike: the forward kernel on many queries, and the decoding kernel on steps alone.
"""

from __future__ import annotations

import torch

from ...functions.records import TILE
from ...mask import MOST_DECODED_QUERIES
from ...plans.buckets import bucket_bounds
from ...problem import Problem
from . import decode, halves, tuning
from .estimates import Estimates, Tiling
from .forward import fp8
from .forward.tiles import cost_of, forward_tiles
from .ragged.tiles import ragged_tiles

FORWARD, DECODING, RAGGED = "forward", "decoding", "ragged"
_ROUNDING = 1.5
"""A length bucket raises the product of two sizes by up to this factor."""


def _ragged_takes(problem: Problem) -> bool:
    if problem.dropout or problem.dtype == torch.int8 or halves.are_needed(problem):
        return False
    if problem.has_fp8_keys and (not problem.has_fp8_keys_by_head or problem.head_dim % 16 or problem.value_dim % 16):
        return False
    if problem.bias is None and problem.functions is None:
        return True
    rows = problem.q_len * (problem.heads // problem.kv_heads)
    return problem.q_len <= MOST_DECODED_QUERIES or rows <= TILE


def reads_fp8(problem: Problem) -> bool:
    """Whether a kernel takes these FP8 keys as they are. Others are dequantised first."""
    return problem.has_fp8_keys and (_ragged_takes(problem) or (fp8.takes(problem) and not problem.uses_cache))


def _forward_takes(problem: Problem) -> bool:
    """The host does not know the lengths of a cache. A step on a long one could hide among the prompts."""
    has_equal_queries = problem.sequences * problem.max_q_len <= _ROUNDING * problem.q_len
    return not problem.table_width and (has_equal_queries or not problem.uses_cache)


def _fastest(problem: Problem) -> str:
    estimates, bias = Estimates(problem), problem.bias
    clocks = {RAGGED: estimates.ragged(ragged_tiles(problem).tiling)}
    if decode.suits(problem):
        clocks[DECODING] = estimates.decoding()
    if _forward_takes(problem):
        tiles = forward_tiles(problem)
        clocks[FORWARD] = estimates.forward(Tiling(tiles.groups, tiles.keys, cost_of(tiles), tiles.q_stages))
    if bias is not None:
        clocks[FORWARD] += tuning.MASK_CLOCKS + tuning.GUARDED_SHARE * estimates.memory
        clocks[RAGGED] += tuning.MASK_CLOCKS - (bias.dtype == torch.bool) * tuning.SKIPPED_SHARE * estimates.memory
    return min(clocks, key=clocks.__getitem__)


def kernel_for(problem: Problem) -> str:
    problem = bucket_bounds(problem)
    if not _ragged_takes(problem):
        return FORWARD
    if problem.deterministic or (problem.has_fp8_keys and (problem.uses_cache or not fp8.takes(problem))):
        return RAGGED
    return _fastest(problem)
