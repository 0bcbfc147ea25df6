"""Rotary position embedding for new tokens, written straight into a padded cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._attention.mask import FULL, Sequences, row_keys
from ..fmha.attn_bias import BlockDiagonalPaddedKeysMask
from ._backends import uses_triton

_ANGLE_DTYPES = {"": torch.float32, "f32": torch.float32, "f64": torch.float64}


def _frequencies(
    dim: int,
    theta: float,
    linear_scale: float,
    dynamic: tuple[float, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    frequency = theta ** (
        torch.arange(0, dim, 2, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device) / -dim
    )
    if dynamic is not None:
        old_length, factor, low, high = dynamic
        kept = ((old_length * frequency / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequency = frequency * ((1 - kept) / factor + kept)
    return (frequency / linear_scale).to(dtype)


_tables: dict[tuple[Any, ...], Tensor] = {}
_MOST_TABLES = 64


def _kept_frequencies(setting: tuple[Any, ...]) -> Tensor:
    """Tables are never dropped, since a CUDA graph may hold their address. One made during a capture is not kept."""
    if (table := _tables.get(setting)) is None:
        table = _frequencies(*setting)
        if len(_tables) < _MOST_TABLES and not (table.is_cuda and torch.cuda.is_current_stream_capturing()):
            if table.is_cuda:
                torch.cuda.current_stream(table.device).synchronize()  # other streams may read it next
            _tables[setting] = table
    return table


def _check(tensors: dict[str, Tensor], seqs: Sequences, first_seqpos: Tensor | None, seqpos: Tensor | None) -> None:
    xq, xk = tensors["xq"], tensors["xk"]
    if xq.ndim not in (4, 5) or xq.shape[:2] != (1, seqs.packing.q_rows) or xq.shape[-1] % 2 or xk.ndim != xq.ndim:
        found = f"{list(xq.shape)} and {list(xk.shape)}"
        raise ValueError(f"xq and xk must be [1, {seqs.packing.q_rows}, (G,) H, D] with an even D, got {found}")
    new = (*xq.shape[:-2], xk.shape[-2], xq.shape[-1])
    cache = (1, seqs.packing.kv_rows, *new[2:])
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


def _plain(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    frequencies: Tensor,
    seqs: Sequences,
    first_position: Tensor | None,
    positions: Tensor | None,
    adjacent: bool,
) -> None:
    tokens = torch.arange(len(sources[0]), device=frequencies.device)
    rows = row_keys(seqs, FULL, tokens)
    slots = rows.end - seqs.q_start[rows.sequence + 1] + tokens
    torch._assert_async(
        ((slots >= 0) & (slots < seqs.packing.max_kv_len)).all(),
        "attn_bias: a new token lies outside its sequence's slots",
    )
    if positions is None:
        positions = slots if first_position is None else slots + first_position[rows.sequence]
    angle = (positions[:, None] * frequencies)[:, None, None]
    cos, sin = angle.cos(), angle.sin()

    def rotated(x: Tensor) -> Tensor:
        a, b = (x[..., ::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
        return torch.stack((a * cos - b * sin, b * cos + a * sin), -1 if adjacent else -2).flatten(-2)

    targets[0].copy_(rotated(sources[0]))
    for cache, new in ((targets[1], rotated(sources[1])), (targets[2], sources[2])):
        cache.index_copy_(0, seqs.kv_start[rows.sequence] + slots, new.to(cache.dtype))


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
    _check(
        {"xq": xq, "xk": xk, "xv": xv, "out_q": out_q, "cache_k": cache_k, "cache_v": cache_v},
        seqs,
        first_seqpos,
        seqpos,
    )

    sources, targets = (
        [x[0] if x.ndim == 5 else x[0, :, None] for x in group] for group in ((xq, xk, xv), (out_q, cache_k, cache_v))
    )
    for i in (1, 2):  # a cache that is expanded over its heads is written once
        if targets[i].stride(2) == 0:
            sources[i], targets[i] = sources[i][:, :, :1], targets[i][:, :, :1]
    dynamic = (dynamic_old_context_len, dynamic_scale_factor, dynamic_low_freq_factor, dynamic_high_freq_factor)
    setting = (
        xq.shape[-1],
        theta,
        linear_scale,
        dynamic if use_dynamic_scaling else None,
        _ANGLE_DTYPES[internal_dtype],
        xq.device,
    )
    if not uses_triton(*sources, *targets):
        _plain(sources, targets, _frequencies(*setting), seqs, first_seqpos, seqpos, adjacents)
        return out_q
    from ._backends import triton

    triton.rope(sources, targets, _kept_frequencies(setting), seqs, first_seqpos, seqpos, adjacents)
    return out_q
