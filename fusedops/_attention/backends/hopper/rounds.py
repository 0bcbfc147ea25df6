"""The backward pass takes its heads in rounds, which bounds the room for the sums of dQ, or for dS where it is stored.

A unit is one batch entry's head of dK and dV, with all its query heads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._runtime.arithmetic import ceil_div
from ...mask import FULL
from ...problem import Problem
from .backward_tiles import MOST_COLUMNS_TOGETHER
from .score_room import JOB_ROWS, ScoreRoom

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
