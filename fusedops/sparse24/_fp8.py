"""xFormers' two FP8 2:4 operators, in plain PyTorch: the right results on any device, at dense speed."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import torch_private
from .._runtime.arithmetic import round_up
from . import _validate
from ._backends import pytorch

_FP8 = torch.float8_e4m3fn
_ALIGNMENT = 32


def _check(name: str, x: Tensor, *dtypes: torch.dtype) -> None:
    if x.dim() != 2 or x.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise RuntimeError(f"{name} must be a matrix of {wanted}, got {x.dtype} of shape {tuple(x.shape)}")


def _sparse24_sm90_cutlass_compress(a: Tensor) -> tuple[Tensor, Tensor]:
    """The values and opaque metadata of a matrix whose rows are already 2:4."""
    _check("a", a, _FP8, torch.bfloat16)
    depth = round_up(a.shape[1], _ALIGNMENT)
    groups = F.pad(a.detach().bfloat16(), (0, depth - a.shape[1])).reshape(len(a), depth // 4, 4)
    pairs, nibbles = pytorch.split(groups, groups != 0)
    return pairs.flatten(1).to(a.dtype), (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).flatten()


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
    _check("a", a, _FP8)
    _check("b", b, _FP8)
    _validate.one_of("swizzle_axis", swizzle_axis, ("n", "m"), RuntimeError)
    rows, (depth, columns) = len(a), b.shape
    padded = round_up(depth, _ALIGNMENT)
    _validate.field("a", a, [(rows, padded // 2)], _FP8, b.device)
    _validate.field("a_mdata", a_mdata, [(rows * padded // 8,)], torch.uint8, b.device)
    for name, scale, shape in (("a_scale", a_scale, (rows, 1)), ("b_scale", b_scale, (1, columns))):
        if scale is not None and (scale.shape, scale.dtype, scale.device) != (shape, torch.float32, b.device):
            raise RuntimeError(f"{name} must be float32 of shape {shape} on {b.device}, got {tuple(scale.shape)}")

    nibbles = torch.stack([a_mdata & 15, a_mdata >> 4], -1).view(rows, padded // 4)
    matrix = pytorch.join(a.bfloat16().reshape(rows, padded // 4, 2), nibbles).flatten(1)[:, :depth]
    with torch_private.without_autocast():
        out = torch.mm(matrix, b.bfloat16(), torch.float32) if b.is_cuda else matrix.float() @ b.float()
    for scale in (a_scale, b_scale):
        out = out if scale is None else out * scale
    return out.detach().bfloat16()
