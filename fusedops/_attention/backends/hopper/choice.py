"""Picks the kernel of a forward pass.

The ragged kernel takes any batch, and plans its work on the device. Two others are faster where the host can tell that
all jobs are alike: the forward kernel on many queries, and the decoding kernel on steps alone.
"""

from __future__ import annotations

import math

import torch

from ...._runtime.arithmetic import power_of_two
from ...functions.records import TILE
from ...mask import MOST_DECODED_QUERIES
from ...plans.buckets import bucket_bounds
from ...problem import Problem
from . import decode, halves, tuning
from .forward import fp8
from .jobs import memory_clocks

FORWARD, DECODING, RAGGED = "forward", "decoding", "ragged"
_JOB_ROWS = 128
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


class _Estimates:
    """The clocks that each kernel would take, if all sequences had the mean lengths and one had the longest."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._sequences = problem.sequences or problem.batch
        self._queries = problem.batch * problem.q_len / self._sequences
        keys = min(problem.batch * problem.kv_len / self._sequences, problem.max_kv_len)
        left, right, _ = problem.band
        seen = keys if right is None else keys - min(self._queries, keys) / 2
        self._seen_keys = seen if left is None else min(seen, left + (right or 0))
        self._most_keys = (
            problem.max_kv_len if left is None else min(problem.max_kv_len, left + (right or 0) + _JOB_ROWS)
        )
        self._columns = max(problem.head_dim + problem.value_dim, tuning.LEAST_COLUMNS_COUNTED)
        read_keys = min(keys, self._seen_keys + self._queries)
        self._keys_per_processor = self._sequences * problem.kv_heads * read_keys / problem.device.multiprocessors
        key_bytes = 2 * (problem.head_dim + problem.value_dim)
        self._memory = memory_clocks(problem.device, self._keys_per_processor * key_bytes)

    def _key_clocks(self, blocks: float) -> float:
        """A job with so many blocks of 64 rows takes this long on a key."""
        return self._columns * max(blocks * tuning.CLOCKS_PER_COLUMN, tuning.LEAST_CLOCKS_PER_COLUMN[False])

    def _shared_evenly(self, heads: int, job_clocks: float) -> float:
        """The rows of each of a sequence's `heads` form jobs of their own."""
        rows = max(self._queries * self._problem.heads / heads, 1)
        jobs = math.ceil(rows / _JOB_ROWS)
        job = (self._seen_keys + _JOB_ROWS / 2) * self._key_clocks(math.ceil(rows / 64) / jobs) + job_clocks
        return max(self._sequences * heads * jobs * job / self._problem.device.multiprocessors, self._memory)

    @property
    def forward(self) -> float:
        """Its jobs get smaller while that keeps more of the card busy."""
        problem = self._problem
        all_blocks = self._sequences * problem.heads * math.ceil(self._queries / 64)
        is_small = problem.max_q_len <= 64 or all_blocks <= problem.device.multiprocessors
        longest = self._most_keys * self._key_clocks(1 if is_small else _JOB_ROWS / 64)
        return max(self._shared_evenly(self._problem.heads, tuning.FORWARD_JOB_CLOCKS), longest)

    @property
    def ragged(self) -> float:
        return self._shared_evenly(self._problem.kv_heads, tuning.JOB_CLOCKS) + tuning.PLANNING_CLOCKS

    @property
    def decoding(self) -> float:
        problem = self._problem
        row_tiles = power_of_two(math.ceil(problem.max_q_len * problem.heads / problem.kv_heads / 16))
        arithmetic = self._keys_per_processor * self._columns * row_tiles * tuning.DECODING_CLOCKS_PER_COLUMN
        return (self._memory if row_tiles == 1 else max(arithmetic, self._memory)) + tuning.DECODING_CLOCKS


def _fastest(problem: Problem) -> str:
    estimates = _Estimates(problem)
    if decode.suits(problem):
        return DECODING if estimates.decoding <= estimates.ragged else RAGGED
    # The host does not know the lengths of a cache. A step on a long one could hide among the prompts.
    has_equal_queries = problem.sequences * problem.max_q_len <= _ROUNDING * problem.q_len
    if problem.table_width or (problem.uses_cache and not has_equal_queries):
        return RAGGED
    return FORWARD if estimates.forward <= estimates.ragged else RAGGED


def kernel_for(problem: Problem) -> str:
    problem = bucket_bounds(problem)
    if not _ragged_takes(problem):
        return FORWARD
    if problem.deterministic or (problem.has_fp8_keys and (problem.uses_cache or not fp8.takes(problem))):
        return RAGGED
    return _fastest(problem)
