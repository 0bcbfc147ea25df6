"""The host side of `csrc/fmha/jobs/`: the launches before and after a kernel whose work is planned on the device."""

from __future__ import annotations

import ctypes as C
import enum
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime import job_counters, launch, params
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Constants, Variant
from ...._runtime.params import FLOAT, INT, INT64, POINTER, fields
from ...call import Call, Outputs, outputs_of
from ...mask import PACKED, PAGED_GAPPY, Band
from ...plans.buckets import bucket_bounds
from ...problem import Problem
from . import check_sequences, tuning
from .check_sequences import SequenceCheck, sequence_addresses
from .estimates import Estimates, Tiling
from .modifiers import Flags
from .operands import BandBounds, Divisor, Strided

RUN_KEYS = 16
"""TMA copies this many keys at a time."""
PLAN_WARPS = (4, 16)
_MERGE_WARPS = 8
_HEADER_BYTES, _ENTRY_BYTES, _MERGED_ROW_BYTES = 32, 48, 16
_MOST_WAVES = 4
"""The planner gives each block at most this many split jobs."""


class Table(C.Structure):
    _fields_ = fields(workspace=POINTER, units_at=INT64, merged_at=INT64, partials_at=INT64)


class Batch(C.Structure):
    _fields_ = fields(
        q_start=POINTER,
        kv_start=POINTER,
        kv_len=POINTER,
        sequences=INT,
        q_rows=INT,
        positions=INT,
        max_kv_len=INT,
        ends_given=INT,
        padding=INT,
    )
    POINTERS = ("schedule.batch.q_start", "schedule.batch.kv_start", "schedule.batch.kv_len")

    def fit(self, problem: Problem) -> None:
        self.sequences, self.q_rows = problem.sequences or problem.batch, problem.q_len
        self.positions = problem.max_kv_len if problem.table_width else problem.kv_len
        self.max_kv_len = problem.max_kv_len


class HostPlan(C.Structure):
    _fields_ = fields(counter=POINTER, q_len=INT, row_tiles=INT, parts=INT, section_heads=INT)


class Schedule(C.Structure):
    _fields_ = fields(
        table=Table,
        batch=Batch,
        plan=HostPlan,
        group=Divisor,
        kv_heads=Divisor,
        heads=INT,
        is_dense=INT,
        shares_keys=INT,
        band=BandBounds,
    )
    POINTERS = ("schedule.table.workspace", "schedule.plan.counter", *Batch.POINTERS)

    def fit(self, problem: Problem, job_rows: int) -> None:
        self.batch.fit(problem)
        self.plan.q_len = problem.max_q_len
        self.plan.row_tiles = ceil_div(problem.max_q_len * self.group.value, job_rows)


class Results(C.Structure):
    _fields_ = fields(out=Strided, lse=POINTER, softmax_stats=POINTER, sinks=POINTER, batch=INT, heads=INT, q_rows=INT)
    POINTERS = ("results.out.data", "results.lse", "results.softmax_stats", "results.sinks")

    def fit(self, problem: Problem) -> None:
        self.batch, self.heads, self.q_rows = problem.batch, problem.heads, problem.q_len
        self.out.set(problem.out_strides)


class PageTable(C.Structure):
    _fields_ = fields(pages=POINTER, page_size=Divisor, width=INT, last_page=INT)

    @classmethod
    def of(cls, problem: Problem) -> PageTable:
        return cls(page_size=Divisor.of(problem.page_size or 1))

    def fit(self, problem: Problem) -> None:
        self.width = problem.table_width
        self.last_page = problem.kv_len // self.page_size.value - 1


class Costs(C.Structure):
    _fields_ = fields(
        block_tile=FLOAT,
        least_tile=FLOAT,
        narrow_tile=FLOAT,
        memory_tile=FLOAT,
        job=FLOAT,
        partial_row=FLOAT,
        merge=FLOAT,
    )


