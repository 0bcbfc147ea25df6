"""Our kernels for sm90: the packing ones, and products on `wgmma`."""

from __future__ import annotations

import ctypes as C
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime import launch, params, torch_private
from ..._runtime.arithmetic import ceil_div, round_up
from ..._runtime.compiler import Variant
from ..._runtime.device import Device
from ..._runtime.driver import MapLayout
from ..._runtime.params import INT, POINTER, TENSOR_MAP, fields
from . import packing, tiles
from .tiles import STEP, Tile

_THREADS = 384


class _Params(C.Structure):
    _fields_ = fields(
        left=TENSOR_MAP,
        right=TENSOR_MAP,
        out=TENSOR_MAP,
        values=POINTER,
        meta=POINTER,
        bias=POINTER,
        masks=POINTER,
        rows=INT,
        columns=INT,
        steps=INT,
        row_tiles=INT,
        column_tiles=INT,
        band=INT,
    )


def product_variant(dtype: torch.dtype, tile: Tile, k_major: bool, transposed: bool, bias: bool) -> Variant:
    constants: dict[str, int | str] = {
        "ELEMENT": packing.ELEMENTS[dtype],
        "SPARSE": tile.sparse,
        "SLABS": tile.slabs,
        "COLUMNS": tile.columns,
        "CLUSTER": tile.cluster,
        "STAGES": tile.stages,
        "BOX_COLUMNS": tile.box_columns,
        "BOXES": tile.boxes,
        "RIGHT_K_MAJOR": k_major,
        "TRANSPOSED": transposed,
        "BIAS": bias,
        "SHARED_BYTES": tile.shared_bytes,
    }
    return Variant(
        "sparse24/product.cu", "fusedops_sparse24_product", tuple(constants.items()), (params.header(_Params),)
    )


class _Operand:
    """How TMA reaches a dense matrix: as it lies, or through a row-major copy with aligned rows."""

    def __init__(self, x: Tensor, either_order: bool = True) -> None:
        def reachable(inner: int) -> bool:
            pitch = x.stride(1 - inner)
            return x.stride(inner) == 1 and pitch % 8 == 0 and pitch >= x.shape[inner] and x.data_ptr() % 16 == 0

        self.inner = 0 if either_order and not reachable(1) and reachable(0) else 1
        self.copied = not reachable(self.inner)
        self._sizes = (x.shape[self.inner], x.shape[1 - self.inner])
        self._pitch = round_up(x.shape[1], 8) if self.copied else x.stride(1 - self.inner)

    def layout(self, box_rows: int) -> MapLayout:
        return MapLayout(self._sizes, (2 * self._pitch,), (64, box_rows))

    def copy(self, x: Tensor) -> Tensor:
        return x.new_empty_strided(x.shape, (self._pitch, 1)).copy_(x)


class _Result:
    """A row-major result. TMA stores whole 16 bytes, so other widths pass through a wider buffer."""

    def __init__(self, rows: int, columns: int, box_rows: int) -> None:
        self.shape, self._columns = (rows, round_up(columns, 8)), columns
        self.layout = MapLayout(self.shape[::-1], (2 * self.shape[1],), (64, box_rows))

    def finish(self, out: Tensor) -> Tensor:
        if self._columns % 8:
            return out[:, : self._columns].clone(memory_format=torch.contiguous_format)
        return out


def _launch(
    variant: Variant, tile: Tile, device: Device, shape: tuple[int, int, int], *pointers: str, **maps: MapLayout
) -> launch.Launch:
    rows, columns, depth = shape
    down, across = tile.counts(rows, columns)
    steps = 2 * ceil_div(depth, 2 * STEP)
    arguments = _Params(
        rows=rows, columns=columns, steps=steps, row_tiles=down, column_tiles=across, band=tile.band(*shape)
    )
    blocks = min(down * across, device.multiprocessors // tile.cluster) * tile.cluster
    kernel = launch.load(variant, device.ordinal)
    return launch.Launch(
        kernel, arguments, blocks=blocks, threads=_THREADS, pointers=pointers, maps=maps, dependent=True
    )


def _product(
    device: Device, values: Tensor, meta: Tensor, rows: int, dense: Tensor, bias: Tensor | None, transposed: bool
) -> Callable[..., Any]:
    depth, columns = dense.shape[transposed], dense.shape[not transposed]
    right, ordinal = _Operand(dense), device.ordinal
    k_major = right.inner == transposed
    tile = tiles.choose(rows, columns, k_major and transposed, device.multiprocessors)
    result = _Result(columns, rows, tile.box_columns) if transposed else _Result(rows, columns, 64)
    start = _launch(
        product_variant(dense.dtype, tile, k_major, transposed, bias is not None),
        tile,
        device,
        (rows, columns, depth),
        *("values", "meta", "bias"),
        right=right.layout((tile.columns if k_major else STEP) // tile.cluster),
        out=result.layout,
    )

    def product(values: Tensor, meta: Tensor, _: int, dense: Tensor, bias: Tensor | None, __: bool) -> Tensor:
        values, meta, out = values.contiguous(), meta.contiguous(), dense.new_empty(result.shape)
        if right.copied:
            dense = right.copy(dense)
        bias = None if bias is None else bias.contiguous()
        tensors = {"values": values, "meta": meta, "bias": bias, "right": dense, "out": out}
        start(torch_private.current_stream(ordinal), launch.addresses_of(tensors))
        return result.finish(out)

    return product


def _masked_product(device: Device, a: Tensor, b: Tensor, masks: Tensor) -> Callable[..., Any]:
    shape, tile = (a.shape[1], b.shape[1], a.shape[0]), tiles.MASKED
    left, right = _Operand(a, either_order=False), _Operand(b, either_order=False)
    if left.copied or right.copied or not tiles.masking_pays(*shape, device.multiprocessors):
        return packing.plan_masking_after_product(device, a, b, masks)
    result, variant = _Result(shape[0], shape[1], 64), product_variant(a.dtype, tile, False, False, False)
    maps = {"left": left.layout(STEP), "right": right.layout(STEP // tile.cluster), "out": result.layout}
    start = _launch(variant, tile, device, shape, "masks", **maps)

    def masked_product(a: Tensor, b: Tensor, masks: Tensor) -> Tensor:
        masks, out = masks.contiguous(), a.new_empty(result.shape)
        tensors = {"masks": masks, "left": a, "right": b, "out": out}
        start(torch_private.current_stream(device.ordinal), launch.addresses_of(tensors))
        return result.finish(out)

    return masked_product


_PLANNERS: dict[str, Callable[..., Callable[..., Any]]] = packing.PLANNERS | {
    "product": _product,
    "masked_product": _masked_product,
}


def objections(multiplies: bool, device: Device, dtype: torch.dtype) -> list[str]:
    if device.arch != 90:
        return [f"needs a Hopper GPU (sm90), not {device}"]
    return packing.dtype_objections(multiplies, dtype)


def plan(step: str, device: Device, *arguments: Any) -> Callable[..., Any]:
    return _PLANNERS[step](device, *arguments)
