"""Plans and launches `csrc/fmha/decode/`, whose `config.cuh` explains the terms."""

from __future__ import annotations

import ctypes as C
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime import launch, params, torch_private
from ...._runtime.arithmetic import ceil_div, power_of_two, round_up
from ...._runtime.compiler import Variant
from ...._runtime.params import FLOAT, INT, POINTER, fields
from ...call import Call, Forward, Kernel, Outputs, outputs_of
from ...mask import MOST_DECODED_QUERIES, PACKED, PAGED_GAPPY
from ...plans.buckets import bucket_bounds
from ...problem import Problem
from . import check_sequences, modifiers, tuning
from .check_sequences import SequenceCheck, sequence_addresses
from .modifiers import Flags, ModifierParams, StridedBias
from .operands import ELEMENTS, BandBounds, Divisor, Strided
from .schedule import most_keys

_KEYS, _MERGE_BLOCKS, _MERGE_THREADS = 64, 8, 128
_TILE_ROWS, _BIAS_BYTES = 16, 2048
_POINTERS = (
    *("q.data", "k.data", "v.data", "out", "lse", "partials", "q_start", "kv_start", "kv_len", "pages"),
    *SequenceCheck.POINTERS,
)


class Params(C.Structure):
    _fields_ = fields(
        q=Strided,
        k=Strided,
        v=Strided,
        out=POINTER,
        lse=POINTER,
        partials=POINTER,
        q_start=POINTER,
        kv_start=POINTER,
        kv_len=POINTER,
        pages=POINTER,
        head_blocks=Divisor,
        splits=Divisor,
        heads_per_kv=Divisor,
        page_size=Divisor,
        modifiers=ModifierParams,
        bias=StridedBias,
        band=BandBounds,
        sequences=INT,
        q_rows=INT,
        kv_rows=INT,
        positions=INT,
        last_page=INT,
        table_width=INT,
        ends_given=INT,
        heads=INT,
        row_blocks=INT,
        merge_blocks=INT,
        least_split=INT,
        scale_log2=FLOAT,
        most_keys=INT,
        check_blocks=INT,
        check=SequenceCheck,
    )