class _PlanParams(C.Structure):
    _fields_ = fields(
        schedule=Schedule,
        costs=Costs,
        blocks=INT,
        most_units=INT,
        most_partials=INT,
        section_tiles=INT,
        least_part_tiles=INT,
    )


class _MergeParams(C.Structure):
    _fields_ = fields(table=Table, results=Results, check=SequenceCheck, host_parts=INT, padding=INT)


class Planning(enum.Enum):
    ON_DEVICE = enum.auto()
    EVEN = enum.auto()
    """The host plans the jobs, since it knows that all sequences have the same number of queries."""
    FEW = enum.auto()
    """The host chooses the parts, and each block counts the jobs of a few sequences for itself."""


class JobShape(NamedTuple):
    rows: int
    keys: int
    """In a tile."""
    invariant: bool
    """A sequence's result must not depend on its batch."""
    planning: Planning = Planning.ON_DEVICE
    groups_per_row: int = 1
    """The warpgroups that share the columns of the output."""

    def constants(self) -> Constants:
        planning = (("EVEN", self.planning is Planning.EVEN), ("FEW", self.planning is Planning.FEW))
        return ("JOB_ROWS", self.rows), ("KEYS", self.keys), ("INVARIANT", self.invariant), *planning


class Listed(NamedTuple):
    """Each sequence is one query of top-k attention, whose pages are its list. Those have been checked."""

    shares_keys: bool


def planning_for(problem: Problem, listed: Listed | None, tiling: Tiling | None = None) -> Planning:
    """A kernel that can count the jobs of a few sequences gives its tiling."""
    if problem.deterministic:  # a sequence must be split as it would be in any other batch, which the planner knows
        return Planning.ON_DEVICE
    if problem.packing is None or listed is not None:
        return Planning.EVEN
    skips_planner = tiling is not None and Estimates(bucket_bounds(problem)).skips_planner(tiling)
    return Planning.FEW if skips_planner else Planning.ON_DEVICE


def result_constants(dtype: torch.dtype, value_dim: int, flags: Flags) -> Constants:
    """The constants of `results.cuh` that are not flags."""
    base_e = flags.bias or flags.score is not None
    return ("RESULT_IS_BF16", dtype == torch.bfloat16), ("VALUE_DIM", value_dim), ("BASE_E", base_e)


@functools.cache
def plan_variant(shape: JobShape, warps: int) -> Variant:
    headers = (params.header(_PlanParams),)
    return Variant("fmha/jobs/plan.cu", "fusedops_fmha_plan", (*shape.constants(), ("WARPS", warps)), headers)


