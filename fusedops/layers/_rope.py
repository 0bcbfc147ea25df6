"""Rotary position embedding for new tokens, written straight into a padded cache."""

from __future__ import annotations

import torch
from torch import Tensor

from .._attention.mask import Sequences
from ..fmha.attn_bias import BlockDiagonalPaddedKeysMask
from . import _backends
from ._rotation import Rotation

_ANGLE_DTYPES = {"": torch.float32, "f32": torch.float32, "f64": torch.float64}


def _one_head(x: Tensor) -> Tensor:
    """A cache that is expanded over its heads is written once."""
    return x.narrow(-2, 0, 1) if x.ndim > 3 and x.stride(-2) == 0 else x


def _check(tensors: dict[str, Tensor], seqs: Sequences, first_seqpos: Tensor | None, seqpos: Tensor | None) -> None:
    xq, xk = tensors["xq"], tensors["xk"]
    if xq.ndim not in (4, 5) or xq.shape[:2] != (1, seqs.packing.q_rows) or xq.shape[-1] % 2 or xk.ndim != xq.ndim:
        found = f"{list(xq.shape)} and {list(xk.shape)}"
        raise ValueError(f"xq and xk must be [1, {seqs.packing.q_rows}, (G,) H, D] with an even D, got {found}")
    new = (*xq.shape[:-2], xk.shape[-2], xq.shape[-1])
    rows = max(seqs.packing.kv_rows, *tensors["cache_k"].shape[1:2], 0)
    cache = (1, rows, *new[2:])
    shapes = {
        "xk": new,
        "xv": new,
        "cache_k": cache,
        "cache_v": cache,
        "first_seqpos": (len(seqs.q_start) - 1,),
        "seqpos": xq.shape[1:2],
    }
    if first_seqpos is not None and seqpos is not None:
        raise ValueError("give first_seqpos or seqpos, not both")
    for name, x in (*tensors.items(), ("first_seqpos", first_seqpos), ("seqpos", seqpos)):
        if x is None:
            continue
        if x.shape != (shape := shapes.get(name, xq.shape)) or x.device != xq.device:
            raise ValueError(f"{name} must have shape {list(shape)} on {xq.device}, got {list(x.shape)} on {x.device}")
        if x.is_floating_point() != (name in tensors):
            raise TypeError(
                f"{name} must have {'a floating-point' if name in tensors else 'an integer'} dtype, got {x.dtype}"
            )
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, but rope_padded has no backward; call it under torch.no_grad()")


def rope_padded(
    xq: Tensor,
    xk: Tensor,
    xv: Tensor,
    cache_k: Tensor,
    cache_v: Tensor,
    attn_bias: BlockDiagonalPaddedKeysMask,
    *,
    theta: float = 10000.0,
    linear_scale: float = 1.0,
    use_dynamic_scaling: bool = False,
    dynamic_old_context_len: float = 8192.0,
    dynamic_scale_factor: float = 16.0,
    dynamic_low_freq_factor: float = 1.0,
    dynamic_high_freq_factor: float = 32.0,
    out_q: Tensor | None = None,
    first_seqpos: Tensor | None = None,
    seqpos: Tensor | None = None,
    adjacents: bool = True,
    internal_dtype: str = "",
) -> Tensor:
    """Returns the rotated `xq`, writes the rotated `xk` into `cache_k`, and copies `xv` into `cache_v`.

    The new tokens are `[1, T, (G,) H, D]`, and take the last slots of each sequence: the key lengths of
    `attn_bias` already count them. A token's position is its slot, plus `first_seqpos[sequence]`, or
    else `seqpos[token]`. Pair c turns by `position * theta ** (-2c / D) / linear_scale`, and is
    elements `(2c, 2c + 1)` if `adjacents`, else `(c, c + D / 2)`. Dynamic scaling is Llama 3's.
    `internal_dtype`, "f32" or "f64", is that of the angles.
    """
    if not isinstance(attn_bias, BlockDiagonalPaddedKeysMask) or (seqs := attn_bias._lower(xq, cache_k).seqs) is None:
        raise TypeError(f"attn_bias must be a mask over a padded cache, got {type(attn_bias).__name__}")
    if internal_dtype not in _ANGLE_DTYPES:
        raise ValueError(f'internal_dtype must be "", "f32" or "f64", got {internal_dtype!r}')
    if not (theta > 0 and linear_scale > 0):
        raise ValueError(f"theta and linear_scale must be positive, got {theta} and {linear_scale}")
    out_q = xq.new_empty(xq.shape) if out_q is None else out_q
    if xk.ndim > 3 and xk.shape[-2] == 1:
        cache_k, cache_v = _one_head(cache_k), _one_head(cache_v)
    _check(
        {"xq": xq, "xk": xk, "xv": xv, "out_q": out_q, "cache_k": cache_k, "cache_v": cache_v},
        seqs,
        first_seqpos,
        seqpos,
    )

    sources, targets = (
        [x[0] if x.ndim == 5 else x[0, :, None] for x in group] for group in ((xq, xk, xv), (out_q, cache_k, cache_v))
    )
    for i in (1, 2):
        if targets[i].stride(2) == 0:
            sources[i], targets[i] = sources[i][:, :, :1], targets[i][:, :, :1]
    dynamic = (dynamic_old_context_len, dynamic_scale_factor, dynamic_low_freq_factor, dynamic_high_freq_factor)
    rotation = Rotation(
        xq.shape[-1],
        theta,
        linear_scale,
        dynamic if use_dynamic_scaling else None,
        _ANGLE_DTYPES[internal_dtype],
        xq.device,
    )
    _backends.run("rope", (*sources, *targets), sources, targets, rotation, seqs, first_seqpos, seqpos, adjacents)
    return out_q
