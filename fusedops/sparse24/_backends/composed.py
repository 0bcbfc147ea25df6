"""The steps of fused MLPs and of FP8, for a backend without kernels for them: other steps and plain operations.

The first argument of each runs another step, by its name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import torch_private
from .. import _activations, _codes
from .._format import ABSENT, MOST_UNROUNDED_TOKENS, strips_shape

Run = Callable[..., Any]

_TO_STRIPS = (4, 0, 6, 2, 1, 5, 3)
"""This puts tokens (strip, half, pair, element) and hidden units (strip, half, row) in the registers' order."""
_FROM_STRIPS = tuple(map(_TO_STRIPS.index, range(7)))


def to_strips(x: Tensor) -> Tensor:
    down, across, _ = shape = strips_shape(*x.shape)
    padded = F.pad(x, (0, -x.shape[1] % 16, 0, -x.shape[0] % 16))
    return padded.reshape(across, 2, 4, 2, down, 2, 8).permute(_TO_STRIPS).reshape(shape)


def from_strips(strips: Tensor, tokens: int, hidden: int) -> Tensor:
    down, across, _ = strips.shape
    padded = strips.reshape(down, across, 8, 4, 2, 2, 2).permute(_FROM_STRIPS).reshape(16 * across, 16 * down)
    return padded[:tokens, :hidden]


def kept_product(run: Run, values: Tensor, meta: Tensor, rows: int, x: Tensor, bias: Tensor | None) -> Tensor:
    return to_strips(run("product", values, meta, rows, x, bias, True))


def activated_product(
    run: Run,
    values: Tensor,
    meta: Tensor,
    rows: int,
    x: Tensor,
    bias: Tensor | None,
    activation: str,
    up: Tensor | None,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    sums = run("product", values, meta, rows, x, bias, True)
    out = _activations.activated(sums, activation, None if up is None else from_strips(up, *sums.shape))
    return out.contiguous(), to_strips(sums) if keep else x.new_empty(ABSENT)


def differentiated_product(
    run: Run, values: Tensor, meta: Tensor, rows: int, d_out: Tensor, activation: str, kept: Tensor, up: Tensor | None
) -> tuple[Tensor, Tensor]:
    sums = run("product", values, meta, rows, d_out, None, True)
    up = None if up is None else from_strips(up, *sums.shape)
    d_kept, d_up = _activations.gradients(sums, from_strips(kept, *sums.shape), activation, up)
    return d_kept.contiguous(), d_out.new_empty(ABSENT) if d_up is None else d_up.contiguous()


def prune_activated(run: Run, x: Tensor, activation: str, up: Tensor | None, algo: str) -> tuple[Tensor, ...]:
    return run("prune", _activations.activated(x, activation, up), algo)


def pack_activated(
    run: Run,
    x: Tensor,
    activation: str,
    derivative: bool,
    factor: Tensor,
    second: Tensor | None,
    masks: Tensor,
    transpose: bool,
) -> tuple[Tensor, Tensor]:
    function, backward = _activations.ACTIVATIONS[activation]
    factor = factor if second is None else factor * second
    dense = backward(factor, x) if derivative else factor * function(x)
    values, _, values_t, _ = run("pack", dense, masks, False, True, transpose, False)
    return values, values_t


def _sums(codes: Tensor, meta: Tensor, dense: Tensor) -> Tensor:
    """`[dense's rows, the matrix's rows]`, in at least float32."""
    in_16_bits = dense.is_cuda and dense.dtype.itemsize <= 2
    dtype = (dense.dtype if dense.dtype.itemsize == 2 else torch.bfloat16) if in_16_bits else _codes.wide(dense.dtype)
    dense, matrix = dense.to(dtype), _codes.unpack(codes, meta, dense.shape[1], dtype)
    with torch_private.without_autocast():
        return torch.mm(dense, matrix.t(), torch.float32) if in_16_bits else dense @ matrix.t()


def fp8_product(
    run: Run, dense: Tensor, codes: Tensor, meta: Tensor, row_scales: Tensor | None, column_scales: Tensor | None
) -> Tensor:
    out = _sums(codes, meta, dense.t()).t()
    out = out if row_scales is None else out * row_scales[:, None]
    out = out if column_scales is None else out * column_scales
    return out.to(torch.bfloat16, memory_format=torch.contiguous_format).contiguous()


def fp8_linear(run: Run, x: Tensor, codes: Tensor, meta: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if len(x) <= MOST_UNROUNDED_TOKENS:
        out = _sums(codes, meta, x) * scales
    else:
        rounded, largest = _codes.quantize(x)
        out = _sums(codes, meta, rounded) * scales * _codes.scales_for(largest)[:, None]
    return (out if bias is None else out + bias).to(x.dtype)


STEPS: dict[str, Run] = {
    step.__name__: step
    for step in (
        kept_product,
        activated_product,
        differentiated_product,
        prune_activated,
        pack_activated,
        fp8_product,
        fp8_linear,
    )
}
