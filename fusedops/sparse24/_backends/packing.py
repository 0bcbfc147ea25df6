"""Launches our kernels that prune, pack, unpack and mask. They run on sm80 and later."""

from __future__ import annotations

import ctypes as C
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import launch, params, torch_private
from ..._runtime.arithmetic import ceil_div
from ..._runtime.compiler import Constants, Variant
from ..._runtime.device import Device
from ..._runtime.params import FLOAT, INT, INT64, POINTER, fields
from .. import _activations
from .._format import ALGORITHMS, SQUARE, Algorithm, form_layouts, masks_shape
from . import pytorch

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_RULES = ("given", "greedy", "causal", "rows")
GIVEN = Algorithm("given", False)
_THREADS = 256


class _Matrix(C.Structure):
    _fields_ = fields(data=POINTER, row_bytes=INT64, rows=INT, columns=INT, aligned=INT)


_INPUTS = ("x", "factor", "second_factor")
_FORMS = ("values", "meta", "values_t", "meta_t")


class _PackParams(C.Structure):
    _fields_ = fields(
        x=_Matrix,
        factor=_Matrix,
        second_factor=_Matrix,
        masks=POINTER,
        values=POINTER,
        meta=POINTER,
        values_t=POINTER,
        meta_t=POINTER,
        flipped=INT,
        one=INT,
    )


class _UnpackParams(C.Structure):
    _fields_ = fields(out=_Matrix, values=POINTER, meta=POINTER)


class _ScaleParams(C.Structure):
    _fields_ = fields(x=_Matrix, out=_Matrix, masks=POINTER, pruned=FLOAT, kept=FLOAT, flipped=INT)


def _variant(name: str, structure: type[C.Structure], dtype: torch.dtype, arch: int, **constants: int) -> Variant:
    defined: Constants = (("ELEMENT", ELEMENTS[dtype]), *constants.items())
    return Variant(
        f"sparse24/{name}.cu",
        f"fusedops_sparse24_{name}",
        defined,
        (params.header(structure), _activations.HEADER),
        arch,
    )


class Pointwise(NamedTuple):
    """What is done to a matrix as it is packed."""

    activation: str = ""
    derivative: bool = False
    factors: int = 0


AS_IT_IS = Pointwise()


