"""Chooses between the two ways to take lists.

As a bit for each score, they run on the dense kernels, whose time grows with the square of the length. Gathering reads
only the listed keys, but reads them anew for each query.
"""

from __future__ import annotations

import math

from ....._runtime.arithmetic import ceil_div, round_up
from ....functions.records import TILE
from ....problem import Problem
from .. import halves, tuning
from ..modifiers import RowBits


def bits_shape(problem: Problem) -> tuple[int, ...]:
    assert problem.lists is not None
    return problem.batch, problem.lists.heads, problem.q_len, ceil_div(problem.kv_len, TILE)


def row_bits_shape(problem: Problem) -> tuple[int, ...]:
    return *bits_shape(problem)[:3], round_up(problem.kv_len, RowBits.GROUP_KEYS) // 32


def row_bits_are_possible(problem: Problem) -> bool:
    """Every job's keys must start with a group of bits, and words are counted in 32 bits."""
    return problem.packing is None and problem.band.left is None and math.prod(row_bits_shape(problem)) < 1 << 31


def bits_fit(problem: Problem, heads: int) -> bool:
    """The bits of so many heads' lists may take twice the memory of the queries, so memory stays linear."""
    batch, _, rows, tiles = bits_shape(problem)
    most_bytes = max(4 * batch * rows * problem.heads * problem.head_dim, tuning.MOST_WORKSPACE_BYTES)
    return 8 * batch * heads * rows * tiles <= most_bytes


def bits_are_possible(problem: Problem) -> bool:
    return not (problem.uses_cache or halves.are_needed(problem)) and bits_fit(problem, 1)


def gathering_is_possible(problem: Problem) -> bool:
    return bool(problem.latent) or not halves.are_needed(problem)


def prefers_bits(problem: Problem, backward: bool) -> bool:
    """Compares the seconds that a column of one query and key head takes."""
    assert problem.lists is not None
    if problem.is_empty or not bits_are_possible(problem):
        return False
    queries, group = max(problem.max_q_len, 1), problem.heads // problem.kv_heads
    seen_keys = problem.band.pairs(queries, problem.max_kv_len) / queries
    with_bits = round_up(queries, TILE) / queries * group * seen_keys * tuning.SECONDS_WITH_BITS[backward]
    for_each_key, for_each_head = tuning.SECONDS_OF_GATHERING[backward]
    if backward:
        return with_bits <= problem.lists.keys * (for_each_key + group * for_each_head)
    return with_bits <= min(problem.lists.keys, seen_keys) * max(for_each_key, round_up(group, TILE) * for_each_head)
