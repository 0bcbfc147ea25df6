"""Launches our kernels that prune, pack, unpack and mask. They run on sm80 and later."""

from __future__ import annotations

import ctypes as C
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.arithmetic import ceil_div
from ..._runtime.compiler import Constants, Variant
from ..._runtime.device import Device
from ..._runtime.launch import Launch, current_stream, load, params_bytes
from .._format import ALGORITHMS, SQUARE, Algorithm, form_layouts, masks_shape
from . import pytorch

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_RULES = ("given", "greedy", "causal", "rows")
GIVEN = Algorithm("given", False)
_THREADS = 256


class _Matrix(C.Structure):
    _fields_ = (
        ("data", C.c_void_p),
        ("row_bytes", C.c_int64),
        *((name, C.c_int) for name in ("rows", "columns", "aligned", "unused")),
    )


_FORMS = ("values", "meta", "values_t", "meta_t")


class _PackParams(C.Structure):
    _fields_ = (("x", _Matrix), *((name, C.c_void_p) for name in ("masks", *_FORMS)), ("flipped", C.c_int))


class _UnpackParams(C.Structure):
    _fields_ = (("out", _Matrix), ("values", C.c_void_p), ("meta", C.c_void_p))


class _ScaleParams(C.Structure):
    _fields_ = (
        ("x", _Matrix),
        ("out", _Matrix),
        ("masks", C.c_void_p),
        ("pruned", C.c_float),
        ("kept", C.c_float),
        ("flipped", C.c_int),
    )


def _variant(name: str, params: type[C.Structure], dtype: torch.dtype, arch: int, **constants: int) -> Variant:
    defined: Constants = (("ELEMENT", ELEMENTS[dtype]), params_bytes(params), *constants.items())
    return Variant(f"sparse24/{name}.cu", f"fusedops_sparse24_{name}", defined, arch)


def pack_variant(
    dtype: torch.dtype, arch: int, algorithm: Algorithm, straight: bool, transpose: bool, with_meta: bool
) -> Variant:
    return _variant(
        "pack",
        _PackParams,
        dtype,
        arch,
        RULE=_RULES.index(algorithm.rule),
        MAGNITUDE=algorithm.magnitude,
        STRAIGHT=straight,
        TRANSPOSE=transpose,
        META=with_meta,
        SHARED_BYTES=(straight + transpose) * SQUARE * SQUARE * (4 * dtype.itemsize + 1) // 8,
    )


def unpack_variant(dtype: torch.dtype, arch: int) -> Variant:
    return _variant("unpack", _UnpackParams, dtype, arch)


def scale_variant(dtype: torch.dtype, arch: int) -> Variant:
    return _variant("scale", _ScaleParams, dtype, arch)


def _new_matrix(rows: int, columns: int, dtype: torch.dtype) -> _Matrix:
    return _Matrix(None, columns * dtype.itemsize, rows, columns, columns * dtype.itemsize % 16 == 0)


def _matrix(x: Tensor) -> tuple[_Matrix, bool]:
    """How a kernel sees `x`, and whether it must be made contiguous first."""
    if x.stride(1) != 1 and x.shape[1] > 1:
        return _new_matrix(x.shape[0], x.shape[1], x.dtype), True
    row_bytes = x.stride(0) * x.element_size()
    return _Matrix(None, row_bytes, *x.shape, (row_bytes | x.data_ptr()) % 16 == 0), False


def _launch(variant: Variant, device: Device, params: C.Structure, matrix: _Matrix, *pointers: str) -> Launch:
    squares = ceil_div(matrix.rows, SQUARE) * ceil_div(matrix.columns, SQUARE)
    return Launch(load(variant, device.ordinal), params, blocks=squares, threads=_THREADS, pointers=pointers)


def _packer(
    device: Device, x: Tensor, algorithm: Algorithm, flipped: bool, *wanted: bool
) -> Callable[..., tuple[Tensor, ...]]:
    (matrix, copy), layouts = _matrix(x), form_layouts(x, *wanted)
    variant = pack_variant(x.dtype, device.arch, algorithm, *wanted)
    launch = _launch(variant, device, _PackParams(matrix, flipped=flipped), matrix, "x.data", "masks", *_FORMS)

    def pack(x: Tensor, masks: Tensor, *_: bool) -> tuple[Tensor, ...]:
        x, masks = x.contiguous() if copy else x, masks.contiguous()
        forms = tuple(x.new_empty(shape, dtype=dtype) for shape, dtype in layouts)
        launch(current_stream(device.ordinal), [each.data_ptr() for each in (x, masks, *forms)])
        return forms

    return pack


def _prune(device: Device, x: Tensor, algo: str) -> Callable[..., Any]:
    pack, shape = _packer(device, x, ALGORITHMS[algo], False, True, ALGORITHMS[algo].both_ways, True), x.shape

    def prune(x: Tensor, _: str) -> tuple[Tensor, ...]:
        masks = x.new_empty(masks_shape(*shape), dtype=torch.uint8)
        return *pack(x, masks), masks

    return prune


def _pack(device: Device, x: Tensor, masks: Tensor, flipped: bool, *wanted: bool) -> Callable[..., Any]:
    return _packer(device, x, GIVEN, flipped, *wanted)


def _unpack(device: Device, values: Tensor, meta: Tensor, rows: int, columns: int) -> Callable[..., Any]:
    matrix = _new_matrix(rows, columns, values.dtype)
    variant = unpack_variant(values.dtype, device.arch)
    launch = _launch(variant, device, _UnpackParams(matrix), matrix, "out.data", "values", "meta")

    def unpack(values: Tensor, meta: Tensor, *_: int) -> Tensor:
        values, meta, out = values.contiguous(), meta.contiguous(), values.new_empty(rows, columns)
        launch(current_stream(device.ordinal), (out.data_ptr(), values.data_ptr(), meta.data_ptr()))
        return out

    return unpack


def _scale(device: Device, x: Tensor, masks: Tensor, flipped: bool, *factors: float) -> Callable[..., Any]:
    matrix, copy = _matrix(x)
    result = _new_matrix(x.shape[0], x.shape[1], x.dtype)
    params = _ScaleParams(matrix, result, None, *(pytorch.rounded(factor, x.dtype) for factor in factors), flipped)
    launch = _launch(scale_variant(x.dtype, device.arch), device, params, matrix, "x.data", "out.data", "masks")

    def scale(x: Tensor, masks: Tensor, *_: object) -> Tensor:
        x, masks, out = x.contiguous() if copy else x, masks.contiguous(), x.new_empty(x.shape)
        launch(current_stream(device.ordinal), (x.data_ptr(), out.data_ptr(), masks.data_ptr()))
        return out

    return scale


def plan_masking_after_product(device: Device, a: Tensor, b: Tensor, masks: Tensor) -> Callable[..., Any]:
    """`masked_product` as cuBLAS and a pass of its own."""
    scale = _scale(device, a.new_empty(a.shape[1], b.shape[1], device="meta"), masks, False, 0, 1)
    return lambda a, b, masks: scale(pytorch.multiply(a.t(), b, None, False), masks)


PLANNERS: dict[str, Callable[..., Callable[..., Any]]] = {
    "prune": _prune,
    "pack": _pack,
    "unpack": _unpack,
    "scale": _scale,
}


def dtype_objections(multiplies: bool, dtype: torch.dtype) -> list[str]:
    if dtype in ELEMENTS and not (multiplies and dtype == torch.float32):
        return []
    return [f"does not {'multiply' if multiplies else 'take'} {dtype}"]
