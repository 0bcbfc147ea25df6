"""Quantised inputs: FP8 tensors with scales, and xFormers' caches of int4 or FP8 codes in int32 words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .adapters.shapes import Adapter, Inputs
from .mask import Mask
from .problem import Problem

FP8 = torch.float8_e4m3fn


class ScaledTensor(Tensor):
    """FP8 data, and a float32 `scale` that multiplies it back to real values.

    `scale` is a scalar, `[batch or sequences, heads]`, or `[batch, length, heads]`. Any operation on this
    tensor gives a plain one, without the scale.
    """

    scale: Tensor
    dequant_func: Callable[[Tensor, Tensor], Tensor]
    original_dtype: torch.dtype

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        data: Tensor,
        scale: Tensor,
        dequant_func: Callable[[Tensor, Tensor], Tensor],
        original_dtype: torch.dtype,
        require_grad: bool = False,
    ) -> ScaledTensor:
        self = Tensor._make_subclass(cls, data, require_grad)
        self.scale, self.dequant_func, self.original_dtype = scale, dequant_func, original_dtype
        return self

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def unpack(self) -> tuple[Tensor, Tensor]:
        return self.detach(), self.scale

    def dequantize(self) -> Tensor:
        return self.dequant_func(self.detach().float(), self.scale).to(self.original_dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ScaledTensor(shape={self.shape}, scale={self.scale.shape}, original_dtype={self.original_dtype})"


def _canonical(scale: Tensor) -> Tensor:
    """`[batch or sequences, length, heads]`, each full or 1."""
    return scale.reshape(1, 1, -1) if scale.ndim < 2 else scale[:, None] if scale.ndim == 2 else scale


def _times_scale(x: Tensor, scale: Tensor) -> Tensor:
    scale = _canonical(scale)
    return (x.reshape(*x.shape[:2], scale.shape[2], -1) * scale[..., None]).view(x.shape)


def pack_fp8_tensorwise_per_head(x: Tensor, scale: Tensor | float, original_dtype: torch.dtype) -> ScaledTensor:
    """Attaches a scale to FP8 data. For grouped heads, that of the query may have an entry for each key head."""
    return ScaledTensor(x, torch.as_tensor(scale, dtype=torch.float32, device=x.device), _times_scale, original_dtype)


def unwrap(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
    """Moves the scales of `ScaledTensor`s into the mask."""
    scales = []
    for name, x in (("query", q), ("key", k), ("value", v)):
        scale = x.scale if isinstance(x, ScaledTensor) else torch.ones((), device=x.device)
        if not isinstance(scale, Tensor) or not scale.is_floating_point() or scale.ndim > 3:
            raise TypeError(f"the scale of {name} must be a floating-point tensor of at most 3 dimensions")
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} requires a gradient, but attention on a ScaledTensor has no backward")
        scales.append(_canonical(scale.detach()).float().contiguous())
    return q.detach(), k.detach(), v.detach(), mask._replace(scales=(scales[0], scales[1], scales[2]))


def scales_by_row(scale: Tensor, mask: Mask, rows: int, of_keys: bool) -> Tensor:
    """Spreads the scales of packed sequences over their rows, on the device. Others stay as they are."""
    if mask.seqs is None or len(scale) == 1:
        return scale
    starts = (mask.seqs.kv_start if of_keys else mask.seqs.q_start)[1 : len(scale)]
    return scale[torch.searchsorted(starts, torch.arange(rows, dtype=torch.int32, device=scale.device), right=True), 0][
        None
    ]


def scale_of_head(scale: Tensor, batch: int, heads: int) -> Tensor:
    """`[batch, heads]`, from a scale that is the same in every row."""
    return scale[:, 0, :, None].expand(batch, -1, heads // scale.shape[2]).flatten(1)


def _coefficients(words: Tensor) -> tuple[Tensor, ...]:
    return (
        words.clone(memory_format=torch.contiguous_format)
        .view(torch.float16)
        .float()
        .unflatten(-1, (-1, 2, 1))
        .unbind(-2)
    )


def _decoded(words: Tensor, coefficients: Tensor | None, dim: int) -> Tensor:
    if coefficients is not None:
        codes = words.clone(memory_format=torch.contiguous_format).view(FP8).float().unsqueeze(-2)
    else:
        coefficients, packed = words.split([words.shape[-1] - dim // 8, dim // 8], -1)
        codes = packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=words.device) & 15
        codes = codes.reshape(*coefficients.shape, -1)
    scale, shift = _coefficients(coefficients)
    return (codes * scale + shift).flatten(-2)


class Dequantize(Adapter):
    """For a kernel that takes only real values."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.dtype == FP8 or problem.cache_groups:
            real = problem._replace(dtype=problem.out_dtype, scales=None, cache_groups=0, cache_is_fp8=False)
            self.inner = real.with_contiguous_operands()

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        scales, dtype = mask.scales or (None, None, None), self.problem.out_dtype
        if self.problem.cache_groups:
            real = [q, *(_decoded(x, scale, q.shape[3]) for x, scale in zip((k, v), scales[1:], strict=True))]
        else:
            real = [
                x if scale is None else _times_scale(x.float(), scales_by_row(scale, mask, x.shape[1], of_keys))
                for x, scale, of_keys in zip((q, k, v), scales, (False, True, True), strict=True)
            ]
        q, k, v = (x.to(dtype, copy=True, memory_format=torch.contiguous_format) for x in real)
        return q, k, v, mask._replace(scales=None)
