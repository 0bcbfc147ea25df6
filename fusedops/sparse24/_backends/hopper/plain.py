"""Plans the 16-bit products: packed times dense, and dense times dense under a mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...._runtime.device import Device
from .. import packing
from . import narrow, parts, tiles
from .product import Form, Operand, Product, contiguous
from .tiles import STEP


def product(
    device: Device, values: Tensor, meta: Tensor, rows: int, dense: Tensor, bias: Tensor | None, transposed: bool
) -> Callable[..., Any]:
    depth, columns = dense.shape[transposed], dense.shape[not transposed]
    if transposed and columns <= tiles.MOST_NARROW_TOKENS:
        linear = narrow.plan(device, rows, dense)
        return lambda values, meta, _, dense, bias, __: linear(dense, values, meta, None, bias)
    right = Operand(dense)
    k_major = right.inner == transposed
    is_linear = k_major and transposed
    split = tiles.choose_split(rows, columns, depth, device.multiprocessors) if is_linear else None
    tile = split or tiles.choose(rows, columns, is_linear, device.multiprocessors)
    form = Form(dense.dtype, tile, k_major, transposed, bias is not None)
    result = form.result(rows, columns)
    maps = {"right": form.right_layout(right), "out": result.layout}
    start = parts.plan(form, device, (rows, columns, depth), ("values", "meta", "bias"), maps)

    def run(values: Tensor, meta: Tensor, _: int, dense: Tensor, bias: Tensor | None, __: bool) -> Tensor:
        out = dense.new_empty(result.shape)
        packed = {"values": values.contiguous(), "meta": meta.contiguous()}
        start(packed | {"bias": contiguous(bias), "right": right.readable(dense), "out": out})
        return result.finish(out)

    return run


def masked_product(device: Device, a: Tensor, b: Tensor, masks: Tensor) -> Callable[..., Any]:
    rows, columns, _ = shape = (a.shape[1], b.shape[1], a.shape[0])
    left, right = Operand(a, either_order=False), Operand(b, either_order=False)
    if left.copied or right.copied or not tiles.masking_pays(*shape, device.multiprocessors):
        return packing.plan_masking_after_product(device, a, b, masks)
    form = Form(a.dtype, tiles.MASKED)
    result = form.result(rows, columns)
    maps = {"left": left.layout(STEP), "right": form.right_layout(right), "out": result.layout}
    start = Product(form, device, shape, ["masks"], maps)

    def run(a: Tensor, b: Tensor, masks: Tensor) -> Tensor:
        out = a.new_empty(result.shape)
        start({"masks": masks.contiguous(), "left": a, "right": b, "out": out})
        return result.finish(out)

    return run
