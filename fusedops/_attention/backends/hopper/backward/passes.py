"""One launch of `csrc/fmha/backward/kernel.cu`, whose `config.cuh` explains the terms."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ....._runtime import launch, params
from ....._runtime.arithmetic import ceil_div
from ....._runtime.compiler import Constants, Variant
from ....._runtime.driver import MapLayout
from ....._runtime.params import FLOAT, INT, INT64, POINTER, TENSOR_MAP, fields
from ....call import Call
from ....mask import FULL
from ....problem import Problem
from ....strides import Strides
from .. import guard, modifiers, tuning
from ..block_mask import tile_mask
from ..block_mask.tile_mask import TileMask
from ..function_source import score_header, with_captured
from ..modifiers import ModifierParams, RowBits
from ..operands import ELEMENTS, Strided, map_layout
from ..schedule import Jobs, Order, Schedule
from .splits import INTO_PARTS, INTO_SUMS, UNSPLIT, Splits
from .tiles import (
    DQ_IN_PLACE,
    DQ_SUMMED,
    LOADED,
    NO_DQ,
    RECOMPUTED,
    STORED,
    WEIGHTS_REPLACED,
    WEIGHTS_STORED,
    BackwardTiles,
)
from .workspace import DsLayout, HeadChunks, gradient_heads

_MODES = params.enumeration(
    "generated/backward_modes.cuh",
    NO_DQ=NO_DQ,
    DQ_SUMMED=DQ_SUMMED,
    DQ_IN_PLACE=DQ_IN_PLACE,
    RECOMPUTED=RECOMPUTED,
    STORED=STORED,
    LOADED=LOADED,
    WEIGHTS_STORED=WEIGHTS_STORED,
    WEIGHTS_REPLACED=WEIGHTS_REPLACED,
    UNSPLIT=UNSPLIT,
    INTO_SUMS=INTO_SUMS,
    INTO_PARTS=INTO_PARTS,
    BIAS_STORED=modifiers.STORED,
    BIAS_ADDED=modifiers.ADDED,
)


_FIELDS = fields(
    fixed1=TENSOR_MAP,
    fixed2=TENSOR_MAP,
    stream1=TENSOR_MAP,
    stream2=TENSOR_MAP,
    out=TENSOR_MAP,
    bias=TENSOR_MAP,
    dk_or_dq=Strided,
    dv=Strided,
    dq=Strided,
    dk_sums=POINTER,
    dv_sums=POINTER,
    q_sums=POINTER,
    lse_log2=POINTER,
    deltas=POINTER,
    statistics_operand=POINTER,
    q_partials=POINTER,
    row_states=POINTER,
    finished=POINTER,
    schedule=Schedule,
    q_heads=INT,
    heads_per_kv=INT,
    gradient_heads=INT,
    heads_per_job=INT,
    head_splits=INT,
    row_splits=INT,
    most_finished=INT,
    partial_steps=INT,
    overlaps=INT,
    padding=INT,
    scale=FLOAT,
    scale_log2=FLOAT,
    modifiers=ModifierParams,
    lse_corrections=POINTER,
    chunk=INT64,
    job_heads=INT,
    all_job_heads=INT,
    ds_buffer=POINTER,
    ds_layout=DsLayout,
    d_bias=POINTER,
    d_bias_strides=INT64 * 4,
    mask=TileMask,
    listed=RowBits,
)


_POINTERS = (
    *("dk_or_dq.data", "dv.data", "dq.data"),
    *(
        "dk_sums",
        "dv_sums",
        "q_sums",
        "lse_log2",
        "deltas",
        "statistics_operand",
        "q_partials",
        "row_states",
        "finished",
    ),
    *Jobs.POINTERS,
    Jobs.GATE,
)
_MODIFIER_POINTERS = ("lse_corrections", "d_bias", *ModifierParams.POINTERS)

# Which tensor plays each of the kernel's roles.
_KEY_SUMS = {"dk_sums": "k_sums", "dv_sums": "v_sums"}
_SPLIT_SUMS = {"dk_sums": "split_q_sums", "dv_sums": "v_sums"}
_OVER_KEYS = {"fixed1": "k", "fixed2": "v", "stream1": "q", "stream2": "d_out", "dk_or_dq": "dk", **_KEY_SUMS}
_OVER_QUERIES = {"fixed1": "q", "fixed2": "d_out", "stream1": "k", "stream2": "v", "dk_or_dq": "dq", **_SPLIT_SUMS}
_WITH_OWN_STATISTICS = {"lse_log2": "lse", "deltas": "d_lse", **_OVER_KEYS}
_WITH_SOFTMAX_STATS = {"lse_log2": "row_max", "lse_corrections": "log_row_sum"}


class Layouts(NamedTuple):
    """A problem, and the strides that it does not hold."""

    problem: Problem
    out: Strides
    d_out: Strides
    dq: Strides
    dk: Strides
    dv: Strides
    d_bias: Strides


class ListedJobs(NamedTuple):
    table: int
    counter: int
    memory: torch.Tensor | None


def query_blocks(problem: Problem) -> int:
    """A bound on the blocks of 64 queries over all heads, wherever sequences start."""
    return problem.batch * problem.heads * (problem.q_len // 64 + problem.sequences + 1)


def partial_steps(problem: Problem, tiles: BackwardTiles, splits: Splits) -> int:
    """The steps of the longest job, if its dQ must wait for a further tile of keys."""
    if tiles.fused_dq != DQ_IN_PLACE or problem.max_kv_len <= 64 * tiles.groups:
        return 0
    heads_per_job = problem.heads // (gradient_heads(problem) * splits.head_splits)
    return heads_per_job * ceil_div(ceil_div(problem.max_q_len, tiles.stream_rows), splits.row_splits)


def partial_words(problem: Problem, tiles: BackwardTiles, splits: Splits) -> int:
    """Returns the workspace for those steps in every block: see `csrc/fmha/backward/partial.cuh`."""
    blocks = problem.device.multiprocessors
    if problem.packing is None:
        blocks = min(blocks, problem.batch * gradient_heads(problem) * splits.head_splits * splits.row_splits)
    columns = 64 if tiles.parts > 1 else problem.head_dim
    dq_tiles = tiles.stream_rows // 64 * tiles.parts
    return blocks * partial_steps(problem, tiles, splits) * dq_tiles * 128 * (columns // 4 + 1)


def _is_ordered(tiles: BackwardTiles, deterministic: bool) -> bool:
    return deterministic and tiles.fused_dq == DQ_SUMMED


def convert_dq_early(tiles: BackwardTiles, deterministic: bool) -> bool:
    return tiles.convert_dq_early and not deterministic and tiles.fused_dq == DQ_SUMMED


@functools.cache
def variant(
    dtype: torch.dtype, tiles: BackwardTiles, split_mode: int, deterministic: bool, in_chunks: bool = False
) -> Variant:
    constants: Constants = (
        ("ELEMENT", ELEMENTS[dtype]),
        ("SPLIT_MODE", split_mode),
        ("ORDERED", _is_ordered(tiles, deterministic)),
        ("IN_CHUNKS", in_chunks or tiles.scores != RECOMPUTED),
        *tiles._replace(convert_dq_early=convert_dq_early(tiles, deterministic)).constants(),
    )
    captured, function = score_header(tiles.flags.score, backward=True)
    headers = (params.header(with_captured(_FIELDS, captured)), _MODES, function)
    return Variant("fmha/backward/kernel.cu", "fusedops_fmha_backward", constants, headers)


def _order(problem: Problem, tiles: BackwardTiles, heads: int, heads_per_job: int) -> Order:
    """Orders unequal jobs. A head's jobs must start close together, to find each other's rows and sums in L2."""
    fixed_rows = 64 * tiles.groups
    row_bytes = 2 * (problem.head_dim + problem.value_dim) + (4 * problem.head_dim if tiles.fused_dq else 0)
    tiles_per_head = ceil_div(max(problem.max_kv_len if tiles.over_keys else problem.max_q_len, 1), fixed_rows)
    if _is_ordered(tiles, problem.deterministic):
        # In a section of few heads, short jobs start beside the long ones and wait for their turn behind them.
        jobs = problem.batch * heads * tiles_per_head
        largest_section = tuning.MOST_WAVES_IN_ONE_SECTION * problem.device.multiprocessors
        if problem.band != FULL and jobs <= largest_section:
            return Order(section_tiles=largest_section)
        return Order.in_sections(problem, fixed_rows * row_bytes // 2)
    if tiles.flags.tiled:
        return Order.in_sections(problem, fixed_rows * row_bytes)
    longest_run = tuning.LONGEST_RUN if tiles.fused_dq == DQ_SUMMED else 1  # see `IN_RUNS` in the kernel
    # The longest job takes twice the mean, so two waves even out the finish. They are rounded to whole heads.
    return Order.in_sections(problem, 2 * fixed_rows * row_bytes)._replace(
        last_section_tiles=2 * problem.device.multiprocessors + (tiles_per_head - 1) // 2,
        run_tiles=min(heads_per_job, ceil_div(tiles_per_head, tuning.LEAST_RUNS), longest_run),
    )


def _jobs(problem: Problem, tiles: BackwardTiles, kernel: launch.LoadedKernel, heads: int, heads_per_job: int) -> Jobs:
    packed, ordered = problem.packing is not None, _is_ordered(tiles, problem.deterministic)
    whole_heads, fixed_rows = tiles.fused_dq == DQ_IN_PLACE, 64 * tiles.groups
    # Sections put jobs that wait for each other far apart, besides putting long ones first.
    uneven = ordered or tiles.flags.tiled or ((packed or problem.band != FULL) and not whole_heads)
    return Jobs(
        problem,
        kernel,
        heads=heads,
        tile_rows=0 if whole_heads else fixed_rows,
        over_keys=tiles.over_keys,
        order=_order(problem, tiles, heads, heads_per_job) if uneven else Order(),
        uneven=uneven or (packed and problem.max_q_len > 256),
        ordered=ordered,
        follows_own_kernel=not whole_heads,
    )


def _maps(tiles: BackwardTiles, layouts: Layouts, roles: dict[str, str]) -> dict[str, MapLayout]:
    problem = layouts.problem
    q_shape, k_shape, v_shape = problem.shapes
    q, k, v = problem.operands
    out_shape = (*q_shape[:3], problem.value_dim)
    tensors = {
        "q": (q_shape, q.strides),
        "k": (k_shape, k.strides),
        "v": (v_shape, v.strides),
        "out": (out_shape, layouts.out),
        "d_out": (out_shape, layouts.d_out),
    }
    fixed_rows = 64 * tiles.groups
    box_rows = {"fixed1": fixed_rows, "fixed2": fixed_rows, "stream1": tiles.stream_rows, "stream2": tiles.stream_rows}
    if tiles.fused_dq == DQ_IN_PLACE:
        box_rows["out"] = tiles.stream_rows
    maps = {
        role: map_layout(*tensors[roles.get(role, role)], problem.packing is not None, rows, tiles.slab)
        for role, rows in box_rows.items()
    }
    if problem.bias is not None:
        maps["bias"] = modifiers.bias_layout(problem, tiles.flags, tiles.stream_rows if tiles.over_keys else fixed_rows)
    return maps


def _fit(tiles: BackwardTiles, roles: dict[str, str], main: launch.Launch, layouts: Layouts) -> None:
    arguments = main.arguments
    arguments.schedule.fit(layouts.problem)
    arguments.dk_or_dq.set(layouts.dk if tiles.over_keys else layouts.dq)
    arguments.dv.set(layouts.dv)
    arguments.dq.set(layouts.dq)
    arguments.d_bias_strides = layouts.d_bias
    main.set_maps(_maps(tiles, layouts, roles))


class Pass:
    """One launch, planned for the bounds of a length bucket. A call gives the layouts of any problem in that bucket."""

    def __init__(
        self, problem: Problem, tiles: BackwardTiles, splits: Splits, chunks: HeadChunks | None, overlaps: bool = False
    ) -> None:
        own_splits = splits.of_pass(tiles.over_keys)
        compiled = variant(problem.dtype, tiles, own_splits.mode, problem.deterministic, chunks is not None)
        kernel = launch.load(compiled, problem.device.ordinal)
        own_statistics = tiles.fused_dq == DQ_IN_PLACE
        roles = _WITH_OWN_STATISTICS if own_statistics else _OVER_KEYS if tiles.over_keys else _OVER_QUERIES
        heads = gradient_heads(problem) if tiles.over_keys else problem.heads
        launched = problem if chunks is None else chunks.one_of(problem)
        jobs_per_head = own_splits.head_splits * own_splits.row_splits
        launched_heads = gradient_heads(launched) if tiles.over_keys else launched.heads
        heads_per_job = problem.heads // (heads * own_splits.head_splits)
        self._jobs = _jobs(launched, tiles, kernel, launched_heads * jobs_per_head, heads_per_job)
        self._captured = score_header(tiles.flags.score, backward=True)[0]
        arguments = with_captured(_FIELDS, self._captured)(
            schedule=self._jobs.schedule,
            q_heads=problem.heads,
            heads_per_kv=problem.heads // problem.kv_heads,
            gradient_heads=heads,
            heads_per_job=heads_per_job,
            head_splits=own_splits.head_splits,
            row_splits=own_splits.row_splits,
            most_finished=query_blocks(launched),
            partial_steps=partial_steps(problem, tiles, splits),
            overlaps=overlaps,
            scale=problem.scale,
            scale_log2=modifiers.scale_log2(problem),
            modifiers=ModifierParams.of(problem),
            listed=RowBits.of(problem),
        )
        pointers = (*_POINTERS, *(_MODIFIER_POINTERS if tiles.flags.per_score else ()), *self._captured.paths)
        if chunks is not None:
            arguments.job_heads = heads * jobs_per_head
            arguments.all_job_heads = problem.batch * heads * jobs_per_head
            arguments.ds_layout = DsLayout.of(problem)
            pointers += ("ds_buffer", "chunk")
        self._build_mask = None
        if tiles.flags.tiled:
            self._build_mask = tile_mask.Builder(problem, tiles.groups, tiles.over_keys)
            arguments.mask = self._build_mask.arguments
            pointers += TileMask.POINTERS
        if tiles.flags.bias or tiles.flags.listed:
            arguments.mask = guard.mask_of(problem)
            pointers += ("mask.seen", *["listed.data"] * tiles.flags.listed)
        self._launch = launch.Launch(
            kernel,
            arguments,
            blocks=min(self._jobs.most, problem.device.multiprocessors),
            threads=128 * (tiles.groups + 1),
            pointers=pointers,
            sources=roles if tiles.flags.score is None else roles | _WITH_SOFTMAX_STATS,
            dependent=problem.packing is not None or not own_statistics,
            fit=functools.partial(_fit, tiles, roles),
        )

    def list_jobs(self, stream: int, call: Call, layouts: Layouts) -> ListedJobs:
        """The result serves every head chunk. The first pass follows those of all passes, which run side by side."""
        addresses: dict[str, int] = {}
        held = self._jobs.prepare(layouts.problem, call.mask, stream, addresses)
        return ListedJobs(addresses["table"], addresses["counter"], held)

    def __call__(self, stream: int, call: Call, addresses: dict[str, int], layouts: Layouts, jobs: ListedJobs) -> None:
        if (functions := call.modifiers.functions) is not None:
            addresses |= self._captured.words(functions.score)
            if self._build_mask is not None:
                _mask = self._build_mask(layouts.problem, functions, call.q, stream, addresses)
        addresses["table"], addresses["counter"], _ = jobs
        self._launch(stream, addresses, layouts)