class Bias(NamedTuple):
    """What the kernel knows of one when it is compiled."""

    rows: int = 0
    is_boolean: bool = False
    is_contiguous: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Bias:
        if (bias := problem.bias) is None:
            return NO_BIAS
        rows = round_up(problem.q_len * problem.heads // problem.kv_heads, 8)
        return cls(rows, bias.dtype == torch.bool, bias.strides[3] == 1)


NO_BIAS = Bias()


def suits(problem: Problem) -> bool:
    if problem.has_fp8_keys or problem.page_size % 16:
        return False
    if problem.max_q_len > MOST_DECODED_QUERIES or problem.dropout or problem.functions:
        return False
    if problem.bias is not None and problem.q_len * problem.heads > _TILE_ROWS * problem.kv_heads:
        return False
    return (problem.sequences or problem.batch) * (problem.max_kv_len // _KEYS + 3) < 1 << 30


def _blocks_per_processor(problem: Problem, row_tiles: int, sequences_each: float) -> int:
    """Narrow heads, many rows and a bias need more warps. A second block also covers a change of sequence."""
    widest, changes = max(problem.head_dim, problem.value_dim), row_tiles == 1 and sequences_each >= 3
    if problem.bias is not None:
        return 3 if widest <= 64 else 2 if widest <= 128 else 1
    is_busy = row_tiles == 4 or (row_tiles == 2 and problem.table_width > 0)
    return 2 if widest <= 64 or (widest <= 128 and (is_busy or changes)) else 1


@functools.cache
def variants(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    row_tiles: int,
    page_size: int,
    flags: Flags,
    many_segments: bool = False,
    bias: Bias = NO_BIAS,
) -> tuple[Variant, Variant]:
    """The kernel and its merge."""
    stage = _KEYS * 2 * (round_up(head_dim, 64) + round_up(value_dim, 64)) + flags.bias * _BIAS_BYTES
    sums = max(row_tiles, 4) * 64 * (round_up(value_dim, 16) + 8)
    at_once = 16 // ceil_div(value_dim, 128) if many_segments else 4
    common = (
        ("ELEMENT", ELEMENTS[dtype]),
        ("VALUE_DIM", value_dim),
        ("ROW_TILES", row_tiles),
        ("PAGED", page_size > 0),
    )
    own = (
        ("HEAD_DIM", head_dim),
        ("BIAS_ROWS", bias.rows),
        ("BIAS_IS_BOOLEAN", bias.is_boolean),
        ("BIAS_IS_CONTIGUOUS", bias.is_contiguous),
        ("STAGES", tuning.DECODING_STAGES),
        ("SHARED_BYTES", max(tuning.DECODING_STAGES * stage, sums)),
    )
    headers = (params.header(Params), check_sequences.HEADER)
    of_merge = (("AT_ONCE", at_once), ("BIAS", flags.bias))
    return (
        Variant("fmha/decode/kernel.cu", "fusedops_fmha_decode", (*common, *own, *flags.constants()), headers),
        Variant("fmha/decode/merge.cu", "fusedops_fmha_decode_merge", (*common, *of_merge), headers),
    )


def _count_splits(resident_blocks: int, sequences: int, tiles: int) -> int:
    """Leaves a few blocks idle if sequences of equal length then start where splits do."""
    most = max(min(resident_blocks, sequences * tiles // tuning.LEAST_SPLIT_TILES), 1)
    even = (
        n
        for n in range(most, most * 7 // 8, -1)
        if sequences % n == 0 or (n % sequences == 0 and tiles * sequences % n == 0)
    )
    return next(even, most)


def _page_size(problem: Problem) -> int:
    return max(problem.packing.page_size, 1) if problem.packing else 1


def _arguments_for(problem: Problem, splits: int, row_blocks: int, merge_blocks: int) -> C.Structure:
    return Params(
        head_blocks=Divisor.of(problem.kv_heads * row_blocks),
        splits=Divisor.of(splits),
        heads_per_kv=Divisor.of(problem.heads // problem.kv_heads),
        page_size=Divisor.of(_page_size(problem)),
        modifiers=ModifierParams.of(problem),
        bias=StridedBias.of(problem),
        band=BandBounds.of(problem.band),
        sequences=problem.sequences or problem.batch,
        q_rows=problem.q_len,
        ends_given=problem.packing is not None and problem.packing.layout in (PACKED, PAGED_GAPPY),
        heads=problem.heads,
        row_blocks=row_blocks,
        merge_blocks=merge_blocks,
        least_split=tuning.LEAST_SPLIT_TILES,
        scale_log2=modifiers.scale_log2(problem),
        check_blocks=check_sequences.count_blocks(problem, _MERGE_THREADS),
        check=SequenceCheck.of(problem),
    )


def _fit(kernel: launch.Launch, problem: Problem) -> None:
    arguments, (q, k, v) = kernel.arguments, problem.operands
    arguments.kv_rows = problem.kv_len
    arguments.positions = problem.max_kv_len if problem.table_width else problem.kv_len
    arguments.last_page = problem.kv_len // _page_size(problem) - 1
    arguments.table_width = problem.table_width
    arguments.most_keys = most_keys(problem)
    arguments.q.set(q.strides)
    arguments.k.set(k.strides)
    arguments.v.set(v.strides)
    arguments.check.fit(problem)


def _allocate(
    problem: Problem, q: Tensor, splits: int, rows: int, out: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, dict[str, int]]:
    """The output, the LSE, the splits' results for `rows` of all head blocks, and the addresses of the three."""
    if out is None:
        out = q.new_empty(problem.batch, problem.q_len, problem.heads, problem.value_dim)
    lse = q.new_empty(problem.batch, problem.heads, problem.q_len, dtype=torch.float32) if problem.needs_lse else None
    partials = q.new_empty(splits * 2 * rows * (problem.value_dim + 8), dtype=torch.float32) if splits > 1 else None
    addresses = {
        "out": out.data_ptr(),
        "lse": 0 if lse is None else lse.data_ptr(),
        "partials": 0 if partials is None else partials.data_ptr(),
    }
    return out, lse, partials, addresses


def plan(problem: Problem) -> Kernel[Forward]:
    device, processors = problem.device.ordinal, problem.device.multiprocessors
    sequences = problem.sequences or problem.batch
    rows = max(problem.max_q_len, 1) * (problem.heads // problem.kv_heads)
    row_tiles = min(power_of_two(ceil_div(rows, 16)), 8)
    row_blocks = ceil_div(rows, 16 * row_tiles)
    head_blocks = problem.kv_heads * row_blocks
    sizes = (problem.head_dim, problem.value_dim, row_tiles)
    resident = processors * _blocks_per_processor(problem, row_tiles, sequences * head_blocks / processors)
    splits = _count_splits(resident // head_blocks, sequences, ceil_div(bucket_bounds(problem).max_kv_len, _KEYS))
    merge_blocks = min(rows, _MERGE_BLOCKS)

    arguments = _arguments_for(problem, splits, row_blocks, merge_blocks)
    page_size = 0 if problem.packing is None else problem.packing.page_size
    flags = Flags.of(problem, False)._replace(bias_by_key=False)
    decoding, merging = variants(problem.dtype, *sizes, page_size, flags, splits > 16 * sequences, Bias.of(problem))
    plain = flags == modifiers.PLAIN
    start = launch.Launch(
        launch.load(decoding, device),
        arguments,
        blocks=splits * head_blocks,
        threads=32 * max(row_tiles, 4),
        pointers=_POINTERS if plain else (*_POINTERS, *ModifierParams.POINTERS, "bias.data"),
        dependent=True,
        fit=_fit,
    )
    if all_merge_blocks := arguments.check_blocks + (splits - 1) * head_blocks * merge_blocks:
        start.add_follower(launch.load(merging, device), all_merge_blocks, _MERGE_THREADS)

    def run(problem: Problem, call: Call, out: Tensor | None = None) -> Outputs:
        q, k, v, (_, seqs, _), _, _ = call
        out, lse, _partials, addresses = _allocate(problem, q, splits, head_blocks * 16 * row_tiles, out)
        addresses["q"], addresses["k"], addresses["v"] = q.data_ptr(), k.data_ptr(), v.data_ptr()
        addresses |= sequence_addresses(seqs)
        if not plain:
            alive = modifiers.tensors(call.modifiers, None)
            addresses |= launch.addresses_of(alive)
        start(torch_private.current_stream(device), addresses, problem)
        return outputs_of((out, lse, None, None))

    return Kernel.resizable(lambda member: functools.partial(run, member), problem)
