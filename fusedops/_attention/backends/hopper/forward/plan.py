"""Plans and launches `csrc/fmha/forward/`."""

from __future__ import annotations

import ctypes as C
import functools

import torch

from ....._runtime import launch, params, torch_private
from ....._runtime.compiler import Constants, Variant
from ....._runtime.driver import MapLayout
from ....._runtime.params import FLOAT, INT, INT64, POINTER, TENSOR_MAP, fields
from ....adapters.modifiers import draw_seed
from ....call import Call, Forward, Kernel, Outputs, outputs_of
from ....functions.records import TILE
from ....mask import FULL
from ....plans.buckets import bucket_bounds
from ....problem import Problem
from ....strides import Operand
from .. import guard, modifiers, tuning
from ..block_mask import tile_mask
from ..block_mask.tile_mask import TileMask
from ..function_source import Captured, score_header, with_captured
from ..halves import Halves
from ..modifiers import ModifierParams, RowBits, SoftcapSeries
from ..operands import ELEMENTS, map_layout
from ..schedule import Jobs, Order, Schedule
from . import fp8, int8
from .tiles import ForwardTiles, forward_tiles

_FIELDS = fields(
    q=TENSOR_MAP,
    k=TENSOR_MAP,
    v=TENSOR_MAP,
    bias=TENSOR_MAP,
    out=POINTER,
    lse=POINTER,
    schedule=Schedule,
    heads_per_kv=INT,
    scale_log2=FLOAT,
    modifiers=ModifierParams,
    q_scales=POINTER,
    k_scales=POINTER,
    v_tile_scales=POINTER,
    q_scale_strides=INT * 3,
    k_scale_strides=INT * 2,
    heads_per_scale=INT,
    last_sequence=INT,
    widening=fp8.Widening,
    tile_scale_strides=INT * 3,
    key_rows=INT,
    series=SoftcapSeries,
    mask=TileMask,
    listed=RowBits,
    softmax_stats=POINTER,
    out_strides=INT64 * 3,
)


_POINTERS = ("out", "lse", *Jobs.POINTERS)
_OPTIONAL_POINTERS = (*ModifierParams.POINTERS, Jobs.GATE, "q_scales", "k_scales", "v_tile_scales")


@functools.cache
def variant(dtype: torch.dtype, tiles: ForwardTiles) -> Variant:
    constants: Constants = (("ELEMENT", ELEMENTS[dtype]), *tiles.constants())
    captured, function = score_header(tiles.flags.score, backward=False)
    headers = (params.header(with_captured(_FIELDS, captured)), function)
    return Variant("fmha/forward/kernel.cu", "fusedops_fmha_forward", constants, headers)


def _arguments(problem: Problem, captured: Captured, jobs: Jobs, widen: fp8.Widener | None) -> C.Structure:
    arguments = with_captured(_FIELDS, captured)(
        schedule=jobs.schedule,
        heads_per_kv=problem.heads // problem.kv_heads,
        scale_log2=modifiers.scale_log2(problem),
        modifiers=ModifierParams.of(problem),
        series=SoftcapSeries.of(problem),
        listed=RowBits.of(problem),
    )
    if problem.scales is not None:
        of_q, of_k, *_ = problem.scales
        arguments.q_scale_strides = of_q.strides
        arguments.k_scale_strides = of_k.strides[::2]
        arguments.tile_scale_strides = of_k.strides
        arguments.key_rows = int8.padded_keys(problem)
        arguments.heads_per_scale = problem.heads // of_q.heads
    if widen is not None:
        arguments.widening = widen.arguments
    return arguments


def _maps(problem: Problem, tiles: ForwardTiles) -> dict[str, MapLayout]:
    packed, slab = problem.packing is not None, tiles.slab
    key_rows = TILE if tiles.flags.tiled else tiles.keys
    batch, q_len, seen, kv_heads = problem.batch, problem.q_len, problem.kv_len, problem.kv_heads
    q, k, v = problem.operands
    if tiles.fp8:  # the kernel reads a widened copy
        v = Operand.contiguous(problem.shapes[2])
    if not packed and problem.band.right is not None:  # keys that no query sees lie outside the maps, unread
        seen = max(problem.band.keys(range(q_len), q_len, seen).stop, 1)
    maps = {
        "q": map_layout((batch, q_len, problem.heads, problem.head_dim), q.strides, packed, 64, slab),
        "k": map_layout((batch, seen, kv_heads, problem.head_dim), k.strides, packed, key_rows, slab),
        "v": map_layout((batch, seen, kv_heads, tiles.value_dim), v.strides, packed, key_rows, slab),
    }
    if tiles.fp8_weights:
        maps |= int8.tile_maps(problem, seen, slab)
    if tiles.flags.bias:
        maps["bias"] = modifiers.bias_layout(problem, tiles.flags, 64 * tiles.groups)
    return maps


def _fit(tiles: ForwardTiles, start: launch.Launch, problem: Problem) -> None:
    start.arguments.schedule.fit(problem)
    if problem.packing is not None:
        start.arguments.last_sequence = max(problem.sequences - 1, 0)
    if problem.functions is not None or tiles.in_halves:
        start.arguments.out_strides = problem.out_strides[:3]
    start.set_maps(_maps(problem, tiles))


