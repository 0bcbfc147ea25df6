"""xFormers' differentiable form of partial attention. The plain functions are differentiable here too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._attention.merge import merge_attentions
from ._api import AnyBias, memory_efficient_attention_partial
from .common import AttentionFwOpBase, AttentionOp

__all__ = ["Partial", "memory_efficient_attention_partial_autograd", "merge_attentions_autograd"]


class Partial:
    """Attention over some of the keys, with its log-sum-exp."""

    def __init__(self, attn: Tensor, lse: Tensor) -> None:
        self._attn, self._lse = attn, lse

    def is_bmghk(self) -> bool:
        return self._attn.ndim == 5

    def apply(self, fn: Callable[[Tensor], Tensor]) -> Partial:
        """Slices or rearranges any dimension but the last. `fn` sees the log-sum-exp as `[B, M, (G,) H, 1]`."""
        return Partial(fn(self._attn), fn(self._lse.movedim(-1, 1).unsqueeze(-1)).squeeze(-1).movedim(1, -1))


def memory_efficient_attention_partial_autograd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
    **modifiers: Any,
) -> Partial:
    return Partial(
        *memory_efficient_attention_partial(
            query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype, **modifiers
        )
    )


def merge_attentions_autograd(*partials: Partial) -> Tensor:
    if not partials:
        raise ValueError("No partials to merge")
    if len(partials) == 1:
        return partials[0]._attn
    return merge_attentions([part._attn for part in partials], [part._lse for part in partials])[0]
