"""The tile shapes of the forward pass, and the table that picks them.

`python -m benchmarks.tune` measures the candidates.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ....._runtime.arithmetic import ceil_div, round_up
from ....._runtime.compiler import Constants
from ....._runtime.device import HOPPER
from ....functions.lowering import Program
from ....mask import FULL, Band
from ....problem import Problem
from .. import tuning
from ..halves import Halves
from ..modifiers import PLAIN, Flags
from ..tile_basics import BOOKKEEPING_BYTES, for_size, named_constants, registers, row_bytes, slab_for

_TILE_MASK_BYTES = 768
"""The forward kernel's further bookkeeping under a tile mask, or with scales by tile."""


class ForwardTiles(NamedTuple):
    head_dim: int
    value_dim: int
    slab: int
    groups: int
    """Math warpgroups, of 64 queries each."""
    keys: int
    q_stages: int = 2
    overlap: bool = True
    """A group's softmax runs under its own previous product, which needs registers for both."""
    ping_pong: bool = True
    flags: Flags = PLAIN
    fp8: bool = False
    int8: bool = False
    fp8_weights: bool = False
    reversed_keys: bool = False
    """A causal call starts at the diagonal, near which its largest scores lie, so that it can keep an early maximum."""
    in_halves: bool = False

    def constants(self) -> Constants:
        """K and V get as many stages as fit."""
        k_row, v_row = row_bytes(self.head_dim, self.slab), row_bytes(self.value_dim, self.slab)
        used = (
            self.q_stages * self.groups * 64 * (max(k_row, v_row) if self.q_stages > 1 else k_row) + BOOKKEEPING_BYTES
        )
        used += _TILE_MASK_BYTES * (self.flags.tiled or self.fp8_weights)
        v_row = self.value_dim + 8 if self.fp8_weights else v_row
        k_row += self.flags.bias_bytes(64 * self.groups, 1)
        room = (HOPPER.shared_bytes - used) // self.keys
        v_stages = min(room // (k_row + v_row), 8)
        k_stages = min((room - v_stages * v_row) // k_row, 8)
        k_stages, v_stages = (4 if 4 < stages < 8 else stages for stages in (k_stages, v_stages))
        if v_stages < 2:
            raise ValueError(f"{self} does not fit in shared memory")
        shared = used + self.keys * (k_stages * k_row + v_stages * v_row)
        sizes = (("K_STAGES", k_stages), ("V_STAGES", v_stages), ("SHARED_BYTES", shared))
        shortcut = (("HAS_SHORTCUT", self.flags.has_shortcut(self.reversed_keys)),)
        return named_constants(self) + sizes + shortcut + registers(self.groups)


class _Option(NamedTuple):
    cost: float
    """Time for each score, relative to the first option of its row."""
    groups: int
    keys: int
    overlap: bool = True
    q_stages: int = 2
    least_keys: int = 0
    """Wide tiles take fewer maxima. From this length on they win on sharp rows, and cost flat ones little."""


_FORWARD_OPTIONS: dict[int, tuple[_Option, ...]] = {
    32: (_Option(1.0, 4, 64), _Option(1.0, 4, 96, False), _Option(0.98, 4, 128, False), _Option(1.25, 2, 128)),
    40: (_Option(1.0, 4, 64), _Option(1.0, 4, 96, False), _Option(1.25, 2, 128)),
    64: (
        _Option(1.0, 4, 64),
        _Option(1.04, 3, 128),
        _Option(1.05, 4, 96, False),
        _Option(1.25, 2, 128),
        _Option(0.94, 3, 128, least_keys=3072),
    ),
    96: (_Option(1.0, 4, 64, False), _Option(1.01, 3, 96), _Option(1.12, 2, 112)),
    128: (_Option(1.0, 3, 64), _Option(1.04, 2, 128), _Option(1.06, 2, 112), _Option(1.6, 1, 128)),
    160: (_Option(1.0, 2, 96),),
    192: (_Option(1.0, 2, 80), _Option(1.2, 2, 48), _Option(0.96, 2, 112, q_stages=1, least_keys=1024)),
    256: (_Option(1.0, 2, 64, q_stages=1), _Option(1.2, 2, 48), _Option(0.95, 2, 80, q_stages=1, least_keys=1024)),
    384: (_Option(1.0, 2, 48, q_stages=1),),
    512: (_Option(1.0, 2, 32, q_stages=1),),
}
_FORWARD_OPTIONS_WITH_MODIFIERS: dict[int, tuple[_Option, ...]] = {
    64: (_Option(1.0, 4, 64, False), _Option(1.15, 2, 128)),
    128: (_Option(1.0, 2, 128),),
    256: (_Option(1.0, 2, 64, q_stages=1),),
}
_FORWARD_OPTIONS_WITH_SHORTCUT: dict[int, tuple[_Option, ...]] = {
    64: (_Option(1.0, 4, 96, False), _Option(1.035, 4, 64), _Option(1.25, 2, 128)),
    128: (_Option(1.0, 3, 64), _Option(1.02, 2, 128)),
    256: (_Option(1.0, 2, 64, q_stages=1),),
}
_FORWARD_OPTIONS_WITH_BIAS: dict[int, tuple[_Option, ...]] = {
    64: (_Option(1.0, 4, 64), _Option(1.08, 2, 128)),
    128: (_Option(1.0, 2, 128, q_stages=1),),
    256: (_Option(1.0, 2, 64, q_stages=1),),
}
_FORWARD_OPTIONS_WITH_TILE_MASK: dict[int, tuple[_Option, ...]] = {
    64: (_Option(1.0, 3, 128),),
    128: (_Option(1.0, 2, 128),),
    256: (_Option(1.0, 2, 64, q_stages=1),),
}
_FORWARD_OPTIONS_WITH_SCORE_FUNCTION: dict[int, tuple[_Option, ...]] = {
    128: (_Option(1.0, 2, 128),),
    256: (_Option(1.0, 2, 64, q_stages=1),),
}

_LONGEST = 1 << 30


def _forward_table(flags: Flags, reversed_keys: bool) -> dict[int, tuple[_Option, ...]]:
    if flags.has_functions or flags.listed:
        return _FORWARD_OPTIONS_WITH_SCORE_FUNCTION if flags.per_score else _FORWARD_OPTIONS_WITH_TILE_MASK
    if flags.bias:
        return _FORWARD_OPTIONS_WITH_BIAS
    if not flags.per_score:
        return _FORWARD_OPTIONS
    shortcut = flags.has_shortcut(reversed_keys)
    return _FORWARD_OPTIONS_WITH_SHORTCUT if shortcut and not flags.dropout else _FORWARD_OPTIONS_WITH_MODIFIERS


@functools.cache
def forward_candidates(
    head_dim: int, value_dim: int, flags: Flags = PLAIN, causal: bool = False, usual_keys: int = _LONGEST
) -> dict[ForwardTiles, float]:
    """Returns the candidates with their costs.

    A later option replaces the cost of an earlier one with the same tiles.
    """
    reverse = causal and not flags.bias and (flags.alibi or not (flags.per_score or flags.tiled))
    table = _forward_table(flags, reverse)
    sizes = (head_dim, value_dim, slab_for(head_dim, value_dim))
    return {
        ForwardTiles(
            *sizes, groups, keys, q_stages, overlap, overlap and groups > 1, flags=flags, reversed_keys=reverse
        ): cost
        for cost, groups, keys, overlap, q_stages, least_keys in for_size(table, max(head_dim, value_dim))
        if usual_keys >= least_keys
    }


class _Workload(NamedTuple):
    """The choice of forward tiles depends on this alone. Close lengths have the same workload."""

    head_dim: int
    value_dim: int
    flags: Flags
    band: Band
    processors: int
    heads: int
    """This counts the heads of all sequences. A packed batch counts as copies of its longest."""
    query_blocks: int
    keys: int
    """This is rounded up to 16, which divides every tile."""
    visible_eighths: int
    """The band shows so many eighths of those keys to an average query."""
    usual_keys: int
    """The mean over the sequences, rounded down to 1024. It is 0 for calls that keep the narrow tiles."""

    @classmethod
    def of(cls, problem: Problem) -> _Workload:
        q_len, kv_len = problem.max_q_len, problem.max_kv_len
        sequences = min(problem.sequences or problem.batch, ceil_div(problem.batch * problem.q_len, max(q_len, 1)))
        left, right, _ = problem.band
        if left is not None and right is not None:
            kv_len = min(kv_len, left + right + 64)
        visible = problem.band.pairs(q_len, problem.max_kv_len) / max(q_len * kv_len, 1)
        usual_keys = min(kv_len, problem.kv_len // max(problem.sequences, 1)) // 1024 * 1024
        narrow = problem.fp8_pairs or (problem.int8 and problem.value_dim > 64)
        return cls(
            head_dim=problem.head_dim,
            value_dim=problem.value_dim,
            flags=Flags.of(problem, backward=False),
            band=problem.band,
            processors=problem.device.multiprocessors,
            heads=problem.heads * sequences,
            query_blocks=ceil_div(q_len, 64),
            keys=round_up(kv_len, 16),
            visible_eighths=max(round(8 * visible), 1),
            usual_keys=0 if narrow else usual_keys,
        )

    def time(self, tiles: ForwardTiles) -> float:
        """An estimate, in scores for each multiprocessor, of what padding and the last wave of jobs cost."""
        # A wider tile wastes more on the band's edges.
        edges = 0 if self.band == FULL else tiles.keys
        overhead = tuning.JOB_OVERHEAD_KEYS + (tiles.q_stages == 1) * tuning.LATE_QUERY_KEYS
        job = tiles.groups * (round_up(self.keys, tiles.keys) + edges + overhead)
        full, blocks_left = divmod(self.query_blocks, tiles.groups)
        jobs = full + bool(blocks_left)
        # Groups without rows move on to the next job, which wins back part of their time.
        lost = 0.4 if full and self.band == FULL else 0.15
        work = full + (blocks_left and lost + (1 - lost) * blocks_left / tiles.groups)
        if self.visible_eighths < 7:  # unequal jobs fill the last wave
            return job * max(self.heads * work * self.visible_eighths / 8 / self.processors, 1)
        return job * max(ceil_div(self.heads * jobs, self.processors) * work / max(jobs, 1), 1)


@functools.lru_cache(4096)
def _fastest(workload: _Workload) -> ForwardTiles:
    causal = workload.band.right == 0
    costs = forward_candidates(workload.head_dim, workload.value_dim, workload.flags, causal, workload.usual_keys)
    return min(costs, key=lambda tiles: costs[tiles] * workload.time(tiles))


_GROUPS_WITH_FP8_WEIGHTS = {64: 4, 128: 3, 256: 2}
"""These are as many as the registers allow. One more group gains more than overlapping a group's own products would."""


def with_fp8_weights(dim: int, flags: Flags = PLAIN) -> ForwardTiles:
    return ForwardTiles(
        head_dim=dim // 2,
        value_dim=dim,
        slab=slab_for(dim // 2, dim),
        groups=_GROUPS_WITH_FP8_WEIGHTS[dim],
        keys=128,
        q_stages=1 if dim > 128 else 2,
        overlap=False,
        ping_pong=False,
        flags=flags,
        int8=True,
        fp8_weights=True,
    )


def _suits_taller_jobs(problem: Problem, tiles: ForwardTiles) -> bool:
    """Under a tile mask, three groups gain 5% on bands and documents, but lose 25% on blocks that are scattered."""
    if (functions := problem.functions) is None:
        return False
    fits = tiles.flags.tiled and not tiles.flags.per_score and 64 < max(problem.head_dim, problem.value_dim) <= 128
    is_regular = functions.bit_rows == 1 or (
        isinstance(functions.mask, Program) and not functions.mask.looks_up_pairs()
    )
    return fits and problem.q_len > 512 and is_regular


def cost_of(tiles: ForwardTiles) -> float:
    """Returns their time for each score, relative to the usual tiles of their head size and modifiers."""
    options = for_size(_forward_table(tiles.flags, tiles.reversed_keys), max(tiles.head_dim, tiles.value_dim))
    return min((each.cost for each in options if (each.groups, each.keys) == (tiles.groups, tiles.keys)), default=1.0)


def forward_tiles(problem: Problem) -> ForwardTiles:
    if problem.int8 is not None and problem.int8.fp8_values:
        return with_fp8_weights(problem.value_dim, Flags.of(problem, backward=False))
    columns = Halves.of(problem.value_dim).columns
    tiles = _fastest(_Workload.of(problem._replace(value_dim=columns)))
    if columns < problem.value_dim:
        return tiles._replace(in_halves=True)
    if _suits_taller_jobs(problem, tiles):
        return tiles._replace(groups=3, keys=64)
    if problem.int8 is not None:
        return tiles._replace(int8=True, q_stages=2, reversed_keys=tiles.reversed_keys and tiles.flags.alibi)
    if problem.fp8_pairs:  # K leaves room for a second stage of Q at every size
        return tiles._replace(fp8=True, q_stages=2, reversed_keys=tiles.reversed_keys and tiles.flags.alibi)
    return tiles
