"""Launches `csrc/sparse24/product.cu`, whose `product_config.cuh` explains the terms."""

from __future__ import annotations

import ctypes as C
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime import job_counters, launch, params, torch_private
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Variant
from ...._runtime.device import Device
from ...._runtime.driver import MapLayout
from ...._runtime.params import INT, POINTER, TENSOR_MAP, fields
from ... import _activations
from .. import packing
from .tiles import STEP, Tile

PLAIN, KEEP, ACTIVATE, DIFFERENTIATE, PARTIAL = range(5)
_FUSIONS = params.enumeration(
    "generated/fusions.cuh", PLAIN=PLAIN, KEEP=KEEP, ACTIVATE=ACTIVATE, DIFFERENTIATE=DIFFERENTIATE, PARTIAL=PARTIAL
)
_THREADS = 384
_LEAST_WAVES = 3
"""With fewer tiles for each cluster, dealing them in advance loses little even on a busy card."""


class _Params(C.Structure):
    _fields_ = fields(
        left=TENSOR_MAP,
        right=TENSOR_MAP,
        out=TENSOR_MAP,
        second_out=TENSOR_MAP,
        values=POINTER,
        meta=POINTER,
        bias=POINTER,
        masks=POINTER,
        row_scales=POINTER,
        column_scales=POINTER,
        kept=POINTER,
        kept_up=POINTER,
        counter=POINTER,
        parts=POINTER,
        all_steps=INT,
        rows=INT,
        columns=INT,
        steps=INT,
        row_tiles=INT,
        column_tiles=INT,
        band=INT,
    )


class Form(NamedTuple):
    """The kernel is compiled for these. `dtype` is the result's."""

    dtype: torch.dtype
    tile: Tile
    k_major: bool = False
    transposed: bool = False
    bias: bool = False
    fusion: int = PLAIN
    activation: str = ""
    gated: bool = False

    def variant(self) -> Variant:
        constants: dict[str, int | str] = {
            "ELEMENT": packing.ELEMENTS[self.dtype],
            "SPARSE": self.tile.sparse,
            "FP8": self.tile.fp8,
            "SLABS": self.tile.slabs,
            "COLUMNS": self.tile.columns,
            "CLUSTER": self.tile.cluster,
            "STAGES": self.tile.stages,
            "BOX_COLUMNS": self.tile.box_columns,
            "BOXES": self.tile.boxes,
            "RIGHT_K_MAJOR": self.k_major,
            "TRANSPOSED": self.transposed,
            "BIAS": self.bias,
            "FUSION": self.fusion,
            "ACTIVATION": _activations.NUMBERS[self.activation],
            "GATED": self.gated,
            "SHARED_BYTES": self.tile.shared_bytes,
        }
        headers = (params.header(_Params), _FUSIONS, _activations.HEADER)
        return Variant("sparse24/product.cu", "fusedops_sparse24_product", tuple(constants.items()), headers)

    def right_layout(self, right: Operand) -> MapLayout:
        return right.layout((self.tile.columns if self.k_major else STEP) // self.tile.cluster)

    def result(self, rows: int, columns: int) -> Result:
        return Result(columns, rows, self.tile.box_columns) if self.transposed else Result(rows, columns, 64)


class Operand:
    """How TMA reaches a dense matrix: as it lies, or through a row-major copy with aligned rows.

    It reads 16-bit elements, so FP8 goes in pairs.
    """

    def __init__(self, x: Tensor, either_order: bool = True) -> None:
        in_16_bytes = 16 // x.element_size()

        def reachable(inner: int) -> bool:
            pitch, size = x.stride(1 - inner), x.shape[inner]
            aligned = pitch % in_16_bytes == 0 and x.data_ptr() % 16 == 0 and size * x.element_size() % 2 == 0
            return x.stride(inner) == 1 and pitch >= size and aligned

        self.inner = 0 if either_order and not reachable(1) and reachable(0) else 1
        self.copied = not reachable(self.inner)
        self._sizes = (ceil_div(x.shape[self.inner] * x.element_size(), 2), x.shape[1 - self.inner])
        self._pitch = round_up(x.shape[1], in_16_bytes) if self.copied else x.stride(1 - self.inner)
        self._pitch_bytes = self._pitch * x.element_size()

    def layout(self, box_rows: int, box_columns: int = 64) -> MapLayout:
        return MapLayout(self._sizes, (self._pitch_bytes,), (box_columns, box_rows))

    def readable(self, x: Tensor) -> Tensor:
        if not self.copied:
            return x
        allocate = x.new_zeros if x.element_size() == 1 else x.new_empty  # the last pair may be half padding
        return allocate(len(x), self._pitch)[:, : x.shape[1]].copy_(x)


class Result:
    """A row-major result. TMA stores whole 16 bytes, so other widths pass through a wider buffer."""

    def __init__(self, rows: int, columns: int, box_rows: int) -> None:
        self.shape, self._columns = (rows, round_up(columns, 8)), columns
        self.layout = MapLayout(self.shape[::-1], (2 * self.shape[1],), (64, box_rows))

    def finish(self, out: Tensor) -> Tensor:
        if self._columns % 8:
            return out[:, : self._columns].clone(memory_format=torch.contiguous_format)
        return out


class Product:
    """A call gives a tensor, or None, for each of `pointers` and `maps`. `shape` is rows, columns and depth."""

    def __init__(
        self,
        form: Form,
        device: Device,
        shape: tuple[int, int, int],
        pointers: Sequence[str],
        maps: Mapping[str, MapLayout],
        parts: int = 1,
    ) -> None:
        (rows, columns, depth), tile = shape, form.tile
        step = 2 * STEP if tile.fp8 else STEP
        down, across = tile.counts(rows, columns)
        across *= parts
        arguments = _Params(
            rows=rows,
            columns=columns,
            steps=2 * ceil_div(depth, 2 * step * parts),
            all_steps=round_up(depth, 2 * STEP) // step,
            row_tiles=down,
            column_tiles=across,
            band=tile.band(rows, columns, depth * STEP // step),
        )
        clusters = min(down * across, device.multiprocessors // tile.cluster)
        kernel = launch.load(form.variant(), device.ordinal)
        self._ordinal = device.ordinal
        self._counters = job_counters.of(kernel) if down * across >= _LEAST_WAVES * clusters else None
        self._launch = launch.Launch(
            kernel,
            arguments,
            blocks=clusters * tile.cluster,
            threads=_THREADS,
            pointers=pointers if self._counters is None else (*pointers, "counter"),
            maps=maps,
            dependent=True,
        )

    def __call__(self, tensors: Mapping[str, Tensor | None]) -> None:
        stream, addresses = torch_private.current_stream(self._ordinal), launch.addresses_of(tensors)
        if self._counters is not None:
            addresses["counter"], _held = self._counters.take(stream)
        self._launch(stream, addresses)


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
