"""The `triton` backend: shapes the grids of `kernels.py`, and launches them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..._runtime.triton_launch import launch
from . import kernels
from .portable import work_dtype

_TILE, _MOST_COLUMNS, _MOST_ROWS = 4096, 512, 32
_INVERT_ROWS, _INVERT_STEP = 256, 4096
_SUMMING_PROGRAMS = 792
_WORK = {torch.float32: tl.float32, torch.float64: tl.float64}


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _tile(width: int) -> dict[str, int]:
    columns = min(1 << max(width - 1, 0).bit_length(), _MOST_COLUMNS)
    return {"ROWS": min(_TILE // columns, _MOST_ROWS), "COLUMNS": columns}


def _tiles(lines: int, width: int, tile: dict[str, int]) -> int:
    return _ceil_div(lines, tile["ROWS"]) * _ceil_div(width, tile["COLUMNS"])


def _starts(sizes: Iterable[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(sizes))


def _described(indices: Sequence[Tensor], rows: Sequence[int]) -> tuple[tuple[Any, ...], ...]:
    return tuple(indices), tuple(x.stride(0) for x in indices), tuple(x.shape[0] for x in indices), tuple(rows)


def _inverted(indices: Sequence[Tensor], rows: Sequence[int]) -> tuple[Tensor | None, tuple[int, ...]]:
    offsets = _starts(rows)
    if max(index.shape[0] for index in indices) <= kernels.SEARCH.value:
        return None, offsets
    inverse = indices[0].new_empty(2 * offsets[-1], dtype=torch.int32)
    starts = _starts(_ceil_div(count, _INVERT_ROWS) for count in rows)
    arguments = (inverse, *_described(indices, rows), offsets, starts)
    launch(kernels.invert, starts[-1], inverse, *arguments, ROWS=_INVERT_ROWS, STEP=_INVERT_STEP, num_warps=16)
    return inverse, offsets


def _with_stride(vector: Tensor | None) -> tuple[Tensor | None, int]:
    return vector, 0 if vector is None else vector.stride(0)


def add_(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float) -> None:
    length, height, width = source.shape
    tile, (inverse, _) = _tile(width), _inverted([index], input.shape[:1])
    tensors = (input, input.stride(), source, source.stride(), *_with_stride(index), *_with_stride(scaling), inverse)
    constants = {"WORK": _WORK[work_dtype(input, source, scaling)], "INVERTED": inverse is not None, **tile}
    launch(
        kernels.add,
        _tiles(length * height, width, tile),
        input,
        *tensors,
        alpha,
        input.shape[0],
        length,
        height,
        width,
        **constants,
    )


def add_backward(
    grad: Tensor, index: Tensor, source: Tensor | None, scaling: Tensor | None, alpha: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    (rows, height, width), length = grad.shape, index.shape[0]
    d_source, tile = grad.new_empty(length, height, width, dtype=dtype), _tile(width)
    work, sums = work_dtype(grad, d_source, scaling), None
    programs = tiles = _tiles(length * height, width, tile)
    if source is not None:
        across = _ceil_div(width, tile["COLUMNS"])
        programs = min(tiles, _ceil_div(_SUMMING_PROGRAMS, across) * across)
        sums = grad.new_empty(programs // across, width, dtype=work)
    tensors = (d_source, sums, grad, grad.stride(), source, (d_source if source is None else source).stride())
    vectors = (*_with_stride(index), *_with_stride(scaling))
    launch(
        kernels.add_backward,
        programs,
        grad,
        *tensors,
        *vectors,
        alpha,
        rows,
        length,
        height,
        width,
        tiles,
        WORK=_WORK[work],
        **tile,
    )
    return d_source, None if sums is None or scaling is None else sums.sum(0).to(scaling.dtype)


def select(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    rows, widths = zip(*(source.shape for source in sources), strict=True)
    shapes, tile = [(index.shape[0], width) for index, width in zip(indices, widths, strict=True)], _tile(max(widths))
    offsets, starts = (
        _starts(length * width for length, width in shapes),
        _starts(_tiles(*shape, tile) for shape in shapes),
    )
    out, strides = sources[0].new_empty(offsets[-1]), zip(*(source.stride() for source in sources), strict=True)
    launch(
        kernels.select,
        starts[-1],
        out,
        out,
        offsets,
        tuple(sources),
        *strides,
        *_described(indices, rows),
        widths,
        starts,
        **tile,
    )
    return out


def select_backward(
    grad: Tensor, indices: Sequence[Tensor], rows: Sequence[int], widths: Sequence[int]
) -> list[Tensor]:
    results, tile = [grad.new_empty(shape) for shape in zip(rows, widths, strict=True)], _tile(max(widths))
    offsets = _starts(index.shape[0] * width for index, width in zip(indices, widths, strict=True))
    starts = _starts(_tiles(count, width, tile) for count, width in zip(rows, widths, strict=True))
    inverse, inverse_offsets = _inverted(indices, rows)
    arguments = (
        tuple(results),
        *_with_stride(grad),
        offsets,
        inverse,
        inverse_offsets,
        *_described(indices, rows),
        tuple(widths),
        starts,
    )
    launch(
        kernels.select_backward,
        starts[-1],
        grad,
        *arguments,
        WORK=_WORK[work_dtype(grad)],
        INVERTED=inverse is not None,
        **tile,
    )
    return results
