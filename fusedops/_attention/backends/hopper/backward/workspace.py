"""Bounds the backward pass's workspace: the float32 sums of dQ, or the dS buffer where the scores are stored.

A call that needs more takes its heads in chunks. A unit is one batch entry's head of dK and dV, with all its query
heads. `csrc/fmha/backward/stored.cuh` has a picture of the dS buffer.
"""

from __future__ import annotations

import ctypes as C
import math
from typing import NamedTuple

from ....._runtime.arithmetic import ceil_div, round_up
from ....._runtime.params import INT, fields
from ....mask import FULL
from ....problem import Problem
from .. import tuning
from .tiles import MOST_COLUMNS_TOGETHER

JOB_ROWS = 128
_BLOCK_KEYS = 64
_QUERY_BYTES = 2 * _BLOCK_KEYS
_MARGIN = 2 * JOB_ROWS
"""A block of keys is stored for all the tiles that its job visits, so it reaches this far beyond a window."""
_NEVER = 1 << 30


class DsLayout(C.Structure):
    """The layout of the dS buffer, counted in queries on one block of keys."""

    _fields_ = fields(per_head=INT, pitch=INT, whole_blocks=INT, most_queries=INT)

    @classmethod
    def of(cls, bounds: Problem) -> DsLayout:
        """The result serves every problem of the length bucket with these bounds."""
        queries, keys = (_in_whole_jobs(bounds, rows) for rows in (bounds.q_len, bounds.kv_len))
        last_block, pitch = keys // _BLOCK_KEYS - 1, round_up(bounds.max_q_len, JOB_ROWS)
        left, right, _ = bounds.band
        whole_blocks, most_queries = _NEVER, pitch
        if left is not None and right is not None and left + right + _MARGIN < pitch:
            pitch, most_queries = round_up(max(left + right, 0) + _MARGIN, 16), _NEVER
        elif right is not None and bounds.packing is None:
            ahead = right + bounds.band.shift(bounds.q_len, bounds.kv_len)
            whole_blocks = min(max(ceil_div(ahead + _MARGIN, _BLOCK_KEYS), 0), last_block)
            last_block = min(last_block, whole_blocks + queries // _BLOCK_KEYS)
        shortened = max(last_block - whole_blocks, 0)
        per_head = last_block * pitch - _BLOCK_KEYS * shortened * (shortened + 1) // 2 + queries
        return cls(min(per_head, _NEVER), pitch, whole_blocks, most_queries)

    @property
    def head_bytes(self) -> int:
        return int(self.per_head) * _QUERY_BYTES


def _in_whole_jobs(bounds: Problem, rows: int) -> int:
    """Each packed sequence starts a job of its own."""
    if bounds.packing is None:
        return round_up(rows, JOB_ROWS)
    return (rows // JOB_ROWS + bounds.sequences) * JOB_ROWS


def gradient_heads(problem: Problem) -> int:
    return problem.heads if problem.gradient_per_head else problem.kv_heads


class HeadChunks(NamedTuple):
    units: int
    """Each chunk has this many, but the last may have fewer."""
    all_units: int
    heads_per_unit: int

    @classmethod
    def single(cls, problem: Problem) -> HeadChunks:
        all_units = problem.batch * gradient_heads(problem)
        return cls(all_units, all_units, problem.heads // gradient_heads(problem))

    @property
    def how_many(self) -> int:
        return ceil_div(self.all_units, self.units)

    @property
    def heads(self) -> int:
        """The query heads of a chunk."""
        return self.units * self.heads_per_unit

    def one_of(self, problem: Problem) -> Problem:
        """Returns the problem that one chunk solves."""
        return problem._replace(batch=1, heads=self.heads, kv_heads=self.units, gradient_per_head=False)


def _typical_length(problem: Problem, rows: int, longest: int) -> float:
    """Returns the length of the sequence that an average row belongs to, if all but the longest are alike."""
    if problem.packing is None or rows <= longest:
        return longest
    return (longest**2 + (rows - longest) * min((rows - longest) / max(problem.sequences - 1, 1), longest)) / rows


def _pass_time(problem: Problem, heads: int, over_keys: bool) -> float:
    """Estimates the rows that the busiest multiprocessor streams."""
    fixed, streamed = (problem.kv_len, problem.q_len) if over_keys else (problem.q_len, problem.kv_len)
    longest = problem.max_q_len if over_keys else problem.max_kv_len
    waves = heads * (ceil_div(fixed, JOB_ROWS) + problem.sequences / 2) / problem.device.multiprocessors
    left, right, _ = problem.band
    if problem.band == FULL and problem.packing is None:
        return math.ceil(waves) * longest + tuning.LAUNCH_ROWS
    typical = _typical_length(problem, streamed, longest) / (1 if problem.band == FULL else 2)
    if left is not None and right is not None and left + right + JOB_ROWS < longest:
        longest = left + right + JOB_ROWS
        typical = min(2 * typical, longest)
    launches = 1 if problem.packing is None else 2
    return max(waves * typical, longest) + launches * tuning.LAUNCH_ROWS


def _time(problem: Problem, chunks: HeadChunks, over_keys: int, over_queries: int) -> float:
    """Estimates the time of so many products in the passes over keys, and in the one over queries."""

    def of_chunk(units: int) -> float:
        heads = units * chunks.heads_per_unit
        return over_keys * _pass_time(problem, heads, True) + over_queries * _pass_time(problem, heads, False)

    full, rest = divmod(chunks.all_units, chunks.units)
    return full * of_chunk(chunks.units) + (of_chunk(rest) if rest else 0)


def _fastest(problem: Problem, most: int, over_keys: int, over_queries: int) -> HeadChunks:
    """Chooses equal chunks, unless some of nearly `most` units leave fewer multiprocessors idle."""
    whole = HeadChunks.single(problem)
    most = min(most, whole.all_units)
    equal = ceil_div(whole.all_units, ceil_div(whole.all_units, most))
    candidates = (whole._replace(units=units) for units in (equal, *range(most, max(most - 8, 0), -1)))
    return min(candidates, key=lambda chunks: _time(problem, chunks, over_keys, over_queries))


def for_sums(problem: Problem) -> HeadChunks | None:
    """Returns None if all the sums of dQ fit."""
    whole = HeadChunks.single(problem)
    most = max(tuning.MOST_WORKSPACE_BYTES // max(4 * whole.heads_per_unit * problem.q_len * problem.head_dim, 1), 1)
    return None if most >= whole.all_units else _fastest(problem, most, 5, 0)


def for_stored_scores(problem: Problem) -> HeadChunks | None:
    """Returns None where computing the scores again is faster, because too few heads fit to fill the card."""
    if problem.uses_cache:
        return None
    whole = HeadChunks.single(problem)
    most = tuning.MOST_WORKSPACE_BYTES // max(whole.heads_per_unit * DsLayout.of(problem).head_bytes, 1)
    if not most:
        return None
    chunks = _fastest(problem, most, 4, 1)
    together = problem.head_dim + problem.value_dim <= MOST_COLUMNS_TOGETHER
    margin = tuning.STORED_MARGIN_OVER_7_PRODUCTS if together else tuning.STORED_MARGIN_OVER_8_PRODUCTS
    return chunks if _time(problem, chunks, 4, 1) < margin * _time(problem, whole, 5, 3) else None


def for_the_only_form(problem: Problem) -> HeadChunks:
    """For a call that must store its scores, and so takes one unit at a time even if that passes the bound."""
    unit_bytes = HeadChunks.single(problem).heads_per_unit * DsLayout.of(problem).head_bytes
    return _fastest(problem, max(tuning.MOST_WORKSPACE_BYTES // max(unit_bytes, 1), 1), 4, 1)
