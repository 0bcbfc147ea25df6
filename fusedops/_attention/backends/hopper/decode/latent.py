"""Plans and launches `csrc/fmha/latent/`, with the splits and the merge of `plan.py`."""

from __future__ import annotations

import ctypes as C
import functools
import math

import torch

from ....._runtime import launch, params, torch_private
from ....._runtime.arithmetic import ceil_div
from ....._runtime.compiler import Variant
from ....._runtime.device import HOPPER
from ....._runtime.params import TENSOR_MAP, fields
from ....call import Call, Forward, Kernel, Outputs, outputs_of
from ....latent import JOINED, ROTARY_DIM, VALUE_DIM
from ....mask import PAGED_GAPPY
from ....plans.buckets import bucket_bounds
from ....problem import Problem
from .. import check_sequences
from ..operands import ELEMENTS, map_layout
from . import plan as decode

_ROWS, _KEYS, _THREADS = 64, 64, 512
_MERGE_BLOCKS = 16


class _Params(C.Structure):
    _fields_ = (*fields(values=TENSOR_MAP, rotary=TENSOR_MAP), *decode.Params._fields_)


def keys_fit(problem: Problem) -> str | None:
    if problem.band.left is not None or (problem.packing is not None and problem.packing.layout == PAGED_GAPPY):
        return "decodes latent keys only from the start of a sequence's pages, and without a window"
    if problem.table_width and problem.packing is not None and problem.packing.page_size % 8:
        return f"reads latent pages of a multiple of 8 keys, not {problem.packing.page_size}"
    if problem.kv_len >= 1 << 29 or (problem.sequences or problem.batch) * (problem.max_kv_len // _KEYS + 3) >= 1 << 30:
        return "takes fewer than 2^29 keys, and 2^30 tiles"
    return None


@functools.cache
def variants(dtype: torch.dtype, page_size: int) -> tuple[Variant, Variant]:
    """The kernel and its merge."""
    common = (
        ("WITH_MAPS", ""),
        ("ELEMENT", ELEMENTS[dtype]),
        ("VALUE_DIM", VALUE_DIM),
        ("ROW_TILES", _ROWS // 16),
        ("PAGED", page_size > 0),
    )
    own = (("PAGE_ROWS", math.gcd(page_size, _KEYS)), ("SHARED_BYTES", HOPPER.shared_bytes))
    headers = (params.header(_Params), check_sequences.HEADER)
    return (
        Variant("fmha/latent/kernel.cu", "fusedops_fmha_latent", (*common, *own), headers),
        Variant("fmha/decode/merge.cu", "fusedops_fmha_decode_merge", (*common, ("AT_ONCE", 4)), headers),
    )


def _fit(page_rows: int, kernel: launch.Launch, problem: Problem) -> None:
    decode.fit_lengths_and_strides(kernel, problem)
    _, k, v = problem.operands
    packed, seen = problem.packing is not None, problem.kv_len
    if not packed:  # keys that no query sees lie outside the maps, unread
        seen = max(problem.band.keys(range(problem.q_len), problem.q_len, seen).stop, 1)
    shape = (problem.batch, seen, problem.kv_heads)
    values = map_layout((*shape, VALUE_DIM), v.strides, packed, page_rows, 64)
    kernel.set_maps({"values": values, "rotary": map_layout((*shape, ROTARY_DIM), k.strides, packed, page_rows, 64)})


def plan(problem: Problem) -> Kernel[Forward]:
    device, sequences = problem.device.ordinal, problem.sequences or problem.batch
    rows = max(problem.max_q_len, 1) * (problem.heads // problem.kv_heads)
    row_blocks = ceil_div(rows, _ROWS)
    head_blocks = problem.kv_heads * row_blocks
    tiles = ceil_div(bucket_bounds(problem).max_kv_len, _KEYS)
    splits = decode.count_splits(problem.device.multiprocessors // head_blocks, sequences, tiles)
    merge_blocks = min(rows, _MERGE_BLOCKS)

    arguments = decode.arguments_for(_Params, problem, splits, row_blocks, merge_blocks)
    page_size = problem.packing.page_size if problem.packing is not None and problem.table_width else 0
    decoding, merging = variants(problem.dtype, page_size)
    start = launch.Launch(
        launch.load(decoding, device),
        arguments,
        blocks=splits * head_blocks,
        threads=_THREADS,
        pointers=(*decode.POINTERS, "q.data"),
        dependent=True,
        fit=functools.partial(_fit, math.gcd(page_size, _KEYS)),
    )
    merge = decode.merge_launch(merging, device, arguments)
    rotary_offset = 2 * VALUE_DIM if problem.latent == JOINED else 0

    def run(problem: Problem, call: Call, out: torch.Tensor | None = None) -> Outputs:
        q, k, v, (_, seqs), _, _ = call
        out, lse, _partials, addresses = decode.allocate(problem, q, splits, head_blocks * _ROWS, out)
        addresses |= {"q": q.data_ptr(), "values": v.data_ptr(), "rotary": k.data_ptr() + rotary_offset}
        addresses |= check_sequences.sequence_addresses(seqs)
        stream = torch_private.current_stream(device)
        start(stream, addresses, problem)
        if merge is not None:
            merge(stream, addresses, problem)
        return outputs_of((out, lse, None, None))

    return Kernel.resizable(lambda member: functools.partial(run, member), problem)
