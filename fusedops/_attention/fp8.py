"""Quantises q, k and v to FP8."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._runtime.device import describe
from .._runtime.settings import scoped_names
from .._runtime.tracing import needs_operator
from . import validate
from .backends.triton.tiles import largest_rotation
from .quantized import FP8, ScaledTensor, pack_fp8_tensorwise_per_head
from .small_operators import uses_triton

_LARGEST, _TINY = 448.0, 1e-12
_ROTATED_DIMS = (16, 32, 64, 128, 256)


@functools.cache
def _rotation(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix with scrambled signs, times `sqrt(dim)`. Cached keys depend on it, so it must never change."""
    signs = [[1 - ((i & j).bit_count() + (i**3 * 0x9E3779B1 >> 16)) % 2 * 2 for j in range(dim)] for i in range(dim)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=dtype, device=device)


def _plainly(x: Tensor, rotation: Tensor | None, by_row: bool, tiny: float) -> tuple[Tensor, Tensor]:
    with torch._C._DisableAutocast():
        real = x.float() if rotation is None else x.float() @ rotation.float() * x.shape[3] ** -0.5
    sizes = real.abs().amax(3)
    scale = (sizes if by_row else sizes.nan_to_num(0, 0).amax(1, keepdim=True)).clamp_min(tiny) / _LARGEST
    return (real / scale[..., None]).to(FP8).contiguous(), scale if by_row else scale[:, 0]


def quantize_fp8(
    query: Tensor, key: Tensor, value: Tensor, *, rotate: bool = True
) -> tuple[ScaledTensor, ScaledTensor, ScaledTensor]:
    """The three as `ScaledTensor`s of `float8_e4m3fn`, for the forward pass of attention.

    `query` and `value` get a scale for each row, and `key` one for each head. With `rotate`, `query`
    and `key` are first multiplied by one orthogonal matrix. That leaves their scores as they are, but
    spreads an outlier over all channels. It needs a head size of 16, 32, 64, 128 or 256.

    Args:
        query: `[B, M, H, K]`, like `key` and `value`.
    """
    validate.check_types(query=query, key=key, value=value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4 or not x.numel():
            raise ValueError(f"{name} must be [batch, length, heads, dim] and not empty, got {list(x.shape)}")
        if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise TypeError(f"{name} must be float16, bfloat16 or float32, got {x.dtype}")
    if rotate and not (query.shape[3] == key.shape[3] and key.shape[3] in _ROTATED_DIMS):
        raise ValueError(f"rotate needs one head size among {_ROTATED_DIMS}, got {query.shape[3]} and {key.shape[3]}")

    def quantize(x: Tensor, rotated: bool, by_row: bool) -> ScaledTensor:
        rotation, run = _rotation(x.shape[3], x.dtype, x.device) if rotated else None, _plainly
        fits = x.element_size() == 2 and x.shape[3] in _ROTATED_DIMS and x.stride(3) == 1
        if fits and rotated and x.is_cuda:
            fits = x.shape[3] <= largest_rotation(describe(x.device))
        if fits and not needs_operator(x) and uses_triton(x, scoped_names(), least_arch=89):
            from .backends.triton.helpers import quantize as run  # type: ignore[assignment]
        return pack_fp8_tensorwise_per_head(*run(x.detach(), rotation, by_row, _TINY), x.dtype)

    return quantize(query, rotate, True), quantize(key, rotate, False), quantize(value, False, True)
