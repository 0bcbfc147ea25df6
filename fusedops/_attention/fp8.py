"""Quantises q, k and v to FP8."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._runtime.device import describe
from .._runtime.dispatch import Function
from .._runtime.settings import scoped_names
from .._runtime.torch_private import without_autocast
from .._runtime.tracing import needs_operator
from . import small_operators, validate
from .backends.triton.tiles import largest_rotation
from .quantized import FP8
from .scaled_calls import wrap
from .scaled_tensor import ScaledTensor

_LARGEST, _TINY = 448.0, 1e-12
_ROTATED_DIMS = (16, 32, 64, 128, 256)


@functools.cache
def _rotation(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix with scrambled signs, times `sqrt(dim)`. Cached keys depend on it, so it must never change."""
    signs = [[1 - ((i & j).bit_count() + (i**3 * 0x9E3779B1 >> 16)) % 2 * 2 for j in range(dim)] for i in range(dim)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=dtype, device=device)


def _plainly(x: Tensor, rotation: Tensor | None, by_row: bool, tiny: float) -> tuple[Tensor, Tensor]:
    with without_autocast():
        real = x.float() if rotation is None else x.float() @ rotation.float() * x.shape[3] ** -0.5
    sizes = real.abs().amax(3)
    scale = (sizes if by_row else sizes.nan_to_num(0, 0).amax(1, keepdim=True)).clamp_min(tiny) / _LARGEST
    return (real / scale[..., None]).to(FP8).contiguous(), (scale if by_row else scale[:, 0]).contiguous()


def _kernel() -> Function:
    from .backends.triton.helpers import quantize

    return quantize


def _kernel_takes(x: Tensor, rotated: bool) -> bool:
    device, dim = describe(x.device), x.shape[3]
    fits = device.arch >= 89 and x.element_size() == 2 and dim in _ROTATED_DIMS and x.stride(3) == 1
    return fits and (not rotated or dim <= largest_rotation(device))


def _quantize(x: Tensor, rotated: bool, by_row: bool, scoped: str) -> tuple[Tensor, Tensor]:
    """The codes and their scale."""
    rotation = _rotation(x.shape[3], x.dtype, x.device) if rotated else None
    kernel = _kernel if _kernel_takes(x, rotated) else None
    return small_operators.run("quantize_fp8", x.device, scoped, _plainly, kernel, x, rotation, by_row, _TINY)


_quantize_operator = torch.library.custom_op("fusedops::_quantize_fp8", _quantize, mutates_args=())


@_quantize_operator.register_fake
def _quantized_shapes(x: Tensor, rotated: bool, by_row: bool, scoped: str) -> tuple[Tensor, Tensor]:
    scale_shape = x.shape[:3] if by_row else (x.shape[0], x.shape[2])
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(scale_shape, dtype=torch.float32)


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
        if isinstance(x, ScaledTensor) or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise TypeError(f"{name} must be float16, bfloat16 or float32, got {x.dtype}")
    if rotate and not (query.shape[3] == key.shape[3] and key.shape[3] in _ROTATED_DIMS):
        raise ValueError(f"rotate needs one head size among {_ROTATED_DIMS}, got {query.shape[3]} and {key.shape[3]}")

    def quantize(x: Tensor, rotated: bool, by_row: bool) -> ScaledTensor:
        run = _quantize_operator if needs_operator(x) else _quantize
        codes, scale = run(x.detach(), rotated, by_row, scoped_names())
        return wrap(codes, scale, x.dtype)

    return quantize(query, rotate, True), quantize(key, rotate, False), quantize(value, False, True)
