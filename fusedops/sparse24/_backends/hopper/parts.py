"""A linear layer with too few tiles to fill the card: its depth is split over blocks, and their sums are added up."""

from __future__ import annotations

import ctypes as C
from collections.abc import Mapping

import torch
from torch import Tensor

from ...._runtime import launch, params, torch_private
from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Variant
from ...._runtime.device import Device
from ...._runtime.driver import MapLayout
from ...._runtime.params import INT, POINTER, fields
from .. import packing
from .product import PARTIAL, Form, Product

_POINTERS = ("parts", "row_scales", "column_scales", "bias", "out")
_THREADS = 256


class _Params(C.Structure):
    _fields_ = fields(**dict.fromkeys(_POINTERS, POINTER), count=INT, rows=INT, columns=INT)


def variant(dtype: torch.dtype) -> Variant:
    constants, headers = (("ELEMENT", packing.ELEMENTS[dtype]),), (params.header(_Params),)
    return Variant("sparse24/add_parts.cu", "fusedops_sparse24_add_parts", constants, headers)


class InParts:
    """Stands in for the `Product` of a transposed form, whose result's rows need no padding."""

    def __init__(
        self, form: Form, device: Device, shape: tuple[int, int, int], maps: Mapping[str, MapLayout], count: int
    ) -> None:
        rows, columns, _ = shape
        operands = {name: layout for name, layout in maps.items() if name != "out"}
        pointers = ("meta", "parts") if form.tile.fp8 else ("values", "meta", "parts")
        self._multiply = Product(form._replace(fusion=PARTIAL, bias=False), device, shape, pointers, operands, count)
        self._floats, self._ordinal = count * rows * columns, device.ordinal
        self._add = launch.Launch(
            launch.load(variant(form.dtype), device.ordinal),
            _Params(count=count, rows=rows, columns=columns),
            blocks=ceil_div(rows * columns, _THREADS),
            threads=_THREADS,
            pointers=_POINTERS if form.tile.fp8 else ("parts", "bias", "out"),
            dependent=True,
        )

    def __call__(self, tensors: Mapping[str, Tensor | None]) -> None:
        out = tensors["out"]
        assert out is not None
        tensors = {**tensors, "parts": out.new_empty(self._floats, dtype=torch.float32)}
        self._multiply(tensors)
        self._add(torch_private.current_stream(self._ordinal), launch.addresses_of(tensors))


def plan(
    form: Form, device: Device, shape: tuple[int, int, int], pointers: tuple[str, ...], maps: Mapping[str, MapLayout]
) -> Product | InParts:
    count = form.tile.parts(*shape, device.multiprocessors) if form.transposed else 1
    return Product(form, device, shape, pointers, maps) if count == 1 else InParts(form, device, shape, maps, count)
