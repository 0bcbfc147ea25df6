"""Plans the products of a fused MLP, which apply its activation or that one's derivative on the way out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...._runtime.device import Device
from ..._format import ABSENT, strips_shape
from . import tiles
from .product import ACTIVATE, DIFFERENTIATE, KEEP, Form, Operand, Product, contiguous


class _Fused:
    """`x @ S.t()`, with none, one or two results."""

    def __init__(
        self, device: Device, rows: int, x: Tensor, bias: Tensor | None, fusion: int, activation: str, gated: bool
    ) -> None:
        tokens, depth = x.shape
        tile = tiles.choose_fused(rows, tokens, gated, device.multiprocessors)
        form = Form(x.dtype, tile, True, True, bias is not None, fusion, activation, gated)
        self.strips_shape = strips_shape(tokens, rows)
        self._right, self._result = Operand(x, either_order=False), form.result(rows, tokens)
        self._outputs = ("out", "second_out")[: 0 if fusion == KEEP else 2 if fusion == DIFFERENTIATE and gated else 1]
        maps = {"right": form.right_layout(self._right)} | dict.fromkeys(self._outputs, self._result.layout)
        self._start = Product(form, device, (rows, tokens, depth), ("values", "meta", "bias", "kept", "kept_up"), maps)

    def __call__(
        self, values: Tensor, meta: Tensor, x: Tensor, bias: Tensor | None, kept: Tensor | None, up: Tensor | None
    ) -> list[Tensor]:
        outputs = {name: x.new_empty(self._result.shape) for name in self._outputs}
        inputs = {"values": values, "meta": meta, "bias": bias, "kept": kept, "kept_up": up}
        readable = {name: contiguous(each) for name, each in inputs.items()}
        self._start({**readable, **outputs, "right": self._right.readable(x)})
        return [self._result.finish(out) for out in outputs.values()]


def kept_product(
    device: Device, values: Tensor, meta: Tensor, rows: int, x: Tensor, bias: Tensor | None
) -> Callable[..., Any]:
    fused = _Fused(device, rows, x, bias, KEEP, "", False)

    def run(values: Tensor, meta: Tensor, _: int, x: Tensor, bias: Tensor | None) -> Tensor:
        kept = x.new_empty(fused.strips_shape)
        fused(values, meta, x, bias, kept, None)
        return kept

    return run


def activated_product(
    device: Device,
    values: Tensor,
    meta: Tensor,
    rows: int,
    x: Tensor,
    bias: Tensor | None,
    activation: str,
    up: Tensor | None,
    keep: bool,
) -> Callable[..., Any]:
    fused = _Fused(device, rows, x, bias, ACTIVATE, activation, up is not None)

    def run(
        values: Tensor, meta: Tensor, _: int, x: Tensor, bias: Tensor | None, __: str, up: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tensor]:
        kept = x.new_empty(fused.strips_shape if keep else ABSENT)
        (out,) = fused(values, meta, x, bias, kept if keep else None, up)
        return out, kept

    return run


def differentiated_product(
    device: Device,
    values: Tensor,
    meta: Tensor,
    rows: int,
    d_out: Tensor,
    activation: str,
    kept: Tensor,
    up: Tensor | None,
) -> Callable[..., Any]:
    fused = _Fused(device, rows, d_out, None, DIFFERENTIATE, activation, up is not None)

    def run(
        values: Tensor, meta: Tensor, _: int, d_out: Tensor, __: str, kept: Tensor, up: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        d_kept, *d_up = fused(values, meta, d_out, None, kept, up)
        return d_kept, d_up[0] if d_up else d_out.new_empty(ABSENT)

    return run
