"""Converts between the caller's layout and the one that backends see.

Backends get q, k and v as `[batch, length, heads, dim]`, with K and V no longer expanded over the
heads that share them, and a bias of four dimensions, each full or 1.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call, Grads, Quantization, Saved
from .base import Adapter


def shares_key_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether K and V are expanded over the last dimension of heads."""
    return q.ndim == k.ndim == v.ndim > 3 and k.stride(-2) == v.stride(-2) == 0 and q.shape[-2] == k.shape[-2] > 1


class Layout(Adapter):
    def __init__(self, call: Call, narrow_shared_heads: bool = True) -> None:
        bias = call.modifiers.bias
        self.rank = call.q.ndim
        self.head_shape = call.q.shape[2:-1]
        scaled = call.quantization is not None and call.k.dtype != torch.int32  # its heads may differ in scale
        self.expanded = narrow_shared_heads and not scaled and shares_key_heads(*call.operands)
        self.is_canonical = self.rank == 4 and not self.expanded and (bias is None or bias.ndim == 4)

    def _fold(self, x: Tensor) -> Tensor:
        return x if self.rank == 4 else x.unsqueeze(2) if self.rank == 3 else x.flatten(2, 3)

    def _unfold(self, x: Tensor) -> Tensor:
        return x if self.rank == 4 else x.squeeze(2) if self.rank == 3 else x.unflatten(2, self.head_shape)

    def _fold_keys(self, x: Tensor) -> Tensor:
        if not self.expanded:
            return self._fold(x)
        return x.narrow(2, 0, 1) if self.rank == 4 else x.select(3, 0)

    def fold_bias(self, bias: Tensor) -> Tensor:
        bias = bias[(None,) * (self.rank - bias.ndim)]
        if self.rank == 5 and bias.shape[1:3] != (1, 1):
            bias = bias.expand(-1, *self.head_shape, -1, -1)
        return bias if self.rank == 4 else bias.unsqueeze(1) if self.rank == 3 else bias.flatten(1, 2)

    def operands(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        return self._fold(call.q), self._fold_keys(call.k), self._fold_keys(call.v)

    def inputs(self, call: Call) -> Call:
        if call.modifiers.bias is not None:
            call = call.with_bias(self.fold_bias(call.modifiers.bias))
        if (words := call.quantization) is not None and call.k.dtype == torch.int32:
            assert words.v is not None
            call = call._replace(quantization=Quantization(None, self._fold_keys(words.k), self._fold_keys(words.v)))
        return call.with_operands(*self.operands(call))

    def outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> tuple[Tensor, Tensor | None]:
        return self._unfold(out), lse.unflatten(1, self.head_shape) if lse is not None and self.rank == 5 else lse

    def saved(self, saved: Saved) -> Saved:
        lse, d_lse = saved.lse.flatten(1, -2), None if saved.d_lse is None else saved.d_lse.flatten(1, -2)
        return (
            super()
            .saved(saved)
            ._replace(out=self._fold(saved.out), lse=lse, d_out=self._fold(saved.d_out), d_lse=d_lse)
        )

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        d_bias, bias = grads.bias, saved.call.modifiers.bias
        if d_bias is not None and bias is not None:
            if self.rank == 5 and d_bias.shape[1] > 1:
                d_bias = d_bias.unflatten(1, self.head_shape).sum_to_size(bias.shape)
            d_bias = d_bias.reshape(bias.shape)
        return Grads(self._unfold(grads.q), self._unfold(grads.k), self._unfold(grads.v), d_bias, grads.sinks)
