"""How the kernels see a tensor: as a TMA map, or as a pointer with strides."""

from __future__ import annotations

import ctypes as C

import torch

from ...._runtime.driver import MapLayout
from ..._problem import Strides

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}


class Strided(C.Structure):
    _fields_ = (("data", C.c_void_p), ("strides", C.c_int64 * 3))

    @classmethod
    def of(cls, strides: Strides) -> Strided:
        return cls(None, tuple(strides[:3]))


def map_layout(shape: tuple[int, ...], strides: Strides, packed: bool, box_rows: int, slab: int) -> MapLayout:
    """A map over (column, row, head, outer) with the true sizes, so that TMA fills tails with zeros.

    For a dense batch, `outer` is the batch index. TMA knows nothing of packed sequences, and would
    bring in a neighbour's rows, or NaN from an unused slot. So there the map starts `rows` rows
    before the tensor and `outer` also steps by rows: row r of a sequence is at
    `(rows - length + r, start + length)`, and the row dimension ends where the sequence does.
    """
    batch, rows, heads, dim = shape
    batch_bytes, row_bytes, head_bytes = (2 * stride for stride in strides[:3])
    box = (slab, box_rows, 1, 1)
    if packed:
        return MapLayout((dim, rows, heads, rows + 1), (row_bytes, head_bytes, row_bytes), box, -rows * row_bytes)
    return MapLayout((dim, rows, heads, batch), (row_bytes, head_bytes, batch_bytes), box)
