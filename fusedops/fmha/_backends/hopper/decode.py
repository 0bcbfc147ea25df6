"""Plans and launches `csrc/fmha/decode/`, whose `config.cuh` explains the terms."""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div, power_of_two, round_up
from ...._runtime.compiler import Variant
from ..._mask import PACKED, PAGED, PAGED_GAPPY, Mask
from ..._problem import Forward, Outputs, Problem
from . import extras, trials
from .extras import Extras, Flags
from .operands import ELEMENTS, Strided
from .schedule import Band

_MOST_QUERIES, _LEAST_KEYS = 16, 192
_KEYS, _LEAST_SHARE, _MERGE_BLOCKS, _MERGE_THREADS = 64, 2, 8, 128
_POINTERS = ("out", "lse", "partials", "q_start", "kv_start", "kv_len", "pages")


class _Params(C.Structure):
    _fields_ = (
        *((name, Strided) for name in "qkv"),
        *((name, C.c_void_p) for name in _POINTERS),
        ("extras", Extras),
        ("band", Band),
        *((name, C.c_int) for name in ("sequences", "q_rows", "kv_rows", "positions", "page_size", "table_width")),
        *(
            (name, C.c_int)
            for name in (
                "ends_given",
                "heads",
                "heads_per_kv",
                "row_blocks",
                "units",
                "shares",
                "merge_blocks",
                "least_share",
            )
        ),
        ("scale_log2", C.c_float),
    )


def suits(problem: Problem) -> bool:
    if problem.max_q_len > _MOST_QUERIES or problem.bias is not None or problem.dropout:
        return False
    if (problem.sequences or problem.batch) * (problem.max_kv_len // _KEYS + 3) >= 1 << 30:
        return False
    return problem.max_kv_len >= _LEAST_KEYS or problem.table_width > 0


def _blocks_per_processor(head_dim: int, value_dim: int, row_tiles: int) -> int:
    """About 64 KB in flight on each multiprocessor is fastest. Narrow heads and many rows need more warps."""
    widest = max(head_dim, value_dim)
    if trials.current.decode_shape:
        return trials.current.decode_shape[0]
    return 2 if widest <= 64 or (widest <= 128 and row_tiles == 4) else 1


def variants(
    dtype: torch.dtype, head_dim: int, value_dim: int, row_tiles: int, page_size: int, flags: Flags
) -> tuple[Variant, Variant]:
    """The kernel and its merge."""
    stage = _KEYS * 2 * (round_up(head_dim, 64) + round_up(value_dim, 64))
    stages = 2 if row_tiles == 1 else 3
    if trials.current.decode_shape:
        stages = trials.current.decode_shape[1]
    sums = max(row_tiles, 4) * 64 * (round_up(value_dim, 16) + 8)
    common = (
        ("ELEMENT", ELEMENTS[dtype]),
        launch.params_bytes(_Params),
        ("VALUE_DIM", value_dim),
        ("ROW_TILES", row_tiles),
        ("PAGED", page_size > 0),
    )
    own = (
        ("HEAD_DIM", head_dim),
        ("PAGE_SIZE", page_size * trials.current.constant_page_size),
        ("PREFETCH", trials.current.prefetch),
        ("BY_SLAB", trials.current.by_slab),
        ("STAGES", stages),
        ("SHARED_BYTES", max(stages * stage, sums)),
    )
    return (
        Variant("fmha/decode/kernel.cu", "fusedops_fmha_decode", (*common, *own, *flags.constants())),
        Variant("fmha/decode/merge.cu", "fusedops_fmha_decode_merge", (*common, ("MERGE_WARPS", trials.current.merge_warps))),
    )


def _shares(room: int, sequences: int, tiles: int) -> int:
    """A few fewer than there is room for, if sequences of equal length then start where shares do."""
    most = max(min(room, sequences * tiles // _LEAST_SHARE), 1)
    even = (
        n
        for n in range(most, most * 7 // 8, -1)
        if sequences % n == 0 or (n % sequences == 0 and tiles * sequences % n == 0)
    )
    return next(even, most)


def plan(problem: Problem) -> Forward:
    index, group, sequences = (
        problem.device.ordinal,
        problem.heads // problem.kv_heads,
        problem.sequences or problem.batch,
    )
    layout, page_size = (None, 0) if problem.packing is None else (problem.packing.layout, problem.packing.page_size)
    rows = max(problem.max_q_len, 1) * group
    row_tiles = min(power_of_two(ceil_div(rows, 16)), 8)
    row_blocks = ceil_div(rows, 16 * row_tiles)
    units, sizes = problem.kv_heads * row_blocks, (problem.head_dim, problem.value_dim, row_tiles)
    resident = problem.device.multiprocessors * _blocks_per_processor(*sizes)
    shares = _shares(resident // units, sequences, ceil_div(problem.max_kv_len, _KEYS))

    q_strides, k_strides, v_strides = (Strided.of(operand.strides) for operand in problem.operands)
    params = _Params(
        q_strides, k_strides, v_strides, extras=Extras.of(problem), band=Band.of(problem), sequences=sequences,
        q_rows=problem.q_len, kv_rows=problem.kv_len, positions=page_size * problem.table_width or problem.kv_len,
        page_size=page_size, table_width=problem.table_width, ends_given=layout in (PACKED, PAGED_GAPPY),
        heads=problem.heads, heads_per_kv=group, row_blocks=row_blocks, units=units, shares=shares,
        merge_blocks=min(rows, _MERGE_BLOCKS), least_share=_LEAST_SHARE,
        scale_log2=extras.scale_log2(problem),
    )  # fmt: skip
    kernel, merging = (
        launch.load(each, index) for each in variants(problem.dtype, *sizes, page_size, Flags.of(problem, False))
    )
    pointers = (*_POINTERS, "q.data", "k.data", "v.data", *Extras.POINTERS)
    start = launch.Launch(
        kernel, params, blocks=shares * units, threads=32 * max(row_tiles, 4), pointers=pointers, dependent=True
    )
    merge = launch.Launch(
        merging,
        params,
        blocks=(shares - 1) * units * params.merge_blocks,
        threads=32 * trials.current.merge_warps,
        pointers=_POINTERS,
        dependent=True,
    )
    out_shape = (problem.batch, problem.q_len, problem.heads, problem.value_dim)
    lse_shape = (problem.batch, problem.heads, problem.q_len) if problem.needs_lse else None
    scratch_floats = shares * 2 * units * 16 * row_tiles * (problem.value_dim + 4)
    merges = shares > 1 and not trials.current.no_merge

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
        out, lse = q.new_empty(out_shape), None if lse_shape is None else q.new_empty(lse_shape, dtype=torch.float32)
        scratch = q.new_empty(scratch_floats, dtype=torch.float32) if shares > 1 else None
        results, held, stream = (
            extras.addresses(out, lse, scratch),
            extras.tensors(mask, None),
            launch.current_stream(index),
        )
        lengths = [0] * 4 if mask.seqs is None else extras.addresses(*mask.seqs[1:])
        if layout == PAGED:
            lengths[1] = 0
        start(stream, results + lengths + extras.addresses(q, k, v, *held))
        if merges:
            merge(stream, results + lengths)
        return out, lse, ()

    return run
