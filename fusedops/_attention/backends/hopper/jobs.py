"""The host side of `csrc/fmha/jobs/`: the launches before and after a kernel whose work is planned on the device."""

from __future__ import annotations

import ctypes as C
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime import launch, params
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Constants, Variant
from ...._runtime.device import Device
from ...._runtime.params import FLOAT, INT, INT64, POINTER, fields
from ...call import Call, Outputs, outputs_of
from ...mask import Band
from ...plans.buckets import bucket_bounds
from ...problem import Problem
from . import check_sequences, tuning
from .check_sequences import SequenceCheck, sequence_addresses
from .modifiers import Flags
from .operands import BandBounds, Divisor, Strided

RUN_KEYS = 16
"""TMA copies this many keys at a time."""
PLAN_WARPS = (4, 16)
_MERGE_WARPS, _ALIKE_THREADS = 8, 128
_HEADER_BYTES, _ENTRY_BYTES, _MERGED_ROW_BYTES = 32, 48, 16
_MOST_WAVES = 4
"""The planner gives each block at most this many split jobs."""


class Table(C.Structure):
    _fields_ = fields(workspace=POINTER, units_at=INT64, merged_at=INT64, partials_at=INT64)


class Schedule(C.Structure):
    _fields_ = fields(
        table=Table, group=Divisor, kv_heads=Divisor, heads=INT, is_dense=INT, shares_keys=INT, band=BandBounds
    )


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
        batch=SequenceCheck,
        costs=Costs,
        blocks=INT,
        most_units=INT,
        most_partials=INT,
        section_tiles=INT,
        least_part_tiles=INT,
    )


class _AlikeParams(C.Structure):
    _fields_ = fields(schedule=Schedule, batch=SequenceCheck)


class _MergeParams(C.Structure):
    _fields_ = fields(table=Table, results=Results, check=SequenceCheck)


def memory_clocks(device: Device, byte_count: float) -> float:
    """A multiprocessor takes this long to read so many bytes, while all the others read too."""
    return byte_count * device.multiprocessors * tuning.CLOCK_RATE / (device.bandwidth * tuning.SHARE_OF_BANDWIDTH)


class JobShape(NamedTuple):
    rows: int
    keys: int
    """In a tile."""
    invariant: bool
    """A sequence's result must not depend on its batch."""
    groups_per_row: int = 1
    """The warpgroups that share the columns of the output."""

    def constants(self) -> Constants:
        return ("JOB_ROWS", self.rows), ("KEYS", self.keys), ("INVARIANT", self.invariant)


class Listed(NamedTuple):
    """Each sequence is one query of top-k attention, whose pages are its list. Those have been checked."""

    shares_keys: bool


def result_constants(dtype: torch.dtype, value_dim: int, flags: Flags) -> Constants:
    """The constants of `results.cuh` that are not flags."""
    base_e = flags.bias or flags.score is not None
    return ("RESULT_IS_BF16", dtype == torch.bfloat16), ("VALUE_DIM", value_dim), ("BASE_E", base_e)


@functools.cache
def plan_variant(shape: JobShape, warps: int) -> Variant:
    headers = (params.header(_PlanParams), check_sequences.HEADER)
    return Variant("fmha/jobs/plan.cu", "fusedops_fmha_plan", (*shape.constants(), ("WARPS", warps)), headers)


@functools.cache
def plan_alike_variant(shape: JobShape) -> Variant:
    headers = (params.header(_AlikeParams), check_sequences.HEADER)
    return Variant("fmha/jobs/plan_alike.cu", "fusedops_fmha_plan_alike", (("JOB_ROWS", shape.rows),), headers)


