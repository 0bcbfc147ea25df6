"""The arguments that FlashAttention's functions share, as the engine wants them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .._attention.mask import FULL, Band
from .._attention.modifiers import NO_MODIFIERS, Modifiers
from ..fmha.attn_bias._base import check_at_least, window_bound

_CAUSAL = Band(None, 0, True)


class Settings(NamedTuple):
    """Everything of a call but q, k, v and where their sequences lie."""

    band: Band
    scale: float | None
    modifiers: Modifiers
    needs_lse: bool
    dropout: float = 0.0
    deterministic: bool = False
    chunk: int = 0
    qv: Tensor | None = None
    descales: tuple[Tensor | None, ...] = ()
    """Of q, k and v."""


def _bound(side: Any) -> int | None:
    if side is None:
        return None
    check_at_least("each side of window_size", side, -(1 << 63))
    return None if side < 0 else window_bound(side)


def band_of(causal: bool, window_size: Any) -> Band:
    if not isinstance(window_size, (tuple, list)) and hasattr(window_size, "tolist"):  # a tensor or an array
        window_size = window_size.tolist()
    if window_size == (-1, -1):
        return _CAUSAL if causal else FULL
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r:.80}")
    left = _bound(window_size[0])
    right = 0 if causal else _bound(window_size[1])
    return FULL if left is None and right is None else Band(left, right, True)


def modifiers_of(softcap: Any, alibi_slopes: Tensor | None = None) -> Modifiers:
    """A softcap of 0 is none."""
    if alibi_slopes is None and not isinstance(softcap, Tensor) and not softcap:
        return NO_MODIFIERS
    return Modifiers.from_keywords(softcap, alibi_slopes)
