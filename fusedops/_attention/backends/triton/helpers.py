"""Launches the kernels that merge, quantise and check sequences. Importing this imports Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime.arithmetic import ceil_div, power_of_two
from ...._runtime.triton_launch import Launch, launch, opaque
from ...mask import Sequences
from ...problem import Problem
from . import arguments
from .kernels.small import check_sequences, merge_parts, quantize_rows


def merge(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], write_lse: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """`outs` and `lses` are both stacked, or both sequences."""
    out = outs[0].new_empty(outs[0].shape, dtype=dtype)
    lse = lses[0].new_empty(lses[0].shape) if write_lse else None
    parts = 1
    if isinstance(outs, Tensor) and isinstance(lses, Tensor):
        parts, outs, lses = len(outs), [outs], [lses]
    length, dim, at_once = out.shape[1], out.shape[-1], min(power_of_two(parts), 8)
    count, rows = out.numel() // dim, max(1024 // (power_of_two(dim) * at_once), 1)
    tensors = (tuple(x.contiguous() for x in each) for each in (outs, lses))
    sizes = (parts, count, length, count // (len(out) * length))
    launch(merge_parts, ceil_div(count, rows), out, out, lse, *tensors, *sizes, DIM=dim, PARTS=at_once, ROWS=rows)
    return out, lse


def _quantizing_options(x: Tensor, rotated: bool) -> dict[str, int]:
    """A rotation is shared by as many tiles as leave about one program for each multiprocessor."""
    batch, length, heads, dim = x.shape
    if not rotated:
        return {"ROWS": min(4096 // dim, 64), "TILES": 1}
    counts, stages = ((4,), 3) if dim < 256 else ((16, 4), 2)
    tiles = next((n for n in counts if batch * heads * (length // (64 * n)) >= 128), 1)
    return {"ROWS": 64, "TILES": tiles, "num_stages": stages}


def quantize(x: Tensor, rotation: Tensor | None, by_row: bool, tiny: float) -> tuple[Tensor, Tensor]:
    batch, length, heads, dim = x.shape
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(x.shape[:3] if by_row else (batch, heads), dtype=torch.float32)
    sizes = None if by_row else torch.zeros_like(scales)
    options = _quantizing_options(x, rotation is not None)
    programs = batch * ceil_div(length, options["ROWS"] * options["TILES"]) * heads
    for target in (out,) if by_row else (None, out):
        arguments = (target, scales, sizes, x, rotation, x.stride()[:3], length, heads)
        launch(quantize_rows, programs, x, *arguments, DIM=dim, TINY=tiny, debug=False, **options)
    return out, scales


class _Limits(NamedTuple):
    q_rows: int
    kv_rows: int
    max_q_len: int
    max_kv_len: int
    positions: int
    """The rows of K, or the positions of a paged sequence."""
    page_size: int
    table_width: int
    left: int
    right: int
    bottom_right: int


def plan_check(problem: Problem) -> Callable[[Sequences], None]:
    packing = problem.packing
    assert packing is not None
    left, right = arguments.band_bounds(problem)
    limits = _Limits(
        q_rows=problem.q_len,
        kv_rows=problem.kv_len,
        max_q_len=packing.max_q_len,
        max_kv_len=packing.max_kv_len,
        positions=packing.max_kv_len if packing.page_size else problem.kv_len,
        page_size=packing.page_size,
        table_width=problem.table_width,
        left=left,
        right=right,
        bottom_right=problem.band.bottom_right,
    )
    sizes = _Limits(*opaque(limits))
    layout = arguments.LAYOUTS[packing.layout]
    start = Launch(check_sequences, problem.sequences, problem.device.torch_index, LAYOUT=layout, num_warps=1)

    def check(seqs: Sequences) -> None:
        if (stream := start.warm_stream()) is None:
            start(*seqs.indices, sizes)
        else:
            start.again(stream, (*[None if x is None else x.data_ptr() for x in seqs.indices], sizes))

    return check
