"""Plans and launches `csrc/fmha/decode/`, whose `config.cuh` explains the terms."""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div, power_of_two, round_up
from ...._runtime.compiler import Variant
from ...mask import PACKED, PAGED, PAGED_GAPPY, Mask
from ...problem import Forward, Outputs, Problem
from . import modifiers
from .modifiers import Extras, Flags
from .operands import ELEMENTS, Strided
from .schedule import Band

_MOST_QUERIES, _LEAST_KEYS = 16, 192
_KEYS, _STAGES, _LEAST_SHARE, _MERGE_BLOCKS, _MERGE_THREADS = 64, 3, 2, 8, 128
_POINTERS = ("out", "lse", "partials", "q_start", "kv_start", "kv_len", "pages")


class _Divisor(C.Structure):
    _fields_ = (("inverse", C.c_uint64), ("value", C.c_uint))

    @classmethod
    def of(cls, value: int) -> _Divisor:
        return cls(((1 << 64) - 1) // value, value)


class _Params(C.Structure):
    _fields_ = (
        *((name, Strided) for name in "qkv"),
        *((name, C.c_void_p) for name in _POINTERS),
        *((name, _Divisor) for name in ("units", "shares", "heads_per_kv", "page_size")),
        ("extras", Extras),
        ("band", Band),
        *((name, C.c_int) for name in ("sequences", "q_rows", "kv_rows", "positions", "last_page", "table_width")),
        *((name, C.c_int) for name in ("ends_given", "heads", "row_blocks", "merge_blocks", "least_share")),
        ("scale_log2", C.c_float),
    )


def suits(problem: Problem) -> bool:
    if problem.max_q_len > _MOST_QUERIES or problem.bias is not None or problem.dropout:
        return False
    if (problem.sequences or problem.batch) * (problem.max_kv_len // _KEYS + 3) >= 1 << 30:
        return False
    return problem.max_kv_len >= _LEAST_KEYS or problem.table_width > 0


def _blocks_per_processor(head_dim: int, value_dim: int, row_tiles: int, sequences_each: float) -> int:
    """Narrow heads and many rows need more warps. A second block also covers the first one's change of sequence."""
    widest, changes = max(head_dim, value_dim), row_tiles == 1 and sequences_each >= 3
    return 2 if widest <= 64 or (widest <= 128 and (row_tiles == 4 or changes)) else 1


def variants(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    row_tiles: int,
    page_size: int,
    flags: Flags,
    many_pieces: bool = False,
) -> tuple[Variant, Variant]:
    """The kernel and its merge."""
    stage = _KEYS * 2 * (round_up(head_dim, 64) + round_up(value_dim, 64))
    sums = max(row_tiles, 4) * 64 * (round_up(value_dim, 16) + 8)
    at_once = 16 // ceil_div(value_dim, 128) if many_pieces else 4
    common = (
        ("ELEMENT", ELEMENTS[dtype]),
        launch.params_bytes(_Params),
        ("VALUE_DIM", value_dim),
        ("ROW_TILES", row_tiles),
        ("PAGED", page_size > 0),
    )
    own = (
        ("HEAD_DIM", head_dim),
        ("STAGES", _STAGES),
        ("SHARED_BYTES", max(_STAGES * stage, sums)),
    )
    return (
        Variant("fmha/decode/kernel.cu", "fusedops_fmha_decode", (*common, *own, *flags.constants())),
        Variant("fmha/decode/merge.cu", "fusedops_fmha_decode_merge", (*common, ("AT_ONCE", at_once))),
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
    processors = problem.device.multiprocessors
    resident = processors * _blocks_per_processor(*sizes, sequences * units / processors)
    shares = _shares(resident // units, sequences, ceil_div(problem.max_kv_len, _KEYS))

    q_strides, k_strides, v_strides = (Strided.of(operand.strides) for operand in problem.operands)
    params = _Params(
        q_strides, k_strides, v_strides, extras=Extras.of(problem), band=Band.of(problem), sequences=sequences,
        q_rows=problem.q_len, kv_rows=problem.kv_len, positions=page_size * problem.table_width or problem.kv_len,
        units=_Divisor.of(units), shares=_Divisor.of(shares), heads_per_kv=_Divisor.of(group),
        page_size=_Divisor.of(page_size or 1), last_page=problem.kv_len // (page_size or 1) - 1,
        table_width=problem.table_width, ends_given=layout in (PACKED, PAGED_GAPPY), heads=problem.heads,
        row_blocks=row_blocks, merge_blocks=min(rows, _MERGE_BLOCKS), least_share=_LEAST_SHARE,
        scale_log2=modifiers.scale_log2(problem),
    )  # fmt: skip
    kernel, merging = (
        launch.load(each, index)
        for each in variants(problem.dtype, *sizes, page_size, Flags.of(problem, False), shares > 16 * sequences)
    )
    pointers = (*_POINTERS, "q.data", "k.data", "v.data", *Extras.POINTERS)
    start = launch.Launch(
        kernel, params, blocks=shares * units, threads=32 * max(row_tiles, 4), pointers=pointers, dependent=True
    )
    merge = launch.Launch(
        merging,
        params,
        blocks=(shares - 1) * units * params.merge_blocks,
        threads=_MERGE_THREADS,
        pointers=_POINTERS,
        dependent=True,
    )
    out_shape = (problem.batch, problem.q_len, problem.heads, problem.value_dim)
    lse_shape = (problem.batch, problem.heads, problem.q_len) if problem.needs_lse else None
    scratch_floats = shares * 2 * units * 16 * row_tiles * (problem.value_dim + 8)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
        out, lse = q.new_empty(out_shape), None if lse_shape is None else q.new_empty(lse_shape, dtype=torch.float32)
        scratch = q.new_empty(scratch_floats, dtype=torch.float32) if shares > 1 else None
        results, held, stream = (
            modifiers.addresses(out, lse, scratch),
            modifiers.tensors(mask, None),
            launch.current_stream(index),
        )
        lengths = [0] * 4 if mask.seqs is None else modifiers.addresses(*mask.seqs[1:])
        if layout == PAGED:
            lengths[1] = 0
        elif layout == PACKED:  # each sequence ends where the next starts
            lengths[2] = lengths[1] + 4
        start(stream, results + lengths + modifiers.addresses(q, k, v, *held))
        if shares > 1:
            merge(stream, results + lengths)
        return out, lse, ()

    return run
