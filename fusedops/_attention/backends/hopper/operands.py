"""How the kernels see a tensor: as a TMA map, or as a pointer with strides."""

from __future__ import annotations

import ctypes as C

import torch

from ...._runtime.driver import MapLayout
from ...._runtime.params import INT64, POINTER, fields
from ...strides import Strides

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}
_FAR = 1 << 30


class Strided(C.Structure):
    _fields_ = fields(data=POINTER, batch_stride=INT64, row_stride=INT64, head_stride=INT64)

    @classmethod
    def of(cls, strides: Strides) -> Strided:
        return cls(None, *strides[:3])


def five_dimensional(
    sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, int], last: int = 0
) -> MapLayout:
    """The kernels give every copy a fifth coordinate of 2^30, whose stride is `last`."""
    return MapLayout((*sizes, _FAR + 1), (*strides, last), (*box, 1, 1, 1))


def map_layout(shape: tuple[int, ...], strides: Strides, packed: bool, box_rows: int, slab: int) -> MapLayout:
    """A map over (column, row, head, outer) with the true sizes, so that TMA fills tails with zeros.

    For a dense batch, `outer` is the batch index. TMA knows nothing of packed sequences, and would
    bring in a neighbour's rows, or NaN from an unused slot. So there the map has 2^30 rows and `outer`
    also steps by rows: row r of a sequence is at `(2^30 - length + r, start + length)`, and the row
    dimension ends where the sequence does. The fifth coordinate takes the 2^30 rows off again, as addresses
    wrap at 2^64. Starting the map before the tensor would not do: a copy that is clipped can touch the map's start.
    """
    batch, rows, heads, dim = shape
    batch_bytes, row_bytes, head_bytes = (2 * stride for stride in strides[:3])
    if packed:
        back = -row_bytes % ((1 << 64) // _FAR)
        return five_dimensional(
            (dim, _FAR, heads, rows + 1), (row_bytes, head_bytes, row_bytes), (slab, box_rows), back
        )
    return five_dimensional((dim, rows, heads, batch), (row_bytes, head_bytes, batch_bytes), (slab, box_rows))
