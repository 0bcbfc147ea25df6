"""Rotary position embedding from tables of cosines and sines."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private import base
from ..ops.triton.rotary import apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    pair_dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    return torch.stack((-second, first), pair_dim).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`apply_rotary_emb` in plain operations. The tables are `[length, pairs]` or `[batch, length, pairs]`."""
    channels = 2 * cos.shape[-1]
    if channels > x.shape[-1]:
        raise ValueError(f"cos has {cos.shape[-1]} pairs, but x has only {x.shape[-1]} channels")
    pair_dim = -1 if interleaved else -2
    cos, sin = (torch.stack((table, table), pair_dim).flatten(-2).unsqueeze(-2) for table in (cos, sin))
    turning, rest = x.split([channels, x.shape[-1] - channels], -1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first `2 * pairs` channels of `[batch, length, heads, dim]`, by tables `[positions, pairs]`.

    Args:
        interleaved: Whether a pair is two neighbours, or channels `c` and `c + pairs`.
        seqlen_offsets: The position of each sequence's first token.
        cu_seqlens: Makes `x` packed: `[rows, heads, dim]`. Rows after the last sequence pass unchanged.
        max_seqlen: Not needed.
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _writable(x: Tensor) -> Tensor:
    """Autograd cannot follow a write to a leaf, so there only the result is rotated."""
    return x.clone() if torch.is_grad_enabled() and x.requires_grad and base(x).is_leaf else x


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in `[batch, length, 3, heads, dim]` or in `[batch, length, all heads, dim]`."""
    parts: tuple[Any, Any] = (0, 1)
    if (
        qkv.ndim == 4
        and num_heads_q is not None
        and 0 < num_heads_q < qkv.shape[2]
        and (qkv.shape[2] - num_heads_q) % 2 == 0
    ):
        parts = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    elif qkv.ndim != 5 or qkv.shape[2] != 3:
        raise ValueError(
            "qkv must be [batch, length, 3, heads, dim], or have num_heads_q heads and then as many of k as of v; "
            f"got {list(qkv.shape)} and num_heads_q={num_heads_q}"
        )
    qkv = _writable(qkv)
    of_keys = (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    for part, tables in zip(parts, ((cos, sin), of_keys), strict=True):
        apply_rotary_emb(qkv[:, :, part], *tables, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in `[batch, length, 2, heads, dim]`."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be [batch, length, 2, heads, dim], got {list(kv.shape)}")
    kv = _writable(kv)
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` channels. With `scale_base`, they also have xPos's decay."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        # Subclasses read these, and call or replace the two methods below.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        kept = self._cos_cached
        if kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            return
        with torch.inference_mode(False), torch.no_grad():
            # `module.half()` rounds the buffer, too coarsely for late positions.
            exact = self.inv_freq.dtype == torch.float32
            frequencies = self.inv_freq.to(device) if exact else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
            cos, sin = (positions * frequencies).cos(), (positions * frequencies).sin()
            if self.scale_base is not None:
                decay = ((self._fractions(device) + 0.4) / 1.4) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
                cos, sin = cos * decay, sin * decay
            self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates `qkv` in place, or with `kv` the queries and that. Offsets in a tensor need `max_seqlen`."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is None and self._cos_cached is None:
            raise ValueError("max_seqlen is needed to make the tables, since seqlen_offset is a tensor")
        self._update_cos_sin_cache(max_seqlen or self._seq_len_cached, qkv.device, qkv.dtype)
        of_queries = (self._cos_cached, self._sin_cached)
        of_keys = of_queries if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_queries, *of_keys, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset)
