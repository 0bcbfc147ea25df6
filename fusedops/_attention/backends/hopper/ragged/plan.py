"""Plans and launches `csrc/fmha/ragged/`."""

from __future__ import annotations

import ctypes as C
import functools

import torch

from ....._runtime import launch, params, torch_private
from ....._runtime.compiler import Variant
from ....._runtime.params import FLOAT, INT, POINTER, TENSOR_MAP, fields
from ....call import Call, Forward, Kernel, Outputs
from ....mask import FULL
from ....problem import Problem, Scale
from .. import jobs, modifiers, tuning
from ..estimates import memory_clocks
from ..function_source import score_header, with_captured
from ..modifiers import ModifierParams, StridedBias
from ..operands import ELEMENTS, Strided, map_layout
from . import visible
from .tiles import RaggedTiles, code_slab, ragged_tiles


class _Scales(C.Structure):
    _fields_ = fields(data=POINTER, sequence_stride=INT, row_stride=INT, head_stride=INT, heads_per_scale=INT)

    @classmethod
    def of(cls, scale: Scale, heads: int) -> _Scales:
        return cls(None, *scale.strides, heads // scale.heads)


_FIELDS = fields(
    k_runs=TENSOR_MAP,
    v_runs=TENSOR_MAP,
    q=Strided,
    k=Strided,
    v=Strided,
    results=jobs.Results,
    schedule=jobs.Schedule,
    table=jobs.PageTable,
    last_sequence=INT,
    kv_rows=INT,
    first_scratch=INT,
    scale_log2=FLOAT,
    modifiers=ModifierParams,
    q_scales=_Scales,
    k_scales=_Scales,
    v_scales=_Scales,
    visibility=visible.Visibility,
    bias=StridedBias,
)
_POINTERS = ("q.data", "k.data", "v.data", "table.pages", *jobs.Schedule.POINTERS, *jobs.Results.POINTERS)
_SCALES = ("q_scales", "k_scales", "v_scales")


@functools.cache
def variant(dtype: torch.dtype, tiles: RaggedTiles) -> Variant:
    """`dtype` is that of the queries and the results."""
    constants = (
        ("ELEMENT", ELEMENTS[torch.float16 if tiles.fp8_cache else dtype]),
        *jobs.result_constants(dtype, tiles.value_dim, tiles.flags),
        *tiles.constants(),
    )
    captured, function = score_header(tiles.flags.score, backward=False)
    headers = (params.header(with_captured(_FIELDS, captured)), function)
    return Variant("fmha/ragged/kernel.cu", "fusedops_fmha_ragged", constants, headers)


def _fit(tiles: RaggedTiles, build_bits: visible.Builder | None, start: launch.Launch, problem: Problem) -> None:
    arguments, maps = start.arguments, {}
    arguments.q.set(problem.operands[0].strides)
    for name, operand, (*outer, dim) in zip("kv", problem.operands[1:], problem.shapes[1:], strict=True):
        strides, columns, slab = operand.strides, dim, tiles.slab
        if tiles.fp8_cache:  # the kernel counts pairs
            strides, columns, slab = tuple(stride // 2 for stride in strides), dim // 2, code_slab(dim)
        getattr(arguments, name).set(strides)
        maps[f"{name}_runs"] = map_layout((*outer, columns), strides, False, jobs.RUN_KEYS, slab)
    start.set_maps(maps)
    arguments.results.fit(problem)
    arguments.table.fit(problem)
    arguments.schedule.fit(problem, tiles.job_shape.rows)
    arguments.last_sequence = (problem.sequences or problem.batch) - 1
    arguments.kv_rows = problem.kv_len
    if problem.scales is not None:
        of_q, of_k, of_v = problem.scales
        arguments.q_scales = _Scales.of(of_q, problem.heads)
        arguments.k_scales = _Scales.of(of_k, problem.kv_heads)
        arguments.v_scales = _Scales.of(of_v, problem.kv_heads)
    if build_bits is not None:
        arguments.visibility, arguments.bias = build_bits.arguments(problem), StridedBias.of(problem)


def _jobs(problem: Problem, tiles: RaggedTiles, kernel: launch.LoadedKernel) -> jobs.Jobs:
    # To the planner, each resident block is a multiprocessor.
    places = problem.device.multiprocessors * tiles.resident_blocks
    problem = problem._replace(device=problem.device._replace(multiprocessors=places))
    columns = problem.head_dim + problem.value_dim
    key_bytes = columns * problem.key_dtype.itemsize
    tile_columns = tiles.keys * max(columns, tuning.LEAST_COLUMNS_COUNTED)
    costs = jobs.Costs(
        block_tile=tile_columns * tuning.CLOCKS_PER_COLUMN,
        least_tile=tile_columns * tuning.LEAST_CLOCKS_PER_COLUMN[tiles.fp8_cache],
        narrow_tile=tile_columns * tuning.NARROW_CLOCKS_PER_COLUMN[tiles.fp8_cache],
        memory_tile=memory_clocks(problem.device, tiles.keys * key_bytes),
        job=tuning.JOB_CLOCKS,
        partial_row=problem.value_dim * tuning.CLOCKS_PER_PARTIAL_FLOAT,
        merge=tuning.MERGE_CLOCKS,
    )
    band = FULL if tiles.flags.tiled else problem.band  # the bits hold the band too
    return jobs.Jobs(problem, kernel, band, tiles.job_shape, tiles.tiling, tiles.flags, costs)


def plan(problem: Problem, tiles: RaggedTiles | None = None, listed: jobs.Listed | None = None) -> Kernel[Forward]:
    tiles = tiles or ragged_tiles(problem)
    tiles = tiles._replace(planning=jobs.planning_for(problem, listed, tiles.tiling))
    device, flags = problem.device.ordinal, tiles.flags
    kernel = launch.load(variant(problem.dtype, tiles), device)
    planned = _jobs(problem, tiles, kernel)
    planned.schedule.shares_keys = listed is not None and listed.shares_keys
    build_bits = visible.Builder(problem, tiles.keys) if flags.tiled else None
    captured = score_header(flags.score, backward=False)[0]
    arguments = with_captured(_FIELDS, captured)(
        schedule=planned.schedule,
        table=jobs.PageTable.of(problem),
        first_scratch=planned.first_scratch,
        scale_log2=modifiers.scale_log2(problem),
        modifiers=ModifierParams.of(problem),
    )
    plain = flags == modifiers.PLAIN
    pointers = [*_POINTERS, *captured.paths]
    pointers += [] if plain else ["modifiers.slopes", "bias.data"]
    pointers += [] if build_bits is None else visible.Visibility.POINTERS
    pointers += [] if problem.scales is None else [f"{name}.data" for name in _SCALES]
    start = launch.Launch(
        kernel,
        arguments,
        blocks=planned.blocks,
        threads=tiles.threads,
        pointers=pointers,
        sources={"k_runs": "k", "v_runs": "v"},
        dependent=True,
        fit=functools.partial(_fit, tiles, build_bits),
    )

    def run(problem: Problem, call: Call, out: torch.Tensor | None = None) -> Outputs:
        q, k, v, _, given, scales = call
        outputs, _workspace, addresses = planned.allocate(problem, call, out)
        addresses["q"], addresses["k"], addresses["v"] = q.data_ptr(), k.data_ptr(), v.data_ptr()
        stream = torch_private.current_stream(device)
        if scales is not None:
            addresses |= launch.addresses_of(dict(zip(_SCALES, scales, strict=False)))
        if not plain:
            alive = modifiers.tensors(given, None)
            addresses |= launch.addresses_of(alive)
            if build_bits is not None:
                _bits = build_bits(problem, call, stream, addresses)
            if given.functions is not None:
                addresses |= captured.words(given.functions.score)
        planned.launch_around(start, stream, addresses, problem)
        return outputs

    return Kernel.resizable(lambda member: functools.partial(run, member), problem)
