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
from .tiles import MOST_COLUMNS_TOGETHER

JOB_ROWS = 128
_BLOCK_KEYS = 64
_QUERY_BYTES = 2 * _BLOCK_KEYS
_MARGIN = 2 * JOB_ROWS
"""A block of keys is stored for all the tiles that its job visits, so it reaches this far beyond a window."""
_NEVER = 1 << 30


class ScoreRoom(C.Structure):
    """Counted in queries on one block of keys."""

    _fields_ = fields(per_head=INT, pitch=INT, whole_blocks=INT, most_queries=INT)

    @classmethod
    def of(cls, bounds: Problem) -> ScoreRoom:
        """For a rounded problem, and all its neighbours."""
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


MOST_BYTES = 560 << 20
"""Enough for the dS of two causal heads of 16384 tokens, which fill the card."""
_LAUNCH_ROWS = 400
"""The gaps around a launch, as the streamed rows that would take as long."""


def gradient_heads(problem: Problem) -> int:
    return problem.heads if problem.gradient_per_head else problem.kv_heads


class Rounds(NamedTuple):
    units: int
    """Of each round. The last may have fewer."""
    all_units: int
    heads_per_unit: int

    @classmethod
    def single(cls, problem: Problem) -> Rounds:
        all_units = problem.batch * gradient_heads(problem)
        return cls(all_units, all_units, problem.heads // gradient_heads(problem))

    @property
    def how_many(self) -> int:
        return ceil_div(self.all_units, self.units)

    @property
    def heads(self) -> int:
        """The query heads of a round."""
        return self.units * self.heads_per_unit

    def one_of(self, problem: Problem) -> Problem:
        """With the sizes of a round."""
        return problem._replace(batch=1, heads=self.heads, kv_heads=self.units, gradient_per_head=False)


def _typical_length(problem: Problem, rows: int, longest: int) -> float:
    """Of the sequence that an average row belongs to, if all but the longest are alike."""
    if problem.packing is None or rows <= longest:
        return longest
    return (longest**2 + (rows - longest) * min((rows - longest) / max(problem.sequences - 1, 1), longest)) / rows


def _pass_time(problem: Problem, heads: int, over_keys: bool) -> float:
    """In streamed rows, on the multiprocessor that ends last."""
    fixed, streamed = (problem.kv_len, problem.q_len) if over_keys else (problem.q_len, problem.kv_len)
    longest = problem.max_q_len if over_keys else problem.max_kv_len
    waves = heads * (ceil_div(fixed, JOB_ROWS) + problem.sequences / 2) / problem.device.multiprocessors
    left, right, _ = problem.band
    if problem.band == FULL and problem.packing is None:
        return math.ceil(waves) * longest + _LAUNCH_ROWS
    typical = _typical_length(problem, streamed, longest) / (1 if problem.band == FULL else 2)
    if left is not None and right is not None and left + right + JOB_ROWS < longest:
        longest = left + right + JOB_ROWS
        typical = min(2 * typical, longest)
    launches = 1 if problem.packing is None else 2
    return max(waves * typical, longest) + launches * _LAUNCH_ROWS


def _time(problem: Problem, rounds: Rounds, over_keys: int, over_queries: int) -> float:
    """For so many products in the passes over keys, and in the one over queries."""

    def of_round(units: int) -> float:
        heads = units * rounds.heads_per_unit
        return over_keys * _pass_time(problem, heads, True) + over_queries * _pass_time(problem, heads, False)

    full, rest = divmod(rounds.all_units, rounds.units)
    return full * of_round(rounds.units) + (of_round(rest) if rest else 0)


def _fastest(problem: Problem, most: int, over_keys: int, over_queries: int) -> Rounds:
    """Equal rounds, unless some of nearly `most` units leave fewer multiprocessors idle."""
    whole = Rounds.single(problem)
    most = min(most, whole.all_units)
    equal = ceil_div(whole.all_units, ceil_div(whole.all_units, most))
    candidates = (whole._replace(units=units) for units in (equal, *range(most, max(most - 8, 0), -1)))
    return min(candidates, key=lambda rounds: _time(problem, rounds, over_keys, over_queries))


def for_sums(problem: Problem) -> Rounds | None:
    """None if all the sums of dQ fit."""
    whole = Rounds.single(problem)
    most = max(MOST_BYTES // max(4 * whole.heads_per_unit * problem.q_len * problem.head_dim, 1), 1)
    return None if most >= whole.all_units else _fastest(problem, most, 5, 0)


def for_stored_scores(problem: Problem) -> Rounds | None:
    """None where computing the scores again is faster, because too few heads fit to fill the card."""
    if max(problem.head_dim, problem.value_dim) <= 128:
        return None
    if problem.uses_cache or problem.bias is not None or problem.functions is not None:
        return None
    whole = Rounds.single(problem)
    most = MOST_BYTES // max(whole.heads_per_unit * ScoreRoom.of(problem).head_bytes, 1)
    if not most:
        return None
    rounds = _fastest(problem, most, 4, 1)
    # The estimates leave out dS's trip through memory, and that up to these columns the other form saves a product.
    margin = 0.72 if problem.head_dim + problem.value_dim <= MOST_COLUMNS_TOGETHER else 0.85
    return rounds if _time(problem, rounds, 4, 1) < margin * _time(problem, whole, 5, 3) else None
