"""Chooses between the two ways to take lists.

As a bit for each score, they run on the dense kernels, whose time grows with the square of the length. Gathering reads
only the listed keys, but reads them anew for each query.
"""

from __future__ import annotations

from ....._runtime.arithmetic import ceil_div, round_up
from ....functions.records import TILE
from ....problem import Problem
from .. import halves, tuning


def bits_shape(problem: Problem) -> tuple[int, ...]:
    """Lists that a group of heads shares take a launch for each key head, so that their bits are stored once."""
    assert problem.lists is not None
    heads = problem.heads if problem.lists.heads == problem.heads else 1
    return problem.batch, heads, problem.q_len, ceil_div(problem.kv_len, TILE)


def bits_are_possible(problem: Problem) -> bool:
    """The bits may take twice the memory of the queries, so memory stays linear in the length."""
    batch, heads, rows, tiles = bits_shape(problem)
    most_bytes = max(4 * batch * rows * problem.heads * problem.head_dim, tuning.MOST_WORKSPACE_BYTES)
    return not (problem.uses_cache or halves.are_needed(problem)) and 8 * batch * heads * rows * tiles <= most_bytes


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