@functools.cache
def merge_variant(dtype: torch.dtype, value_dim: int, flags: Flags, few_rows: bool, invariant: bool = False) -> Variant:
    """With few rows, each may have many parts, and the merge is as slow as the loads that follow each other."""
    strips = 1 if few_rows else ceil_div(value_dim, 128)
    constants = (
        ("ELEMENT", "f16"),
        *result_constants(dtype, value_dim, flags),
        ("SINKS", flags.sinks),
        ("SCORE", flags.score is not None),
        ("AT_ONCE", 16 if few_rows else max(4 // strips, 2)),
        ("STRIPS", strips),
        ("TEAMS", few_rows and not invariant),
    )
    headers = (params.header(_MergeParams), check_sequences.HEADER)
    return Variant("fmha/jobs/merge.cu", "fusedops_fmha_merge", constants, headers)


def _fit_plan(plan: launch.Launch, problem: Problem) -> None:
    plan.arguments.schedule.batch.fit(problem)


def _fit_merge(merge: launch.Launch, problem: Problem) -> None:
    merge.arguments.results.fit(problem)
    merge.arguments.check.fit(problem)


def host_parts(bounds: Problem, band: Band, tiling: Tiling) -> int:
    clocks = Estimates(bounds, band).ragged_by_parts(tiling)
    return min(clocks, key=clocks.__getitem__)


def _merge_launch(
    bounds: Problem, flags: Flags, arguments: _MergeParams, most_rows: int, checks: bool
) -> launch.Launch:
    processors, strips = bounds.device.multiprocessors, most_rows * ceil_div(bounds.value_dim, 128)
    few_rows = strips <= 2 * processors * _MERGE_WARPS
    blocks = min(strips, (2 if few_rows else 6) * processors)
    variant = merge_variant(bounds.dtype, bounds.value_dim, flags, few_rows, bounds.deterministic)
    return launch.Launch(
        launch.load(variant, bounds.device.ordinal),
        arguments,
        blocks=max(blocks, min(bounds.sequences, processors) * checks, 1),
        threads=32 * _MERGE_WARPS,
        pointers=("table.workspace", *Results.POINTERS, *SequenceCheck.POINTERS * checks),
        dependent=True,
        fit=_fit_merge,
    )


class Jobs:
    """Plans the jobs of any problem in a length bucket, and merges their parts. `band` is what limits a job's keys."""

    def __init__(
        self,
        problem: Problem,
        kernel: launch.LoadedKernel,
        band: Band,
        shape: JobShape,
        tiling: Tiling,
        flags: Flags,
        costs: Costs,
    ) -> None:
        self.schedule = Schedule(
            batch=Batch(ends_given=problem.packing is not None and problem.packing.layout in (PACKED, PAGED_GAPPY)),
            group=Divisor.of(problem.heads // problem.kv_heads),
            kv_heads=Divisor.of(problem.kv_heads),
            heads=problem.heads,
            is_dense=problem.packing is None,
            band=BandBounds.of(band),
        )
        self._has_stats = flags.score is not None
        self._plan: launch.Launch | None = None
        self._merge: launch.Launch | None = None
        self._counters: job_counters.Counters | None = None
        self.first_scratch = 0
        bounds = bucket_bounds(problem)
        key_bytes = (bounds.head_dim + (0 if bounds.latent else bounds.value_dim)) * bounds.key_dtype.itemsize
        section_tiles = tuning.L2_SECTION_BYTES // (key_bytes * shape.keys)
        if shape.planning is Planning.ON_DEVICE:
            self._plan_on_device(bounds, shape, flags, costs, section_tiles)
        else:
            self._plan_here(bounds, kernel, shape, flags, host_parts(bounds, band, tiling), section_tiles)

    def _plan_here(
        self,
        bounds: Problem,
        kernel: launch.LoadedKernel,
        shape: JobShape,
        flags: Flags,
        parts: int,
        section_tiles: int,
    ) -> None:
        self.schedule.fit(bounds, shape.rows)
        plan, rows = self.schedule.plan, bounds.batch * bounds.q_len * bounds.heads
        plan.parts = parts
        plan.section_heads = max(section_tiles * parts // max(ceil_div(bounds.max_kv_len, shape.keys), 1), 1)
        reads_lengths = shape.planning is Planning.FEW
        if reads_lengths:
            most_tiles = rows // (shape.rows * bounds.kv_heads) + bounds.sequences + 1
        else:
            most_tiles = self.schedule.batch.sequences * plan.row_tiles
        most_jobs = most_tiles * parts * bounds.kv_heads
        self.blocks = min(most_jobs, bounds.device.multiprocessors)
        self._workspace_floats = rows * parts * (bounds.value_dim + 8) if parts > 1 else 0
        if most_jobs > self.blocks:
            self._counters = job_counters.of(kernel)
        if parts > 1 or reads_lengths:
            arguments = _MergeParams(check=SequenceCheck.of(bounds), host_parts=parts)
            self._merge = _merge_launch(bounds, flags, arguments, rows * (parts > 1), checks=reads_lengths)

    def _plan_on_device(self, bounds: Problem, shape: JobShape, flags: Flags, costs: Costs, section_tiles: int) -> None:
        processors, sequences = bounds.device.multiprocessors, 1 + (bounds.sequences or bounds.batch)
        rows = bounds.batch * bounds.q_len * bounds.heads
        most_parts = min(ceil_div(bounds.max_kv_len, shape.keys), processors)
        most_partials = min(rows * most_parts, _MOST_WAVES * processors * shape.rows) if most_parts > 1 else 0
        most_units = sequences + (rows + most_partials) // (shape.rows * bounds.kv_heads)
        most_units += min(sequences * most_parts, most_partials // bounds.heads)
        self.blocks = min(most_units * bounds.kv_heads, processors)
        self.first_scratch = most_partials

        units_at = _HEADER_BYTES + _ENTRY_BYTES * sequences
        merged_at = round_up(units_at + 4 * most_units, 32)
        most_merged = min(rows, most_partials // 2)
        partials_at = round_up(merged_at + _MERGED_ROW_BYTES * most_merged, 32)
        partial_rows = most_partials + shape.invariant * self.blocks * shape.rows * shape.groups_per_row
        self._workspace_floats = partials_at // 4 + partial_rows * (bounds.value_dim + 8)
        self.schedule.table = table = Table(None, units_at, merged_at, partials_at)

        plan_arguments = _PlanParams(
            schedule=self.schedule,
            costs=costs,
            blocks=processors,
            most_units=most_units,
            most_partials=most_partials,
            section_tiles=section_tiles,
            least_part_tiles=ceil_div(tuning.LEAST_INVARIANT_PART_CLOCKS, round(costs.block_tile)),
        )
        plan_warps = PLAN_WARPS[sequences > tuning.MOST_SEQUENCES_OF_A_SMALL_PLAN]
        self._plan = launch.Launch(
            launch.load(plan_variant(shape, plan_warps), bounds.device.ordinal),
            plan_arguments,
            blocks=1,
            threads=32 * plan_warps,
            pointers=("schedule.table.workspace", *Batch.POINTERS),
            dependent=True,
            fit=_fit_plan,
        )
        merge_arguments = _MergeParams(table=table, check=SequenceCheck.of(bounds))
        self._merge = _merge_launch(bounds, flags, merge_arguments, most_merged, checks=True)

    def allocate(
        self, problem: Problem, call: Call, out: Tensor | None
    ) -> tuple[Outputs, Tensor | None, dict[str, int]]:
        """Returns the results, the workspace, and the addresses of both and of the sequences. Sinks are left to add."""
        q, batch, q_len, heads = call.q, problem.batch, problem.q_len, problem.heads
        if out is None and problem.heads_first:
            out = q.new_empty_strided((batch, q_len, heads, problem.value_dim), problem.out_strides)
        elif out is None:
            out = q.new_empty(batch, q_len, heads, problem.value_dim)
        lse = q.new_empty(batch, heads, q_len, dtype=torch.float32) if problem.needs_lse else None
        stats = q.new_empty(2, batch, heads, q_len, dtype=torch.float32) if self._has_stats else None
        workspace = q.new_empty(self._workspace_floats, dtype=torch.float32) if self._workspace_floats else None
        addresses = {
            "out": out.data_ptr(),
            "lse": 0 if lse is None else lse.data_ptr(),
            "softmax_stats": 0 if stats is None else stats.data_ptr(),
            "sinks": 0,
            "workspace": 0 if workspace is None else workspace.data_ptr(),
            "counter": 0,
            **sequence_addresses(call.mask.seqs),
        }
        return outputs_of((out, lse, None, stats)), workspace, addresses

    def launch_around(self, attention: launch.Launch, stream: int, addresses: dict[str, int], problem: Problem) -> None:
        if self._plan is not None:
            self._plan(stream, addresses, problem)
        if self._counters is not None:
            addresses["counter"], _counter = self._counters.take(stream)
        attention(stream, addresses, problem)
        if self._merge is not None:
            self._merge(stream, addresses, problem)
