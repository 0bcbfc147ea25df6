"""Launches `csrc/sparse24/narrow.cu`."""

from __future__ import annotations

import ctypes as C
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._runtime import launch, params, torch_private
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Constants, Variant
from ...._runtime.device import Device
from ...._runtime.params import INT, INT64, POINTER, fields
from .. import packing
from .tiles import Narrow, narrow_block

_POINTERS = ("values", "meta", "x", "bias", "scales", "out")


class _Params(C.Structure):
    _fields_ = fields(
        **dict.fromkeys(_POINTERS, POINTER), x_pitch=INT64, value_pitch=INT, rows=INT, tokens=INT, depth=INT
    )


class Chunks:
    """How a kernel reads the rows of a 16-bit matrix in chunks of 16 bytes: as they lie, or from a padded copy."""

    def __init__(self, x: Tensor) -> None:
        self.depth = round_up(x.shape[1], 8)
        self._copied = x.stride(1) != 1 or (x.stride(0) | x.shape[1]) % 8 or x.data_ptr() % 16
        self.pitch = self.depth if self._copied else x.stride(0)

    def readable(self, x: Tensor) -> Tensor:
        if not self._copied:
            return x
        return F.pad(x, (0, self.depth - x.shape[1])).clone(memory_format=torch.contiguous_format)


def variant(dtype: torch.dtype, block: Narrow, fp8: bool) -> Variant:
    sizes = ((name.upper(), size) for name, size in block._asdict().items())
    constants: Constants = (
        ("ELEMENT", packing.ELEMENTS[dtype]),
        ("FP8", fp8),
        ("SHARED_BYTES", block.shared_bytes),
        *sizes,
    )
    return Variant("sparse24/narrow.cu", "fusedops_sparse24_narrow", constants, (params.header(_Params),))


def plan(device: Device, rows: int, x: Tensor, code_pitch: int = 0) -> Callable[..., Tensor]:
    """With a `code_pitch`, the values are FP8."""
    chunks, tokens, ordinal = Chunks(x), len(x), device.ordinal
    block = narrow_block(rows, tokens, device.multiprocessors)
    start = launch.Launch(
        launch.load(variant(x.dtype, block, code_pitch > 0), ordinal),
        _Params(x_pitch=chunks.pitch, value_pitch=code_pitch, rows=rows, tokens=tokens, depth=chunks.depth),
        blocks=ceil_div(rows, 16 * block.row_tiles),
        threads=32 * block.warps,
        pointers=_POINTERS,
        dependent=True,
    )

    def run(x: Tensor, values: Tensor, meta: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        x, values, meta, out = chunks.readable(x), values.contiguous(), meta.contiguous(), x.new_empty(tokens, rows)
        bias = None if bias is None else bias.contiguous()
        addresses = {
            "values": values.data_ptr(),
            "meta": meta.data_ptr(),
            "x": x.data_ptr(),
            "bias": 0 if bias is None else bias.data_ptr(),
            "scales": 0 if scales is None else scales.data_ptr(),
            "out": out.data_ptr(),
        }
        start(torch_private.current_stream(ordinal), addresses)
        return out

    return run
