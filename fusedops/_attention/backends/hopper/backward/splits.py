"""Chooses over how many jobs the backward pass splits the work on one tile of dK and dV.

A job that takes all the query heads of its group sums them in registers, which costs no memory and no further launch.
Work is counted in rows of queries that pass one tile of keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....._runtime.arithmetic import ceil_div
from ....mask import FULL, GAPPY
from ....problem import Problem
from .. import tuning
from .tiles import DQ_IN_PLACE, DQ_SUMMED, BackwardTiles
from .workspace import gradient_heads

UNSPLIT, INTO_SUMS, INTO_PARTS = range(3)


class Splits(NamedTuple):
    head_splits: int = 1
    row_splits: int = 1
    mode: int = UNSPLIT
    key_splits: int = 1
    """A pass over queries splits its keys over so many jobs, which add to float32 sums of dQ."""

    def of_pass(self, over_keys: bool) -> Splits:
        """Returns them in the kernel's terms, in which rows are what it streams."""
        return self if over_keys else Splits(1, self.key_splits, INTO_SUMS if self.key_splits > 1 else UNSPLIT)

    @property
    def parts(self) -> int:
        """How many gradients the kernel writes for each head."""
        return self.head_splits * self.row_splits if self.mode == INTO_PARTS else 1


class _Work(NamedTuple):
    """The work of one launch, if nothing is split."""

    group: int
    mean_job: float
    longest_job: int
    fair_share: float
    """Each multiprocessor would get this much if the work were spread evenly."""

    @classmethod
    def of(cls, problem: Problem, tiles: BackwardTiles) -> _Work:
        """A job keeps some rows fixed and streams the others. In a pass over keys, the keys are fixed."""
        group = problem.heads // gradient_heads(problem) if tiles.over_keys else 1
        job_rows = 64 * tiles.groups
        sequences = problem.sequences or problem.batch
        queries = problem.batch * problem.q_len / sequences, problem.max_q_len
        keys = problem.batch * problem.kv_len / sequences, problem.max_kv_len
        mean_fixed, longest_fixed = keys if tiles.over_keys else queries
        mean_streamed, longest_streamed = queries if tiles.over_keys else keys
        longest_fixed = max(longest_fixed, 1)
        left, right, _ = problem.band
        if left is not None and right is not None:
            mean_streamed = min(mean_streamed, left + right + job_rows)
            longest_streamed = min(longest_streamed, left + right + job_rows)
        elif right is not None:
            mean_streamed -= min(mean_streamed, mean_fixed) / 2

        tiles_per_job = ceil_div(longest_fixed, job_rows) if tiles.fused_dq == DQ_IN_PLACE else 1
        of_mean_sequences = sequences * math.ceil(mean_fixed / job_rows) * mean_streamed
        of_longest_sequence = longest_streamed * longest_fixed / job_rows / 2
        return cls(
            group=group,
            mean_job=group * mean_streamed,
            longest_job=group * longest_streamed * tiles_per_job,
            fair_share=problem.heads * max(of_mean_sequences, of_longest_sequence) / problem.device.multiprocessors,
        )

    @property
    def splits_for_balance(self) -> float:
        """Cut into so many parts, the longest job would no longer set the time."""
        return self.longest_job / max(self.fair_share / 2, 256) if self.is_delayed_by(self.longest_job) else 1

    def is_delayed_by(self, rows: int) -> bool:
        """Whether a multiprocessor with so many rows would end later than a launch with split jobs."""
        return rows > 1.25 * self.fair_share + tuning.SUMMING_ROWS


def _jobs_drift_apart(problem: Problem, work: _Work) -> bool:
    """Jobs that stream several heads come to be at different ones, and no longer find each other's rows in L2.

    That happens sooner under a window, where neighbouring jobs seldom start together.
    """
    left, right, _ = problem.band
    if left is not None and right is not None and left + right < problem.max_q_len:
        return work.group >= tuning.DRIFTING_GROUP_IN_A_WINDOW and work.mean_job >= tuning.DRIFTING_JOB_ROWS_IN_A_WINDOW
    return work.group >= tuning.DRIFTING_GROUP and work.mean_job >= tuning.DRIFTING_JOB_ROWS


def _last_wave_is_thin(problem: Problem, work: _Work) -> bool:
    if problem.band != FULL or problem.packing is not None:  # unequal jobs fill it
        return False
    waves = math.ceil(work.fair_share / max(work.longest_job, 1))
    return work.is_delayed_by(waves * work.longest_job)


def _sums_bytes(problem: Problem) -> int:
    return 4 * problem.batch * problem.kv_len * gradient_heads(problem) * (problem.head_dim + problem.value_dim)


def _key_splits(launched: Problem, tiles: BackwardTiles) -> int:
    """With few queries on many keys, a pass over queries has too few jobs."""
    return min(max(round(_Work.of(launched, tiles).splits_for_balance), 1), 256)


def choose_splits(problem: Problem, launched: Problem, passes: Sequence[BackwardTiles]) -> Splits:
    """`launched` has the sizes of one head chunk."""
    if problem.functions is not None and (band := problem.functions.filled_band) is not None:
        problem, launched = problem._replace(band=band), launched._replace(band=band)
    splits = _splits_over_keys(problem, launched, passes[0])
    if passes[-1].over_keys or problem.deterministic:
        return splits
    return splits._replace(key_splits=_key_splits(launched, passes[-1]))


def _splits_over_keys(problem: Problem, launched: Problem, tiles: BackwardTiles) -> Splits:
    """Splits a group's query heads, and then the queries, until the longest job no longer sets the time.

    The long form also splits heads where that is merely faster, if the sums fit the workspace.
    """
    work = _Work.of(launched, tiles)
    wanted = work.splits_for_balance
    knows_jobs = not tiles.flags.tiled or (problem.functions is not None and problem.functions.filled_band is not None)
    may_choose = tiles.fused_dq == DQ_SUMMED and knows_jobs and _sums_bytes(problem) <= tuning.MOST_WORKSPACE_BYTES
    if may_choose and (_jobs_drift_apart(launched, work) or _last_wave_is_thin(launched, work)):
        wanted = max(wanted, work.group / 2, tuning.LEAST_HEAD_SPLITS)
    masks = problem.functions and problem.functions.masks
    if masks is not None and masks[1] > gradient_heads(problem):  # heads with different tile masks visit different queries
        wanted = work.group

    head_splits = next((n for n in range(1, work.group) if work.group % n == 0 and n >= wanted), work.group)
    row_splits = min(max(round(work.splits_for_balance / head_splits / 2), 1), 64)
    if head_splits * row_splits == 1:
        keys_overlap = problem.packing is not None and problem.packing.layout == GAPPY
        return Splits(mode=INTO_SUMS if keys_overlap else UNSPLIT)
    # Admitting the jobs to the sums one after the other took twice as long as keeping their parts.
    return Splits(head_splits, row_splits, INTO_PARTS if problem.deterministic else INTO_SUMS)
