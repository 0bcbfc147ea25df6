"""The `triton` backend: shapes the grids of `kernels.py`. Each function plans for arguments of one form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..._runtime import settings, torch_private
from ..._runtime.arithmetic import ceil_div, power_of_two
from ..._runtime.device import describe
from ..._runtime.triton_launch import Launch, opaque
from . import kernels, pytorch, scatter_kernels
from .pytorch import work_dtype

_TILE, _MOST_COLUMNS, _MOST_ROWS = 4096, 512, 32
_ADD_TILE = 2048
_INVERT_ROWS, _INVERT_STEP = 256, 8192
_SUMMING_PROGRAMS = 792
_MOST_SEARCHED, _MOST_INVERTED = 8192, 1 << 28
"""The longest index for `kernels.py`, which needs three launches fewer, and the most that it times the rows may be."""
_WORK = {torch.float32: tl.float32, torch.float64: tl.float64}


def _tile(width: int) -> dict[str, int]:
    columns = min(power_of_two(width), _MOST_COLUMNS)
    return {"ROWS": min(_TILE // columns, _MOST_ROWS), "COLUMNS": columns}


def _tiles(lines: int, width: int, tile: dict[str, int]) -> int:
    return ceil_div(lines, tile["ROWS"]) * ceil_div(width, tile["COLUMNS"])


def _starts(sizes: Iterable[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(sizes))


def _described(indices: Sequence[Tensor], rows: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple(x.stride(0) for x in indices), opaque(x.shape[0] for x in indices), opaque(rows)


def _stride(vector: Tensor | None) -> int:
    return 0 if vector is None else vector.stride(0)


def _can_overlap(x: Tensor) -> bool:
    """Whether a kernel can start before the previous one ends (programmatic dependent launch)."""
    return describe(x.device).arch >= 90 and not settings.triton_is_interpreted()


def _following(x: Tensor, follows: bool = True) -> dict[str, bool]:
    return {"OVERLAP": True, "launch_pdl": True} if follows and _can_overlap(x) else {"OVERLAP": False}


class _Inverter:
    def __init__(self, indices: Sequence[Tensor], rows: Sequence[int]) -> None:
        offsets, starts = _starts(rows), _starts(ceil_div(count, _INVERT_ROWS) for count in rows)
        constants = {"ROWS": _INVERT_ROWS, "STEP": _INVERT_STEP, "OVERLAP": _can_overlap(indices[0]), "num_warps": 16}
        self._launch = Launch(kernels.invert, starts[-1], indices[0].get_device(), **constants)
        self._sizes, self._words = (*_described(indices, rows), opaque(offsets), opaque(starts)), 2 * offsets[-1]

    def __call__(self, indices: tuple[Tensor, ...]) -> Tensor:
        self._launch(inverse := indices[0].new_empty(self._words, dtype=torch.int32), indices, *self._sizes)
        return inverse

    def allocate(self, stream: int) -> int:
        """Room for `again`, from PyTorch's allocator without a tensor's cost. The caller frees it."""
        return torch_private.raw_allocate(4 * self._words, stream)

    def again(self, stream: int, inverse: int, index: int) -> None:
        self._launch.again(stream, (inverse, (index,), *self._sizes))


def _inverter(indices: Sequence[Tensor], rows: Sequence[int]) -> _Inverter | None:
    """Returns None if the indices are short enough to be searched on the spot."""
    return _Inverter(indices, rows) if max(index.shape[0] for index in indices) > kernels.SEARCH.value else None


def _is_long(length: int, rows: int) -> bool:
    return length > _MOST_SEARCHED or (length > kernels.SEARCH.value and length * rows > _MOST_INVERTED)


def _add_grid(source: Tensor) -> tuple[int, dict[str, int]]:
    length, height, width = source.shape
    columns = min(power_of_two(width), _MOST_COLUMNS if height > 2 else _ADD_TILE)
    lines = min(power_of_two(height), _ADD_TILE // columns)
    positions = min(_ADD_TILE // (lines * columns), _MOST_ROWS)
    programs = ceil_div(length, positions) * ceil_div(height, lines) * ceil_div(width, columns)
    return programs, {"POSITIONS": positions, "LINES": lines, "COLUMNS": columns}


def _plan_scatter(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None) -> Callable[..., None]:
    length, height, width = source.shape
    rows, device, work = len(input), input.get_device(), work_dtype(input, source, scaling)
    programs, tile = _add_grid(source)
    elect = Launch(scatter_kernels.elect, ceil_div(length, 512), device, POSITIONS=512)
    mark = Launch(scatter_kernels.mark, ceil_div(length, 512), device, POSITIONS=512)
    cells = min(power_of_two(height * width), 128)
    positions = _TILE // max(cells, 32)
    clear = Launch(scatter_kernels.clear, ceil_div(length, positions), device, POSITIONS=positions, CELLS=cells)
    passes = [Launch(scatter_kernels.scatter, programs, device, **tile, FINISH=finish) for finish in (False, True)]
    sizes = (input.stride(), source.stride(), _stride(index), _stride(scaling), rows, length, height, width)

    def add(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float) -> None:
        if torch_private.deterministic():  # atomic sums have no fixed order
            return pytorch.add(input, index, source, scaling, alpha)
        leaders, repeated = (index.new_empty(count, dtype=torch.int32) for count in (rows, length))
        sums = source.new_empty(min(rows, length), height, width, dtype=work)
        arguments = (input, source, index, scaling, sums, leaders, repeated, alpha, *sizes)
        passes[1].prepare(*arguments)  # it must not fail to compile after the first pass has written
        elect(leaders, repeated, index, _stride(index), rows, length)
        mark(leaders, repeated, index, _stride(index), rows, length)
        clear(sums, repeated, index, _stride(index), rows, length, height * width)
        for each in passes:
            each(*arguments)

    return add


def plan_add(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float) -> Callable[..., None]:
    length, height, width = source.shape
    if _is_long(length, len(input)):
        return _plan_scatter(input, index, source, scaling)
    invert = _inverter([index], input.shape[:1])
    programs, tile = _add_grid(source)
    work = _WORK[work_dtype(input, source, scaling)]
    launch = Launch(
        kernels.add, programs, input.get_device(), WORK=work, **tile, **_following(input, invert is not None)
    )
    sizes = (input.stride(), source.stride(), _stride(index), _stride(scaling), len(input), length, height, width)

    def add(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float) -> None:
        if (stream := launch.warm_stream()) is None:
            return launch(input, source, index, scaling, invert and invert((index,)), alpha, *sizes)
        positions, factors = index.data_ptr(), None if scaling is None else scaling.data_ptr()
        addresses = (input.data_ptr(), source.data_ptr(), positions, factors)
        if invert is None:
            return launch.again(stream, (*addresses, None, alpha, *sizes))
        inverse = invert.allocate(stream)
        try:
            invert.again(stream, inverse, positions)
            launch.again(stream, (*addresses, inverse, alpha, *sizes))
        finally:
            torch_private.raw_free(inverse)

    return add


def plan_add_backward(
    grad: Tensor, index: Tensor, source: Tensor | None, scaling: Tensor | None, alpha: float, dtype: torch.dtype
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    (rows, height, width), length = grad.shape, index.shape[0]
    tile, work = _tile(width), torch.promote_types(work_dtype(grad, scaling), dtype)
    tiles, across = _tiles(length * height, width, tile), ceil_div(width, tile["COLUMNS"])
    programs = tiles if source is None else min(tiles, ceil_div(_SUMMING_PROGRAMS, across) * across)
    overlap = source is not None and _can_overlap(grad)
    launch = Launch(kernels.add_backward, programs, grad.get_device(), WORK=_WORK[work], OVERLAP=overlap, **tile)
    finish = Launch(
        kernels.sum_rows, ceil_div(width, 16), grad.get_device(), ROWS=512, COLUMNS=16, num_warps=8, **_following(grad)
    )
    strides = (grad.stride(), (0, 0, 0) if source is None else source.stride(), _stride(index), _stride(scaling))

    def add_backward(
        grad: Tensor, index: Tensor, source: Tensor | None, scaling: Tensor | None, alpha: float, _: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        d_source = grad.new_empty(length, height, width, dtype=dtype)
        sums = None if source is None else grad.new_empty(programs // across, width, dtype=work)
        launch(d_source, sums, grad, source, index, scaling, alpha, *strides, rows, length, height, width, tiles)
        if sums is None or scaling is None:
            return d_source, None
        finish(d_scaling := scaling.new_empty(width), sums, programs // across, width)
        return d_source, d_scaling

    return add_backward


def plan_select(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Callable[..., Tensor]:
    rows, widths = zip(*(source.shape for source in sources), strict=True)
    shapes, tile = [(index.shape[0], width) for index, width in zip(indices, widths, strict=True)], _tile(max(widths))
    offsets = _starts(length * width for length, width in shapes)
    starts = _starts(_tiles(*shape, tile) for shape in shapes)
    strides = zip(*(source.stride() for source in sources), strict=True)
    unit = math.gcd(16, *widths)
    sizes = (opaque(x // unit for x in offsets), *strides, *_described(indices, rows), widths, opaque(starts))
    launch = Launch(kernels.select, starts[-1], sources[0].get_device(), UNIT=unit, **tile)

    def select(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
        launch(out := sources[0].new_empty(offsets[-1]), tuple(sources), tuple(indices), *sizes)
        return out

    return select


def _plan_select_backward_by_adding(
    grad: Tensor, indices: Sequence[Tensor], rows: Sequence[int], widths: Sequence[int]
) -> Callable[..., list[Tensor]]:
    def parts(grad: Tensor) -> list[Tensor]:
        pieces = grad.split([length * width for length, width in zip(lengths, widths, strict=True)])
        return [x.view(length, 1, width) for x, length, width in zip(pieces, lengths, widths, strict=True)]

    lengths = [len(index) for index in indices]
    adds: dict[int, Callable[..., None]] = {}

    def select_backward(grad: Tensor, indices: Sequence[Tensor], *_: Any) -> list[Tensor]:
        results = [grad.new_zeros(shape) for shape in zip(rows, widths, strict=True)]
        for t, part in enumerate(parts(grad)):
            if part.numel():
                arguments = (results[t][:, None], indices[t], part, None, 1.0)
                if t not in adds:
                    adds[t] = plan_add(*arguments)
                adds[t](*arguments)
        return results

    return select_backward


def plan_select_backward(
    grad: Tensor, indices: Sequence[Tensor], rows: Sequence[int], widths: Sequence[int]
) -> Callable[..., list[Tensor]]:
    if any(_is_long(len(index), count) for index, count in zip(indices, rows, strict=True)):
        return _plan_select_backward_by_adding(grad, indices, rows, widths)
    shapes, tile, invert = list(zip(rows, widths, strict=True)), _tile(max(widths)), _inverter(indices, rows)
    offsets = _starts(index.shape[0] * width for index, width in zip(indices, widths, strict=True))
    starts = _starts(_tiles(*shape, tile) for shape in shapes)
    unit = math.gcd(16, *widths)
    places = (opaque(x // unit for x in offsets), opaque(_starts(rows)))
    sizes = (grad.stride(0), *places, *_described(indices, rows), tuple(widths), opaque(starts))
    constants = {"UNIT": unit, "WORK": _WORK[work_dtype(grad)], **tile, **_following(grad, invert is not None)}
    launch = Launch(kernels.select_backward, starts[-1], grad.get_device(), **constants)

    def select_backward(grad: Tensor, indices: Sequence[Tensor], *_: Any) -> list[Tensor]:
        results, indices = [grad.new_empty(shape) for shape in shapes], tuple(indices)
        launch(tuple(results), grad, indices, invert and invert(indices), *sizes)
        return results

    return select_backward