def _order(problem: Problem, tiles: ForwardTiles) -> Order:
    """Orders unequal jobs. Short sequences wait for memory, so a head's jobs start together and read its keys once."""
    # FP8's values are widened just ahead of the sections.
    if (
        problem.packing is None
        and problem.kv_len <= tuning.MOST_KEYS_HEAD_BY_HEAD
        and not (tiles.flags.tiled or tiles.fp8)
    ):
        return Order(last_section_tiles=problem.device.multiprocessors)
    group = problem.heads // problem.kv_heads
    job_bytes = 64 * tiles.groups * 2 * (problem.head_dim + problem.value_dim) // group
    job_bytes *= 2 if tiles.flags.tiled else 1  # neighbouring jobs share fewer keys than under a band
    return Order.in_sections(problem, job_bytes)


def _jobs(problem: Problem, tiles: ForwardTiles, kernel: launch.LoadedKernel) -> Jobs:
    uneven = (problem.packing is not None or problem.band != FULL) and problem.max_kv_len > 256
    uneven = uneven or tiles.flags.tiled
    return Jobs(
        problem,
        kernel,
        heads=problem.heads,
        tile_rows=64 * tiles.groups,
        over_keys=False,
        order=_order(problem, tiles) if uneven else Order(),
        uneven=uneven,
    )


def plan(problem: Problem, tiles: ForwardTiles | None = None) -> Kernel[Forward]:
    """The kernel takes, after the call, a tensor for its output, another for its LSE, and the address of a gate."""
    guard_keys = guard.Guard(problem, with_k=False) if guard.is_needed(problem) else None
    problem = problem if guard_keys is None else guard_keys.inner
    bounds = bucket_bounds(problem)
    # In deterministic mode no bit may depend on the batch, and so neither may the tiles.
    tiles = tiles or forward_tiles(bounds._replace(batch=1) if problem.deterministic else bounds)
    device = problem.device.ordinal
    kernel = launch.load(variant(problem.dtype, tiles), device)
    jobs = _jobs(bounds, tiles, kernel)
    widen = fp8.Widener(problem, jobs.schedule) if tiles.fp8 else None
    plain = tiles.flags == modifiers.PLAIN and not (tiles.fp8 or tiles.int8)
    pointers: tuple[str, ...] = _POINTERS if plain else _POINTERS + _OPTIONAL_POINTERS
    captured = score_header(tiles.flags.score, backward=False)[0]
    arguments = _arguments(problem, captured, jobs, widen)
    build_mask = None
    if tiles.flags.tiled:
        build_mask = tile_mask.Builder(bounds, tiles.groups, over_keys=False, step_tiles=tiles.keys // TILE)
        arguments.mask = build_mask.arguments
        pointers += TileMask.POINTERS
    if guard_keys is not None:
        arguments.mask = guard.mask_of(problem)
        pointers += ("mask.seen", *["listed.data"] * tiles.flags.listed)
    if tiles.flags.score is not None:
        pointers += ("softmax_stats", *captured.paths)
    start = launch.Launch(
        kernel,
        arguments,
        blocks=min(jobs.most, problem.device.multiprocessors),
        threads=128 * (tiles.groups + 1),
        pointers=pointers + fp8.LATE_POINTERS if tiles.fp8 else pointers,
        sources={"v": "wide"} if tiles.fp8 else None,
        dependent=problem.packing is not None or guard_keys is not None or tiles.fp8 or tiles.int8 or tiles.flags.tiled,
        fit=functools.partial(_fit, tiles),
    )

    second_half = Halves.of(problem.value_dim).byte_offsets[-1]

    def run(
        problem: Problem, call: Call, out: torch.Tensor | None = None, lse: torch.Tensor | None = None, gate: int = 0
    ) -> Outputs:
        q, k, v, mask, _, scales = call
        batch, q_len, heads = problem.batch, problem.q_len, problem.heads
        if out is None and plain:
            out = v.new_empty(batch, q_len, heads, problem.value_dim)  # parsed a microsecond faster than a tuple
        elif out is None:
            out = v.new_empty_strided(
                (batch, q_len, heads, problem.value_dim), problem.out_strides, dtype=problem.dtype
            )
        if lse is None and problem.needs_lse:
            lse = q.new_empty(batch, heads, q_len, dtype=torch.float32)
        stream = torch_private.current_stream(device)
        addresses = {
            "q": q.data_ptr(),
            "k": k.data_ptr(),
            "v": v.data_ptr(),
            "out": out.data_ptr(),
            "lse": 0 if lse is None else lse.data_ptr(),
        }
        state = stats = None
        if not plain:
            addresses["gate"] = gate
            state = draw_seed(q.device, problem.dropout_shard) if problem.dropout else None
            alive = modifiers.tensors(call.modifiers, state)
            alive["q_scales"], alive["k_scales"], alive["v_tile_scales"] = (
                (None, None, None) if scales is None else scales[:3]
            )
            alive["listed"] = mask.lists and mask.lists.indices
            if widen is not None:
                alive |= widen(call, stream)
            if (functions := call.modifiers.functions) is not None:
                if build_mask is not None:
                    _mask = build_mask(problem, functions, q, stream, addresses)
                if functions.score is not None:
                    alive["softmax_stats"] = stats = q.new_empty(2, batch, heads, q_len, dtype=torch.float32)
                    addresses |= captured.words(functions.score)
            addresses |= launch.addresses_of(alive)
            _guarded = guard_keys and guard_keys(q, stream, addresses)
        _table = jobs.prepare(problem, mask, stream, addresses)
        start(stream, addresses, problem)
        if second_half:
            addresses["v"] += second_half
            addresses["out"] += second_half
            _table = jobs.prepare(problem, mask, stream, addresses)
            start(stream, addresses, problem)
        return outputs_of((out, lse, state, stats))

    if guard_keys is not None:
        return Kernel(functools.partial(run, problem), takes_any_view=True)
    return Kernel.resizable(lambda member: functools.partial(run, member), problem)