@functools.cache
def merge_variant(dtype: torch.dtype, value_dim: int, flags: Flags, few_rows: bool) -> Variant:
    """With few rows, each may have many parts, and the merge is as slow as the loads that follow each other."""
    strips = 1 if few_rows else ceil_div(value_dim, 128)
    constants = (
        ("ELEMENT", "f16"),
        *result_constants(dtype, value_dim, flags),
        ("SINKS", flags.sinks),
        ("SCORE", flags.score is not None),
        ("AT_ONCE", 16 if few_rows else max(4 // strips, 2)),
        ("STRIPS", strips),
    )
    headers = (params.header(_MergeParams), check_sequences.HEADER)
    return Variant("fmha/jobs/merge.cu", "fusedops_fmha_merge", constants, headers)


def _fit_plan(plan: launch.Launch, problem: Problem) -> None:
    plan.arguments.batch.fit(problem)
    plan.arguments.batch.sequences = problem.sequences or problem.batch


def _fit_merge(merge: launch.Launch, problem: Problem) -> None:
    merge.arguments.results.fit(problem)
    merge.arguments.check.fit(problem)


def _fill_the_card(problem: Problem, shape: JobShape) -> bool:
    """Whether the unsplit jobs of sequences with one token each would leave little of it idle."""
    jobs = problem.sequences * problem.kv_heads * ceil_div(problem.heads // problem.kv_heads, shape.rows)
    return jobs >= tuning.LEAST_FILLING * round_up(jobs, problem.device.multiprocessors)


class Jobs:
    """Plans the jobs of any problem in a length bucket, and merges their parts. `band` is what limits a job's keys."""

    def __init__(
        self,
        problem: Problem,
        band: Band,
        shape: JobShape,
        flags: Flags,
        costs: Costs,
        key_bytes: int,
        listed: Listed | None = None,
    ) -> None:
        are_alike = listed is not None and not shape.invariant and _fill_the_card(problem, shape)
        bounds, device = bucket_bounds(problem), problem.device.ordinal
        processors, group = problem.device.multiprocessors, problem.heads // problem.kv_heads
        sequences = 1 + (bounds.sequences or bounds.batch)
        rows = bounds.batch * bounds.q_len * problem.heads
        most_parts = 1 if are_alike else min(ceil_div(bounds.max_kv_len, shape.keys), processors)
        most_partials = min(rows * most_parts, _MOST_WAVES * processors * shape.rows) if most_parts > 1 else 0
        most_units = sequences + (rows + most_partials) // (shape.rows * problem.kv_heads)
        most_units += min(sequences * most_parts, most_partials // problem.heads)
        self.blocks = min(most_units * problem.kv_heads, processors)
        self.first_scratch = most_partials

        units_at = _HEADER_BYTES + _ENTRY_BYTES * sequences
        merged_at = round_up(units_at + 4 * most_units, 32)
        most_merged = min(rows, most_partials // 2)
        partials_at = round_up(merged_at + _MERGED_ROW_BYTES * most_merged, 32)
        partial_rows = most_partials + shape.invariant * self.blocks * shape.rows * shape.groups_per_row
        self._workspace_floats = partials_at // 4 + partial_rows * (problem.value_dim + 8)
        table = Table(None, units_at, merged_at, partials_at)
        self.schedule = Schedule(
            table=table,
            group=Divisor.of(group),
            kv_heads=Divisor.of(problem.kv_heads),
            heads=problem.heads,
            is_dense=problem.packing is None,
            shares_keys=listed is not None and listed.shares_keys,
            band=BandBounds.of(band),
        )
        self._has_stats = flags.score is not None
        self._merge = None
        if are_alike:
            self._plan = launch.Launch(
                launch.load(plan_alike_variant(shape), device),
                _AlikeParams(self.schedule),
                blocks=ceil_div(sequences, _ALIKE_THREADS),
                threads=_ALIKE_THREADS,
                pointers=("schedule.table.workspace", "batch.kv_len"),
                dependent=True,
                fit=_fit_plan,
            )
            return

        plan_arguments = _PlanParams(
            schedule=self.schedule,
            batch=SequenceCheck.of(problem),
            costs=costs,
            blocks=processors,
            most_units=most_units,
            most_partials=most_partials,
            section_tiles=tuning.L2_SECTION_BYTES // (key_bytes * shape.keys),
            least_part_tiles=ceil_div(tuning.LEAST_INVARIANT_PART_CLOCKS, round(costs.block_tile)),
        )
        plan_warps = PLAN_WARPS[sequences > tuning.MOST_SEQUENCES_OF_A_SMALL_PLAN]
        self._plan = launch.Launch(
            launch.load(plan_variant(shape, plan_warps), device),
            plan_arguments,
            blocks=1,
            threads=32 * plan_warps,
            pointers=("schedule.table.workspace", "batch.q_start", "batch.kv_start", "batch.kv_len", "batch.pages"),
            dependent=True,
            fit=_fit_plan,
        )

        strips = most_merged * ceil_div(problem.value_dim, 128)
        few_rows = strips <= 2 * processors * _MERGE_WARPS
        merge_blocks = min(ceil_div(strips, 2), (2 if few_rows else 6) * processors)
        self._merge = launch.Launch(
            launch.load(merge_variant(problem.dtype, problem.value_dim, flags, few_rows), device),
            _MergeParams(table=table, check=SequenceCheck.of(problem)),
            blocks=max(merge_blocks, min(bounds.sequences, processors), 1),
            threads=32 * _MERGE_WARPS,
            pointers=("table.workspace", *Results.POINTERS, *SequenceCheck.POINTERS),
            dependent=True,
            fit=_fit_merge,
        )

    def allocate(self, problem: Problem, call: Call, out: Tensor | None) -> tuple[Outputs, Tensor, dict[str, int]]:
        """Returns the results, the workspace, and the addresses of both and of the sequences. Sinks are left to add."""
        q, batch, q_len, heads = call.q, problem.batch, problem.q_len, problem.heads
        if out is None and problem.heads_first:
            out = q.new_empty_strided((batch, q_len, heads, problem.value_dim), problem.out_strides)
        elif out is None:
            out = q.new_empty(batch, q_len, heads, problem.value_dim)
        lse = q.new_empty(batch, heads, q_len, dtype=torch.float32) if problem.needs_lse else None
        stats = q.new_empty(2, batch, heads, q_len, dtype=torch.float32) if self._has_stats else None
        workspace = q.new_empty(self._workspace_floats, dtype=torch.float32)
        addresses = {
            "out": out.data_ptr(),
            "lse": 0 if lse is None else lse.data_ptr(),
            "softmax_stats": 0 if stats is None else stats.data_ptr(),
            "sinks": 0,
            "workspace": workspace.data_ptr(),
            **sequence_addresses(call.mask.seqs),
        }
        return outputs_of((out, lse, None, stats)), workspace, addresses

    def launch_around(self, attention: launch.Launch, stream: int, addresses: dict[str, int], problem: Problem) -> None:
        self._plan(stream, addresses, problem)
        attention(stream, addresses, problem)
        if self._merge is not None:
            self._merge(stream, addresses, problem)
