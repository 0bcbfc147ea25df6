"""Estimates the time of a forward pass, by which the host picks a kernel, its tiles, and how to split the keys.

Times are in clocks of one multiprocessor. `tuning.py` has the constants, which are fitted to randomly drawn calls.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...._runtime.arithmetic import ceil_div, power_of_two
from ...._runtime.device import Device
from ...mask import Band
from ...problem import Problem
from . import tuning

NARROW_ROWS = 16
_MOST_UNPLANNED_SEQUENCES = 31
"""A warp has a lane for each, and one for the rows that are left over."""
_TRIED_WAVES = (0, 0.5, 1, 2, 3, 4, 6)


def memory_clocks(device: Device, byte_count: float) -> float:
    """A multiprocessor takes this long to read so many bytes, while all the others read too."""
    return byte_count * device.multiprocessors * tuning.CLOCK_RATE / (device.bandwidth * tuning.SHARE_OF_BANDWIDTH)


def _overlapped(first: float, second: float) -> float:
    """Two limits that are close hinder each other."""
    return float((first**tuning.OVERLAP_POWER + second**tuning.OVERLAP_POWER) ** (1 / tuning.OVERLAP_POWER))


class Sequences(NamedTuple):
    """So many sequences have these lengths."""

    how_many: int
    queries: int
    keys: int


def sequences_of(problem: Problem) -> Iterator[Sequences]:
    """The host knows only the longest of a packed batch, and takes the others to be alike."""
    if problem.packing is None:
        yield Sequences(problem.batch, max(problem.q_len, 1), problem.kv_len)
        return
    queries, keys = min(problem.max_q_len, problem.q_len), min(problem.max_kv_len, problem.kv_len)
    yield Sequences(1, max(queries, 1), keys)
    if (others := problem.sequences - 1) > 0:
        yield Sequences(
            others,
            min(max(ceil_div(problem.q_len - queries, others), 1), max(queries, 1)),
            min(ceil_div(problem.kv_len - keys, others), keys) if not problem.table_width else keys,
        )


class Tiling(NamedTuple):
    groups: int
    keys: int
    cost: float = 1.0
    """The time for each score, relative to the usual tiles of that head size."""
    q_stages: int = 2


class _Jobs(NamedTuple):
    """The unsplit jobs of some sequences that are alike."""

    how_many: int
    rows: float
    blocks: float
    """Of 64 rows, in an average job."""
    most_blocks: int
    tiles: float
    most_tiles: int

    @classmethod
    def of(cls, sequences: Sequences, band: Band, tiling: Tiling, heads: int, rows_per_token: int) -> _Jobs:
        how_many, queries, keys = sequences
        blocks = ceil_div(queries * rows_per_token, 64)
        jobs = ceil_div(blocks, tiling.groups)
        most_tiles = max(ceil_div(len(band.keys(range(queries), queries, keys)), tiling.keys), 1)
        if band.left is not None and band.right is not None:
            window = band.left + band.right + min(64 * tiling.groups // rows_per_token, queries)
            most_tiles = min(most_tiles, max(window, 0) // tiling.keys + 2)
        # A block visits the tiles that any of its rows sees, which on average reach half a tile past each edge.
        edges = (band.left is not None) + (band.right is not None)
        visited = band.pairs(queries, keys) / queries + edges * (min(64 / rows_per_token, queries) + tiling.keys) / 2
        tiles = min(visited / tiling.keys, most_tiles) if edges and jobs > 1 else most_tiles
        rows = queries * rows_per_token / jobs
        return cls(how_many * heads * jobs, rows, blocks / jobs, min(blocks, tiling.groups), tiles, most_tiles)


class Estimates:
    def __init__(self, problem: Problem, band: Band | None = None) -> None:
        self._problem, self._band = problem, problem.band if band is None else band
        self._processors, self._sequences = problem.device.multiprocessors, list(sequences_of(problem))
        self._columns = problem.head_dim + problem.value_dim
        read_keys = sum(n * len(self._band.keys(range(queries), queries, keys)) for n, queries, keys in self._sequences)
        self._keys_each = read_keys * problem.kv_heads / self._processors
        self._rows_each = problem.batch * problem.q_len * problem.heads / self._processors
        row_bytes = (problem.head_dim if problem.latent else self._columns) * problem.key_dtype.itemsize
        self.memory = memory_clocks(problem.device, self._keys_each * row_bytes + self._rows_each * 2 * self._columns)

    def _tile(self, tiling: Tiling, blocks: float, tiles: float) -> float:
        """The tensor cores limit several blocks of rows, and the latency of its own softmax limits one."""
        busy = blocks * tiling.cost * (self._columns + tuning.SOFTMAX_COLUMNS) * tuning.BUSY_CLOCKS_PER_COLUMN
        alone = (self._columns + tuning.LONE_SOFTMAX_COLUMNS) * tuning.LONE_CLOCKS_PER_COLUMN
        # Idle groups start on the next jobs, as far as the stages reach.
        at_once = 1 + (tiling.groups / blocks - 1) * tuning.TILES_AHEAD / (tiles + tuning.TILES_AHEAD)
        return _overlapped(tiling.keys * busy, (tiling.keys * alone + tuning.LONE_TILE_CLOCKS) / at_once)

    def _narrow_tile(self, tiling: Tiling) -> float:
        return tiling.keys * self._columns * tuning.NARROW_TILE_CLOCKS_PER_COLUMN

    def _finish(
        self, all_jobs: list[_Jobs], tiling: Tiling, parts: int, job_clocks: float, may_be_narrow: bool
    ) -> float:
        """Returns when the last multiprocessor ends."""
        per_column = tuning.BLOCK_CLOCKS_PER_COLUMN + (tiling.q_stages == 1) * tuning.LATE_QUERY_CLOCKS_PER_COLUMN
        work = longest = 0.0
        for jobs in all_jobs:
            is_narrow = may_be_narrow and jobs.rows <= NARROW_ROWS
            tiles = max(jobs.tiles / parts, 1)
            tile = self._narrow_tile(tiling) if is_narrow else self._tile(tiling, jobs.blocks, tiles)
            slowest_tile = tile if is_narrow else self._tile(tiling, jobs.most_blocks, math.inf)
            ends = job_clocks + jobs.blocks * self._columns * per_column
            job = tiles * tile + ends
            waves = jobs.how_many * parts / self._processors
            are_equal = self._problem.packing is None and jobs.tiles > 0.75 * jobs.most_tiles
            work += job * (waves + are_equal * tuning.LOST_SHARE_OF_LAST_WAVE * (math.ceil(waves) - waves))
            longest = max(longest, ceil_div(jobs.most_tiles, parts) * slowest_tile + ends)
        first_tile = tiling.keys * self._columns * tuning.FIRST_TILE_CLOCKS_PER_COLUMN
        return first_tile + _overlapped(max(work, longest), self.memory)

    def forward(self, tiling: Tiling) -> float:
        all_jobs = [_Jobs.of(each, self._band, tiling, self._problem.heads, 1) for each in self._sequences]
        start = tuning.FORWARD_CLOCKS + (self._problem.packing is not None) * tuning.TABLE_CLOCKS
        return start + self._finish(all_jobs, tiling, 1, tuning.FORWARD_JOB_CLOCKS, False)

    def ragged_by_parts(self, tiling: Tiling) -> dict[int, float]:
        """Returns the time of the jobs and their merge, for the numbers of parts that just fill some waves."""
        problem = self._problem
        group, tiling = problem.heads // problem.kv_heads, tiling._replace(cost=tiling.cost * tuning.GATHERING_COST)
        all_jobs = [_Jobs.of(each, self._band, tiling, problem.kv_heads, group) for each in self._sequences]
        # Of a packed batch, the planner splits only the long sequences.
        longest, *others = all_jobs
        count = longest.how_many + sum(jobs.how_many * jobs.tiles / longest.tiles for jobs in others)

        def clocks(parts: int) -> float:
            partial_floats = parts * count * longest.rows * problem.value_dim / self._processors
            merge = tuning.MERGE_CLOCKS + partial_floats * tuning.CLOCKS_PER_PARTIAL_FLOAT
            return self._finish(all_jobs, tiling, parts, tuning.JOB_CLOCKS, not problem.latent) + (parts > 1) * merge

        tried = {max(min(int(n * self._processors / max(count, 1)), longest.most_tiles), 1) for n in _TRIED_WAVES}
        return {parts: clocks(parts) for parts in sorted(tried)}

    def _without_planner(self, jobs: float) -> float:
        """Returns what a packed batch then adds to the time of its jobs."""
        if self._problem.sequences > _MOST_UNPLANNED_SEQUENCES:
            return math.inf
        return tuning.COUNTING_CLOCKS + tuning.SHARE_LOST_UNPLANNED * jobs

    def skips_planner(self, tiling: Tiling) -> bool:
        return self._without_planner(min(self.ragged_by_parts(tiling).values())) < tuning.PLANNING_CLOCKS

    def ragged(self, tiling: Tiling) -> float:
        jobs = min(self.ragged_by_parts(tiling).values())
        planning = 0 if self._problem.packing is None else min(tuning.PLANNING_CLOCKS, self._without_planner(jobs))
        return tuning.RAGGED_CLOCKS + planning + jobs

    def decoding(self) -> float:
        problem = self._problem
        row_tiles = power_of_two(ceil_div(problem.max_q_len * problem.heads // problem.kv_heads, NARROW_ROWS))
        segments = (problem.sequences or problem.batch) * problem.kv_heads / self._processors + 1
        keys = self._keys_each + segments * tuning.SEGMENT_KEYS
        arithmetic = keys * self._columns * (row_tiles - 1) * tuning.DECODING_CLOCKS_PER_COLUMN
        ends = segments * (
            tuning.SEGMENT_CLOCKS + row_tiles * self._columns * tuning.DECODED_ROW_TILE_CLOCKS_PER_COLUMN
        )
        return tuning.DECODING_CLOCKS + max(arithmetic, self.memory) + ends
