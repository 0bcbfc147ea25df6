"""Plans the products of a matrix of FP8 codes."""

from __future__ import annotations

import ctypes as C
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._runtime import launch, params, torch_private
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Variant
from ...._runtime.device import Device
from ...._runtime.params import INT, INT64, POINTER, fields
from ..._format import MOST_UNROUNDED_TOKENS
from .. import packing
from . import narrow, parts, tiles
from .product import Form, Operand, contiguous

_ROWS_PER_BLOCK = 4


class _QuantizeParams(C.Structure):
    _fields_ = fields(x=POINTER, codes=POINTER, scales=POINTER, x_pitch=INT64, code_pitch=INT, rows=INT, depth=INT)


def quantize_variant(dtype: torch.dtype) -> Variant:
    constants, headers = (("ELEMENT", packing.ELEMENTS[dtype]),), (params.header(_QuantizeParams),)
    return Variant("sparse24/quantize.cu", "fusedops_sparse24_quantize", constants, headers)


def _multiplier(
    device: Device, dtype: torch.dtype, codes: Tensor, dense: Tensor, transposed: bool, has_bias: bool
) -> Callable[..., Tensor]:
    """`dense` is bytes, with a row for each column of the product."""
    rows, (columns, depth) = len(codes), dense.shape
    left, right = Operand(codes, either_order=False), Operand(dense, either_order=False)
    split = tiles.choose_split(rows, columns, depth, device.multiprocessors) if transposed else None
    tile = split or tiles.choose_fp8(rows, columns, transposed, device.multiprocessors)
    form = Form(dtype, tile.for_fp8(), True, transposed, has_bias)
    result = form.result(rows, columns)
    maps = {"left": left.layout(128, 32), "right": form.right_layout(right), "out": result.layout}
    start = parts.plan(form, device, (rows, columns, depth), ("meta", "row_scales", "column_scales", "bias"), maps)

    def multiply(codes: Tensor, dense: Tensor, **vectors: Tensor | None) -> Tensor:
        out = dense.new_empty(result.shape, dtype=dtype)
        readable = {name: contiguous(x) for name, x in vectors.items()}
        start(readable | {"left": left.readable(codes), "right": right.readable(dense), "out": out})
        return result.finish(out)

    return multiply


def product(device: Device, dense: Tensor, codes: Tensor, *_: Tensor | None) -> Callable[..., Any]:
    multiply = _multiplier(device, torch.bfloat16, codes, dense.view(torch.uint8).t(), False, False)

    def run(dense: Tensor, codes: Tensor, meta: Tensor, of_rows: Tensor | None, of_columns: Tensor | None) -> Tensor:
        dense = dense.view(torch.uint8).t()
        return multiply(codes, dense, meta=meta, row_scales=of_rows, column_scales=of_columns, bias=None)

    return run


def linear(
    device: Device, x: Tensor, codes: Tensor, meta: Tensor, scales: Tensor, bias: Tensor | None
) -> Callable[..., Any]:
    (tokens, depth), (rows, pitch) = x.shape, codes.shape
    if tokens <= MOST_UNROUNDED_TOKENS:
        return narrow.plan(device, rows, x, pitch)
    chunks = narrow.Chunks(x)
    shape, strides = (tokens, chunks.depth), (round_up(depth, 16), 1)
    quantize = launch.Launch(
        launch.load(quantize_variant(x.dtype), device.ordinal),
        _QuantizeParams(x_pitch=chunks.pitch, code_pitch=strides[0], rows=tokens, depth=chunks.depth),
        blocks=ceil_div(tokens, _ROWS_PER_BLOCK),
        threads=32 * _ROWS_PER_BLOCK,
        pointers=("x", "codes", "scales"),
    )
    like_rounded = torch.empty_strided(shape, strides, dtype=torch.uint8, device="meta")
    multiply = _multiplier(device, x.dtype, codes, like_rounded, True, bias is not None)

    def run(x: Tensor, codes: Tensor, meta: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        x, rounded = chunks.readable(x), codes.new_empty_strided(shape, strides)
        token_scales = scales.new_empty(tokens)
        addresses = launch.addresses_of({"x": x, "codes": rounded, "scales": token_scales})
        quantize(torch_private.current_stream(device.ordinal), addresses)
        return multiply(codes, rounded, meta=meta, row_scales=scales, column_scales=token_scales, bias=bias)

    return run
