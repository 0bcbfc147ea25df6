"""Plans and launches `csrc/fmha/forward/`."""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.compiler import Constants, Variant
from ...._runtime.driver import TensorMap
from ...._runtime.launch import params_bytes
from ...adapters.modifiers import draw_seed
from ...mask import FULL, Mask
from ...problem import Forward, Operand, Outputs, Problem
from . import fp8, modifiers
from .modifiers import Extras
from .operands import ELEMENTS, map_layout
from .schedule import Jobs, Schedule, section_tiles
from .tiles import ForwardTiles, forward_tiles


class _Params(C.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("q", "k", "v", "bias")),
        ("out", C.c_void_p),
        ("lse", C.c_void_p),
        ("schedule", Schedule),
        ("heads_per_kv", C.c_int),
        ("scale_log2", C.c_float),
        ("extras", Extras),
        ("pages", C.c_void_p),
        *((name, C.c_int) for name in ("page_size", "table_width")),
        *((name, C.c_void_p) for name in ("q_scales", "k_scales")),
        ("q_scale_strides", C.c_int * 3),
        ("k_scale_strides", C.c_int * 2),
        *((name, C.c_int) for name in ("heads_per_scale", "last_sequence")),
        ("widening", fp8.Widening),
        ("series", modifiers.Series),
    )


def variant(dtype: torch.dtype, tiles: ForwardTiles) -> Variant:
    constants: Constants = (("ELEMENT", ELEMENTS[dtype]), params_bytes(_Params, 64), *tiles.constants())
    return Variant("fmha/forward/kernel.cu", "fusedops_fmha_forward", constants)


def _params(problem: Problem, jobs: Jobs) -> _Params:
    params = _Params(
        schedule=jobs.schedule,
        heads_per_kv=problem.heads // problem.kv_heads,
        scale_log2=modifiers.scale_log2(problem),
        extras=Extras.of(problem),
        series=modifiers.Series.of(problem),
        page_size=0 if problem.packing is None else problem.packing.page_size,
        table_width=problem.table_width,
        last_sequence=max(problem.sequences - 1, 0),
    )
    if problem.scales is not None:
        of_q, of_k, _ = problem.scales
        params.q_scale_strides, params.k_scale_strides = of_q.strides, of_k.strides[::2]
        params.heads_per_scale = problem.heads // of_q.heads
    return params


def plan(problem: Problem, tiles: ForwardTiles | None = None) -> Forward:
    tiles = tiles or forward_tiles(problem)
    index, packed, group = problem.device.ordinal, problem.packing is not None, problem.heads // problem.kv_heads
    kernel = launch.load(variant(problem.dtype, tiles), index)

    job_rows = 64 * tiles.groups
    uneven = (packed or problem.band != FULL) and problem.max_kv_len > 256
    section = section_tiles(job_rows * 2 * (problem.head_dim + problem.value_dim) // group) if uneven else 0
    jobs = Jobs(
        problem,
        kernel,
        heads=problem.heads,
        tile_rows=job_rows,
        over_keys=False,
        section=section,
        dynamic=uneven,
    )

    params, shapes, operands = _params(problem, jobs), list(problem.shapes), list(problem.operands)
    widen = fp8.Widener(problem, jobs.schedule) if tiles.fp8 else None
    if widen is not None:
        params.widening, operands[2] = widen.params, Operand.contiguous(shapes[2])
    if not packed:  # keys that no query sees lie outside the maps, and are never read
        seen = max(problem.band.keys(range(problem.q_len), problem.q_len, problem.kv_len).stop, 1)
        shapes[1:] = [(batch, seen, heads, dim) for batch, _, heads, dim in shapes[1:]]
    maps = {
        name: map_layout(shape, operand.strides, packed, rows, tiles.slab)
        for name, shape, operand, rows in zip(
            "qkv", shapes, operands, (64, *[tiles.page_rows or tiles.keys] * 2), strict=True
        )
    }
    if problem.bias is not None:
        maps["bias"] = modifiers.bias_layout(problem, job_rows)
    start = launch.Launch(
        kernel,
        params,
        blocks=min(jobs.most, problem.device.multiprocessors * tiles.blocks_per_sm),
        threads=128 * (tiles.groups + 1),
        pointers=("out", "lse", *Jobs.POINTERS, *Extras.POINTERS, "pages", "q_scales", "k_scales", *fp8.LATE_POINTERS),
        maps=maps,
        dependent=packed or problem.bias is not None or tiles.fp8,
    )

    out_shape = (problem.batch, problem.q_len, problem.heads, problem.value_dim)
    lse_shape = (problem.batch, problem.heads, problem.q_len) if problem.needs_lse else None

    plain = tiles.flags == modifiers.PLAIN and not (tiles.page_rows or tiles.fp8)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
        out = v.new_empty(out_shape)
        lse = None if lse_shape is None else q.new_empty(lse_shape, dtype=torch.float32)
        stream = launch.current_stream(index)
        if plain:
            table, counter, _held = jobs.prepare(mask, stream)
            results = (out.data_ptr(), 0 if lse is None else lse.data_ptr(), table, counter)
            start(stream, results, (q.data_ptr(), k.data_ptr(), v.data_ptr()))
            return out, lse, ()
        seed = draw_seed(q.device) if problem.dropout else None
        held = (*modifiers.tensors(mask, seed), mask.seqs and mask.seqs.page_table, *(mask.scales or (None, None))[:2])
        if widen is not None:
            v, more = widen(v, mask, stream)
            held += more
        table, counter, _held = jobs.prepare(mask, stream)
        pointers = (*modifiers.addresses(out, lse), table, counter, *modifiers.addresses(*held))
        start(stream, pointers, modifiers.addresses(q, k, v, mask.bias)[: len(maps)])
        return out, lse, () if seed is None else (seed,)

    return run
