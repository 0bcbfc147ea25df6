"""How the kernels see a band, and a tensor: as a TMA map, or as a pointer with strides."""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ...._runtime.driver import MapLayout
from ...._runtime.params import INT, INT64, POINTER, UINT, UINT64, fields
from ...mask import Band
from ...strides import Strides

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}
NO_BOUND = 1 << 29
_FAR = 1 << 30


class BandBounds(C.Structure):
    _fields_ = fields(left=INT, right=INT, bottom_right=INT)

    @classmethod
    def of(cls, band: Band) -> BandBounds:
        left, right, bottom_right = band
        return cls(NO_BOUND if left is None else left, NO_BOUND if right is None else right, bottom_right)


class Gate(C.Structure):
    """See `csrc/fmha/gate.cuh`. A launch gets its address under the name "gate", which is 0 where there is none."""

    _fields_ = fields(gate=POINTER, open_at=INT, padding=INT)

    @classmethod
    def of(cls, has_bias: bool) -> Gate:
        """The word says whether a bias is more than a mask."""
        return cls(open_at=has_bias)


class Divisor(C.Structure):
    _fields_ = fields(inverse=UINT64, value=UINT)

    @classmethod
    def of(cls, value: int) -> Divisor:
        return cls(((1 << 64) - 1) // value, value)


class Strided(C.Structure):
    _fields_ = fields(data=POINTER, batch_stride=INT64, row_stride=INT64, head_stride=INT64)

    @classmethod
    def of(cls, strides: Strides) -> Strided:
        return cls(None, *strides[:3])

    def set(self, strides: Strides) -> None:
        self.batch_stride, self.row_stride, self.head_stride, _ = strides


def map_layout(shape: tuple[int, ...], strides: Strides, packed: bool, box_rows: int, slab: int) -> MapLayout:
    """A map over (column, row, head, outer) with the true sizes, so that TMA fills tails with zeros.

    The kernels give every copy a fifth coordinate of 2^30.

    For a dense batch, `outer` is the batch index. TMA knows nothing of packed sequences, and would
    bring in a neighbour's rows, or NaN from an unused slot. So there the map has 2^30 rows and `outer`
    also steps by rows: row r of a sequence is at `(2^30 - length + r, start + length)`, and the row
    dimension ends where the sequence does. The fifth coordinate takes the 2^30 rows off again, as addresses
    wrap at 2^64. Starting the map before the tensor would not do: a copy that is clipped can touch the map's start.
    """
    batch, rows, heads, dim = shape
    batch_stride, row_stride, head_stride, _ = strides
    row_bytes, box = 2 * row_stride, (slab, box_rows, 1, 1, 1)
    if packed:
        back = -row_bytes % ((1 << 64) // _FAR)
        return MapLayout((dim, _FAR, heads, rows + 1, _FAR + 1), (row_bytes, 2 * head_stride, row_bytes, back), box)
    return MapLayout((dim, rows, heads, batch, _FAR + 1), (row_bytes, 2 * head_stride, 2 * batch_stride, 0), box)


def readable(x: Tensor) -> tuple[Tensor, Strides]:
    """The tensor and its strides, or a copy's if its rows are not runs on 16-byte boundaries."""
    batch, row, head, column = strides = x.stride()
    if column == 1 and not (batch | row | head) % 8 and not x.data_ptr() % 16:
        return x, strides
    copy = x.new_empty(x.shape).copy_(x)
    return copy, copy.stride()