def pack_variant(
    dtype: torch.dtype,
    arch: int,
    algorithm: Algorithm,
    straight: bool,
    transpose: bool,
    with_meta: bool,
    pointwise: Pointwise = AS_IT_IS,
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
        ACTIVATION=_activations.NUMBERS[pointwise.activation],
        DERIVATIVE=pointwise.derivative,
        FACTORS=pointwise.factors,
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


def _launcher(
    variant: Variant, device: Device, arguments: C.Structure, matrix: _Matrix, *pointers: str
) -> Callable[..., None]:
    """The result takes the kernel's tensors by name."""
    squares = ceil_div(matrix.rows, SQUARE) * ceil_div(matrix.columns, SQUARE)
    kernel = launch.load(variant, device.ordinal)
    start = launch.Launch(kernel, arguments, blocks=squares, threads=_THREADS, pointers=pointers)
    return lambda **tensors: start(torch_private.current_stream(device.ordinal), launch.addresses_of(tensors))


def _packer(
    device: Device,
    inputs: Sequence[Tensor],
    algorithm: Algorithm,
    flipped: bool,
    wanted: tuple[bool, bool, bool],
    pointwise: Pointwise = AS_IT_IS,
) -> Callable[[Sequence[Tensor], Tensor], tuple[Tensor, ...]]:
    """`inputs` are the matrix and its factors. `wanted` are the straight form, the transpose, and their metadata."""
    x, names = inputs[0], _INPUTS[: len(inputs)]
    matrices, copies = zip(*map(_matrix, inputs), strict=True)
    layouts = form_layouts(x, *wanted)
    variant = pack_variant(x.dtype, device.arch, algorithm, *wanted, pointwise)
    arguments = _PackParams(*matrices, flipped=flipped, one=1)
    start = _launcher(variant, device, arguments, matrices[0], *(f"{name}.data" for name in names), "masks", *_FORMS)

    def pack(inputs: Sequence[Tensor], masks: Tensor) -> tuple[Tensor, ...]:
        readable = [x.contiguous() if copy else x for x, copy in zip(inputs, copies, strict=True)]
        forms = tuple(readable[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts)
        start(masks=masks.contiguous(), **dict(zip((*names, *_FORMS), (*readable, *forms), strict=True)))
        return forms

    return pack


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def _prune_activated(device: Device, x: Tensor, activation: str, up: Tensor | None, algo: str) -> Callable[..., Any]:
    wanted, pointwise = (True, ALGORITHMS[algo].both_ways, True), Pointwise(activation, factors=int(up is not None))
    pack, shape = _packer(device, _present(x, up), ALGORITHMS[algo], False, wanted, pointwise), masks_shape(*x.shape)

    def prune(x: Tensor, _: str, up: Tensor | None = None, *__: str) -> tuple[Tensor, ...]:
        masks = x.new_empty(shape, dtype=torch.uint8)
        return *pack(_present(x, up), masks), masks

    return prune


def _prune(device: Device, x: Tensor, algo: str) -> Callable[..., Any]:
    return _prune_activated(device, x, "", None, algo)


def _pack(
    device: Device, x: Tensor, masks: Tensor, flipped: bool, straight: bool, transpose: bool, with_meta: bool
) -> Callable[..., Any]:
    pack = _packer(device, [x], GIVEN, flipped, (straight, transpose, with_meta))
    return lambda x, masks, *_: pack([x], masks)


def _pack_activated(
    device: Device,
    x: Tensor,
    activation: str,
    derivative: bool,
    factor: Tensor,
    second: Tensor | None,
    masks: Tensor,
    transpose: bool,
) -> Callable[..., Any]:
    inputs = _present(x, factor, second)
    pack = _packer(
        device, inputs, GIVEN, False, (True, transpose, False), Pointwise(activation, derivative, len(inputs) - 1)
    )
    return lambda x, _, __, factor, second, masks, ___: pack(_present(x, factor, second), masks)[::2]


def _unpack(device: Device, values: Tensor, meta: Tensor, rows: int, columns: int) -> Callable[..., Any]:
    matrix = _new_matrix(rows, columns, values.dtype)
    variant = unpack_variant(values.dtype, device.arch)
    start = _launcher(variant, device, _UnpackParams(matrix), matrix, "out.data", "values", "meta")

    def unpack(values: Tensor, meta: Tensor, *_: int) -> Tensor:
        values, meta, out = values.contiguous(), meta.contiguous(), values.new_empty(rows, columns)
        start(out=out, values=values, meta=meta)
        return out

    return unpack


def _scale(device: Device, x: Tensor, masks: Tensor, flipped: bool, *factors: float) -> Callable[..., Any]:
    matrix, copy = _matrix(x)
    result = _new_matrix(x.shape[0], x.shape[1], x.dtype)
    pruned, kept = (pytorch.rounded(factor, x.dtype) for factor in factors)
    arguments = _ScaleParams(x=matrix, out=result, pruned=pruned, kept=kept, flipped=flipped)
    start = _launcher(scale_variant(x.dtype, device.arch), device, arguments, matrix, "x.data", "out.data", "masks")

    def scale(x: Tensor, masks: Tensor, *_: object) -> Tensor:
        x, masks, out = x.contiguous() if copy else x, masks.contiguous(), x.new_empty(x.shape)
        start(x=x, out=out, masks=masks)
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
    "prune_activated": _prune_activated,
    "pack_activated": _pack_activated,
}
_FLOAT32_STEPS = ("prune", "pack", "unpack", "scale")


def dtype_objections(step: str, dtype: torch.dtype) -> list[str]:
    if dtype.itemsize <= 2 or (dtype == torch.float32 and step in _FLOAT32_STEPS):
        return []
    return [f"does not {'multiply' if step.endswith('product') else 'take'} {dtype}"]
