"""The tile shapes of the ragged kernel. In deterministic mode they never depend on the lengths."""

from __future__ import annotations

from typing import NamedTuple

from ....._runtime.compiler import Constants
from ....._runtime.device import HOPPER
from ....plans.buckets import bucket_bounds
from ....problem import Problem
from .. import tuning
from ..estimates import NARROW_ROWS, Estimates, Tiling
from ..jobs import JobShape, Planning
from ..modifiers import PLAIN, Flags
from ..tile_basics import for_size, row_bytes

_BOOKKEEPING_BYTES = 3072
"""Barriers, the job queue, and the rows of the tiles to come."""
_RESERVED_BYTES = 1024
"""The driver takes this much shared memory for each block."""
_NAMING_BYTES = 512
"""A stage of K or V has this size if it only names a stage of codes."""
_MOST_STAGES = 8


def code_slab(dim: int) -> int:
    """The pairs of FP8 in a slab."""
    return 64 if dim > 64 else 32


class RaggedTiles(NamedTuple):
    head_dim: int
    value_dim: int
    groups: int
    """Math warpgroups, of 64 rows each."""
    keys: int
    q_stages: int
    flags: Flags = PLAIN
    fp8_cache: bool = False
    paged: bool = False
    invariant: bool = False
    planning: Planning = Planning.ON_DEVICE
    resident_blocks: int = 1
    """On each multiprocessor."""
    all_narrow: bool = False
    """No job has more than 16 rows, so an FP8 cache is never widened in shared memory."""

    @property
    def job_shape(self) -> JobShape:
        return JobShape(NARROW_ROWS if self.all_narrow else 64 * self.groups, self.keys, self.invariant, self.planning)

    @property
    def slab(self) -> int:
        return 64 if max(self.head_dim, self.value_dim) > 32 else 32

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1 + self.fp8_cache)

    @property
    def _costs(self) -> dict[tuple[int, int, int], float]:
        """Of the shapes that this call may take."""
        if self.flags.per_score or self.flags.tiled or self.fp8_cache or self.invariant:
            return {(self.groups, self.keys, self.q_stages): 1.0}
        return for_size(_PLAIN, max(self.head_dim, self.value_dim))

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.groups, self.keys, self._costs[self.groups, self.keys, self.q_stages], self.q_stages)

    def alternatives(self) -> list[RaggedTiles]:
        """These tiles, and others that may suit the lengths better."""
        return [self._replace(groups=groups, keys=keys, q_stages=q_stages) for groups, keys, q_stages in self._costs]

    def _registers(self) -> Constants:
        """The math groups take what the others give up, which must add up to what the launch got."""
        helpers = 1 + self.fp8_cache
        total = min(65536 // (self.threads * self.resident_blocks) // 8 * 8, 248) * (self.groups + helpers)
        each_helper = {1: 56, 2: 48 if self.fp8_cache else 40, 3: 32}[self.groups * self.resident_blocks]
        math = min((total - helpers * each_helper) // self.groups // 8 * 8, 248)
        return ("PRODUCER_REGISTERS", each_helper), ("MATH_REGISTERS", math)

    def constants(self) -> Constants:
        """What comes from memory gets as many stages as fit."""
        slab = self.slab
        k_row, v_row = row_bytes(self.head_dim, slab), row_bytes(self.value_dim, slab)
        q_row = max(k_row, v_row) if self.q_stages > 1 else k_row
        used = self.q_stages * self.groups * 64 * q_row + _BOOKKEEPING_BYTES
        shared = (HOPPER.shared_bytes + _RESERVED_BYTES) // self.resident_blocks - _RESERVED_BYTES
        room = (shared - used) // self.keys
        if self.fp8_cache:
            code_rows = sum(row_bytes(dim // 2, code_slab(dim)) for dim in (self.head_dim, self.value_dim))
            k_stages = v_stages = 2
            if self.all_narrow:
                k_row = v_row = _NAMING_BYTES // self.keys
            code_stages = min((room - 2 * (k_row + v_row)) // code_rows, _MOST_STAGES)
        else:
            code_rows = code_stages = 0
            v_stages = min(room // (k_row + v_row), _MOST_STAGES)
            k_stages = min((room - v_stages * v_row) // k_row, _MOST_STAGES)
        if (code_stages if self.fp8_cache else v_stages) < 2:
            raise ValueError(f"{self} does not fit in shared memory")
        return (
            ("HEAD_DIM", self.head_dim),
            ("SLAB", slab),
            ("GROUPS", self.groups),
            ("RESIDENT_BLOCKS", self.resident_blocks),
            ("Q_STAGES", self.q_stages),
            ("K_STAGES", k_stages),
            ("V_STAGES", v_stages),
            ("CODE_STAGES", code_stages),
            ("OVERLAP", True),
            ("PING_PONG", self.groups > 1),
            ("PAGED", self.paged),
            ("SHARED_BYTES", used + self.keys * (k_stages * k_row + v_stages * v_row + code_stages * code_rows)),
            *self.job_shape.constants(),
            *self.flags.constants(),
            *self._registers(),
        )


# By the larger head size: the groups, the keys of a tile, and the stages of Q.
_PLAIN = {
    64: {(3, 128, 2): 1.0, (3, 64, 2): 1.09},
    128: {(2, 128, 2): 1.09, (3, 64, 2): 1.0},
    192: {(2, 96, 1): 0.92, (2, 64, 2): 0.92},
    256: {(2, 64, 1): 1.0, (2, 32, 2): 1.35},
}
"""Each has its time for a score. Small tiles start sooner, and a third group or a second Q hides the ends of jobs."""
_USUAL = {size: next(iter(shapes)) for size, shapes in _PLAIN.items()}
_WITH_MODIFIERS = {128: (2, 128, 2), 256: (2, 64, 1)}
_WITH_FEW_QUERIES = {128: (1, 128, 2), 256: (1, 64, 2)}
"""A bias or functions come with few queries, so one group has them all, and the registers for them."""
_WITH_BIAS = {128: (1, 128, 2), 256: (1, 64, 1)}
_FP8 = {64: (2, 128, 2), 128: (2, 128, 1), 256: (1, 64, 1)}
_FP8_WITH_FEW_QUERIES = {128: (1, 128, 2), 256: (1, 64, 1)}


def tiles_for(head_dim: int, value_dim: int, flags: Flags = PLAIN, fp8_cache: bool = False) -> RaggedTiles:
    if flags.bias:
        table = _WITH_BIAS
    elif flags.has_functions:
        table = _FP8_WITH_FEW_QUERIES if fp8_cache else _WITH_FEW_QUERIES
    else:
        table = _FP8 if fp8_cache else _WITH_MODIFIERS if flags.per_score else _USUAL
    return RaggedTiles(head_dim, value_dim, *for_size(table, max(head_dim, value_dim)), flags, fp8_cache)


def _suits_two_blocks(problem: Problem, tiles: RaggedTiles) -> bool:
    """A second block covers the ends of many FP8 jobs. Under a mask, one group cannot keep up with small heads."""
    widest = max(tiles.head_dim, tiles.value_dim)
    if tiles.all_narrow:
        waves = (problem.sequences or problem.batch) * problem.kv_heads / problem.device.multiprocessors
        return widest <= 128 and waves >= tuning.LEAST_WAVES_FOR_TWO_BLOCKS
    return tiles.groups == 1 and widest <= 64 and not tiles.fp8_cache


def ragged_tiles(problem: Problem) -> RaggedTiles:
    flags = Flags.of(problem, backward=False)
    if problem.bias is not None:  # what it hides becomes bits, and a boolean one says no more than that
        flags = flags._replace(tiled=True, bias_by_key=False, bias=problem.bias.dtype.is_floating_point)
    tiles = tiles_for(problem.head_dim, problem.value_dim, flags, problem.fp8_cache)
    tiles = tiles._replace(paged=problem.table_width > 0, invariant=problem.deterministic)
    if tiles.invariant:
        return tiles
    bounds = bucket_bounds(problem)
    estimates = Estimates(bounds)
    has_few_rows = bounds.max_q_len * bounds.heads <= NARROW_ROWS * bounds.kv_heads
    if tiles.fp8_cache and has_few_rows and not flags.has_functions:
        tiles = tiles._replace(groups=1, q_stages=1, all_narrow=True)
    if _suits_two_blocks(bounds, tiles) and estimates.memory >= tuning.LEAST_CLOCKS_FOR_TWO_BLOCKS:
        return tiles._replace(resident_blocks=2)
    alternatives = tiles.alternatives()
    if len(alternatives) == 1:
        return tiles
    return min(alternatives, key=lambda each: estimates.ragged(each.tiling))
