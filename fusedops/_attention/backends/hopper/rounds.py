"""The backward pass takes its heads in rounds, which bounds the room for the sums of dQ, or for dS where it is stored.

A unit is one batch entry's head of dK and dV, with all its query heads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._runtime.arithmetic import ceil_div, round_up
from ...mask import FULL
from ...problem import Problem

_MOST_SCORE_BYTES, _MOST_SUM_BYTES = 256 << 20, 512 << 20
_JOB_ROWS = 128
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


def stored_shape(problem: Problem) -> tuple[int, int]:
    """The queries and the keys of a head's dS, in whole jobs."""
    return round_up(problem.q_len, _JOB_ROWS), round_up(problem.kv_len, _JOB_ROWS)


def _pass_time(problem: Problem, heads: int, fixed: int, streamed: int) -> float:
    """In streamed rows, on the multiprocessor that ends last."""
    waves = heads * ceil_div(fixed, _JOB_ROWS) / problem.device.multiprocessors
    left, right, _ = problem.band
    if problem.band == FULL:
        return math.ceil(waves) * streamed
    if left is not None and right is not None and left + right + _JOB_ROWS < streamed:
        return max(waves, 1) * (left + right + _JOB_ROWS)
    return max(waves / 2, 1) * streamed


def _time(problem: Problem, rounds: Rounds, over_keys: int, over_queries: int) -> float:
    """For so many products in the passes over keys, and in the one over queries."""

    def of_round(units: int) -> float:
        heads = units * rounds.heads_per_unit
        of_keys = _pass_time(problem, heads, problem.kv_len, problem.max_q_len) + _LAUNCH_ROWS
        of_queries = _pass_time(problem, heads, problem.q_len, problem.max_kv_len) + _LAUNCH_ROWS
        return over_keys * of_keys + over_queries * of_queries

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
    most = max(_MOST_SUM_BYTES // max(4 * whole.heads_per_unit * problem.q_len * problem.head_dim, 1), 1)
    return None if most >= whole.all_units else _fastest(problem, most, 5, 0)


def for_stored_scores(problem: Problem) -> Rounds | None:
    """None where computing the scores again is faster, because too few heads fit to fill the card."""
    if max(problem.head_dim, problem.value_dim) <= 128:
        return None
    if problem.packing is not None or problem.bias is not None or problem.functions is not None:
        return None
    whole = Rounds.single(problem)
    most = _MOST_SCORE_BYTES // max(2 * whole.heads_per_unit * math.prod(stored_shape(problem)), 1)
    if not most:
        return None
    rounds = _fastest(problem, most, 4, 1)
    return rounds if _time(problem, rounds, 4, 1) < 0.9 * _time(problem, whole, 5, 3) else None
