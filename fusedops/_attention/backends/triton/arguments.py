"""The arguments that all the kernels end with."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._runtime.triton_launch import opaque
from ...adapters.modifiers import dropout_threshold
from ...call import INDICES, Call
from ...mask import GAPPY, PACKED, PADDED, PAGED, PAGED_GAPPY
from ...problem import Problem
from ...strides import Strides

NO_BOUND = 1 << 28
LAYOUTS = {None: 0, PACKED: 1, PADDED: 2, GAPPY: 2, PAGED: 3, PAGED_GAPPY: 4}


class KernelSizes(NamedTuple):
    heads: int
    group: int
    q_rows: int
    kv_rows: int
    left: int
    right: int
    bottom_right: int
    tiles: int
    table_stride: int
    slope_stride: int
    key_positions: int
    """The rows of K, or the positions of a paged sequence."""
    most_keys: int
    """No sequence has more keys than this."""
    splits: int


def in_chunks(strides: Strides, dtype: torch.dtype) -> tuple[int, ...]:
    return opaque(stride * dtype.itemsize // 16 for stride in strides[:3])


def band_bounds(problem: Problem) -> tuple[int, ...]:
    return tuple(NO_BOUND if bound is None else min(bound, NO_BOUND) for bound in problem.band[:2])


def numbers(problem: Problem, tiles: int, splits: int = 1) -> tuple[Any, ...]:
    """Returns the kernels' arguments from `q_strides` on."""
    left, right = band_bounds(problem)
    page = 0 if problem.packing is None else problem.packing.page_size
    key_positions = page * problem.table_width or problem.kv_len
    sizes = KernelSizes(
        heads=problem.heads,
        group=problem.heads // problem.kv_heads,
        q_rows=problem.q_len,
        kv_rows=problem.kv_len,
        left=left,
        right=right,
        bottom_right=problem.band.bottom_right,
        tiles=tiles,
        table_stride=problem.table_width,
        slope_stride=problem.heads * problem.modifiers.slopes_per_sequence,
        key_positions=key_positions,
        most_keys=problem.max_kv_len if problem.uses_cache else key_positions,
        splits=splits,
    )
    q, k, v = problem.operands
    return (
        in_chunks(q.strides, problem.dtype),
        *(x.strides if problem.cache_groups else in_chunks(x.strides, problem.key_dtype) for x in (k, v)),
        None if problem.bias is None else problem.bias.strides,
        KernelSizes(*opaque(sizes)),
        problem.scale,
        problem.modifiers.softcap or None,
        # Always 64 bits wide; the kernels keep the low 32 of the value.
        *opaque([dropout_threshold(problem.dropout) + (1 << 32)]),
        1 / (1 - problem.dropout) if problem.dropout < 1 else 0.0,
    )


def tensors(call: Call, seed: Tensor | None) -> tuple[Tensor | None, ...]:
    """Returns the kernels' arguments from `q` to `seed`."""
    seqs, modifiers = call.mask.seqs, call.modifiers
    indices = (None,) * len(INDICES) if seqs is None else seqs.indices
    slopes, sinks = (None if x is None else x.float().contiguous() for x in (modifiers.slopes, modifiers.sinks))
    return *call.operands, modifiers.bias, *indices, slopes, sinks, seed


def precision(problem: Problem) -> str:
    """Float32 is split into parts that tensor cores multiply exactly, unless PyTorch allows TF32."""
    if problem.dtype != torch.float32 or not problem.device.arch:
        return "ieee"
    return "tf32" if problem.allow_tf32 else "bf16x6"


def constants(problem: Problem) -> dict[str, Any]:
    plain = problem.modifiers.has_only("sinks") and 1e-30 < problem.scale < 1e30
    return {
        "DIM": problem.head_dim,
        "VALUE_DIM": problem.value_dim,
        "LAYOUT": LAYOUTS[problem.packing and problem.packing.layout],
        "PAGE": 0 if problem.packing is None else problem.packing.page_size,
        "SCALED": not plain,
        "PRECISION": precision(problem),
        "debug": False,
    }
