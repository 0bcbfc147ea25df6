"""Chooses over how many jobs the backward pass splits the work on one tile of dK and dV.

A job that takes all the query heads of its group sums them in registers, which costs no memory and no further launch.
Work is counted in rows of queries that pass one tile of keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....._runtime.arithmetic import ceil_div, round_up
from ....mask import GAPPY, Band
from ....problem import Problem
from .. import tuning
from ..estimates import Sequences, sequences_of
from .tiles import DQ_IN_PLACE, DQ_SUMMED, BackwardTiles
from .workspace import gradient_heads

UNSPLIT, INTO_SUMS, INTO_PARTS = range(3)
_ROW_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)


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


class _Jobs(NamedTuple):
    """The unsplit jobs of some sequences that are alike. A job keeps some rows fixed, and streams the others."""

    how_many: int
    tasks: int
    """Of one job. In the short form it takes all tiles of its keys."""
    mean_rows: float
    most_rows: int
    """These count what a task streams for one head."""
    sequence_rows: int


class _Work:
    """The work of one launch."""

    def __init__(self, problem: Problem, tiles: BackwardTiles) -> None:
        self._problem, self._tiles = problem, tiles
        self.group = problem.heads // gradient_heads(problem) if tiles.over_keys else 1
        self._jobs = [self._jobs_of(each) for each in sequences_of(problem)]

    def _jobs_of(self, sequences: Sequences) -> _Jobs:
        how_many, queries, keys = sequences
        problem, tiles, job_rows = self._problem, self._tiles, 64 * self._tiles.groups
        fixed, streamed = (keys, queries) if tiles.over_keys else (queries, keys)
        left, right, _ = problem.band
        most = streamed if left is None or right is None else min(streamed, left + right + job_rows)
        most = round_up(max(most, 1), tiles.stream_rows)
        edges = (left is not None) + (right is not None)
        mean = problem.band.pairs(queries, keys) / max(fixed, 1) + edges * (job_rows + tiles.stream_rows) / 2
        jobs, heads = ceil_div(max(fixed, 1), job_rows), how_many * problem.heads // self.group
        jobs, tasks = (1, jobs) if tiles.fused_dq == DQ_IN_PLACE else (jobs, 1)
        return _Jobs(heads * jobs, tasks, min(mean, most) if edges else most, most, streamed)

    @property
    def mean_job(self) -> float:
        streamed = sum(jobs.how_many * jobs.mean_rows for jobs in self._jobs)
        return self.group * streamed / sum(jobs.how_many for jobs in self._jobs)

    def rows(self, head_splits: int, row_splits: int) -> float:
        """Estimates the time of the busiest multiprocessor, in rows that it could stream meanwhile."""
        splits, heads, processors = (
            head_splits * row_splits,
            self.group // head_splits,
            self._problem.device.multiprocessors,
        )
        ends = tuning.TASK_ROWS + (splits > 1) * tuning.ADDING_ROWS
        work = longest = 0.0
        for jobs in self._jobs:
            waves = jobs.how_many * splits / processors
            are_equal = self._problem.packing is None and jobs.mean_rows > 0.75 * jobs.most_rows
            job = jobs.tasks * (heads * jobs.mean_rows / row_splits + ends)
            work += job * (waves + are_equal * tuning.LOST_SHARE_OF_LAST_WAVE * (math.ceil(waves) - waves))
            work += (splits > 1) * jobs.how_many * jobs.tasks / processors * tuning.CONVERTING_ROWS
            part = min(jobs.most_rows, round_up(ceil_div(jobs.sequence_rows, row_splits), self._tiles.stream_rows))
            longest = max(longest, jobs.tasks * (heads * part + ends))
        return max(work, longest) + (splits > 1) * tuning.SUMMING_ROWS


def _jobs_drift_apart(problem: Problem, work: _Work) -> bool:
    """Jobs that stream several heads come to be at different ones, and no longer find each other's rows in L2.

    That happens sooner under a window, where neighbouring jobs seldom start together.
    """
    left, right, _ = problem.band
    if left is not None and right is not None and left + right < problem.max_q_len:
        return work.group >= tuning.DRIFTING_GROUP_IN_A_WINDOW and work.mean_job >= tuning.DRIFTING_JOB_ROWS_IN_A_WINDOW
    return work.group >= tuning.DRIFTING_GROUP and work.mean_job >= tuning.DRIFTING_JOB_ROWS


def _sums_bytes(problem: Problem) -> int:
    return 4 * problem.batch * problem.kv_len * gradient_heads(problem) * (problem.head_dim + problem.value_dim)


def _key_splits(launched: Problem, tiles: BackwardTiles) -> int:
    """With few queries on many keys, a pass over queries has too few jobs."""
    work = _Work(launched, tiles)
    return min(_ROW_SPLITS, key=lambda splits: work.rows(1, splits))


def choose_splits(problem: Problem, launched: Problem, passes: Sequence[BackwardTiles]) -> Splits:
    """`launched` has the sizes of one head chunk."""
    if passes[0].flags.tiled:  # a mask of which nothing is known is most often about causal
        band = (problem.functions and problem.functions.filled_band) or Band(right=0, bottom_right=True)
        problem, launched = problem._replace(band=band), launched._replace(band=band)
    splits = _splits_over_keys(problem, launched, passes[0])
    if passes[-1].over_keys or problem.deterministic:
        return splits
    return splits._replace(key_splits=_key_splits(launched, passes[-1]))


def _splits_over_keys(problem: Problem, launched: Problem, tiles: BackwardTiles) -> Splits:
    """Splits a group's query heads, and then the queries, as far as the estimate gains.

    The long form also splits heads whose jobs would drift apart, if the sums fit the workspace.
    """
    work, least = _Work(launched, tiles), 1.0
    knows_jobs = not tiles.flags.tiled or (problem.functions is not None and problem.functions.filled_band is not None)
    sums_fit = _sums_bytes(problem) <= tuning.MOST_WORKSPACE_BYTES
    if tiles.fused_dq == DQ_SUMMED and knows_jobs and sums_fit and _jobs_drift_apart(launched, work):
        least = min(max(work.group / 2, tuning.LEAST_HEAD_SPLITS), work.group)
    masks = problem.functions and problem.functions.masks
    if masks is not None and masks[1] > gradient_heads(problem):  # heads with different masks visit different queries
        least = work.group

    tried = [(n, 1) for n in range(1, work.group) if work.group % n == 0 and n >= least]
    tried += [(work.group, n) for n in _ROW_SPLITS if n <= 64]
    # A large call has jobs enough, and its sums would take much memory.
    head_splits, row_splits = min(tried, key=lambda splits: work.rows(*splits)) if sums_fit else tried[0]
    if head_splits * row_splits == 1:
        keys_overlap = problem.packing is not None and problem.packing.layout == GAPPY
        return Splits(mode=INTO_SUMS if keys_overlap else UNSPLIT)
    # Admitting the jobs to the sums one after the other took twice as long as keeping their parts.
    return Splits(head_splits, row_splits, INTO_PARTS if problem.deterministic else INTO_SUMS)
