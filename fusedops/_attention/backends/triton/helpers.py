"""Launches the kernels that merge and quantise. Importing this imports Triton."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...._runtime.arithmetic import ceil_div, power_of_two
from ...._runtime.triton_launch import launch
from .kernels.merge import merge_parts
from .kernels.quantize import quantize_rows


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
