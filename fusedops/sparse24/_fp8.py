"""xFormers' two FP8 2:4 operators."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.arithmetic import ceil_div
from .._runtime.settings import scoped_names
from . import _codes, _steps, _validate
from ._backends import pytorch
from ._format import FP8, SQUARE, codes_shape, meta_shape

_TAIL = 1
"""Bytes after the metadata. They tell it from the first release's, which is plain rows of nibbles."""
_NO_PAIR = 0b1100
"""A valid nibble for the padding."""


def _check(name: str, x: Tensor, *dtypes: torch.dtype) -> None:
    if x.dim() != 2 or x.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise RuntimeError(f"{name} must be a matrix of {wanted}, got {x.dtype} of shape {tuple(x.shape)}")


def _sparse24_sm90_cutlass_compress(a: Tensor) -> tuple[Tensor, Tensor]:
    """The values and opaque metadata of a matrix whose rows are already 2:4."""
    _check("a", a, FP8, torch.bfloat16)
    pairs, meta = _codes.pack(a.detach())
    return pairs, F.pad(meta.flatten(), (0, _TAIL))


def _meta(mdata: Tensor, rows: int, depth: int, device: torch.device) -> Tensor:
    down, across, panel = shape = meta_shape(rows, depth)
    octets = 4 * ceil_div(depth, 32)
    _validate.field("a_mdata", mdata, [(down * across * panel + _TAIL,), (rows * octets,)], torch.uint8, device)
    if len(mdata) != rows * octets:
        return mdata[:-_TAIL].view(shape)
    nibbles = torch.stack([mdata & 15, mdata >> 4], -1).view(rows, 2 * octets)
    return pytorch.meta_of(F.pad(nibbles, (0, 16 * across - 2 * octets, 0, -rows % SQUARE), value=_NO_PAIR))


def _sparse24_fp8_sm90_cutlass_gemm(
    a: Tensor,
    a_mdata: Tensor,
    b: Tensor,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    swizzle_size: int = 8,
    swizzle_axis: str = "n",
    sm_count: int = 128,
) -> Tensor:
    """`a_scale * (A @ b) * b_scale` in bfloat16. The last three arguments have no effect."""
    _check("a", a, FP8)
    _check("b", b, FP8)
    _validate.one_of("swizzle_axis", swizzle_axis, ("n", "m"), RuntimeError)
    rows, (depth, columns) = len(a), b.shape
    _validate.field("a", a, [codes_shape(rows, depth)], FP8, b.device)
    meta = _meta(a_mdata, rows, depth, b.device)
    for name, scale, shape in (("a_scale", a_scale, (rows, 1)), ("b_scale", b_scale, (1, columns))):
        if scale is not None and (scale.shape, scale.dtype, scale.device) != (shape, torch.float32, b.device):
            raise RuntimeError(f"{name} must be float32 of shape {shape} on {b.device}, got {tuple(scale.shape)}")
    scales = [None if scale is None else scale.detach().flatten() for scale in (a_scale, b_scale)]
    return _steps.fp8_product(scoped_names(), b.detach(), a.detach().view(torch.uint8), meta, *scales)
