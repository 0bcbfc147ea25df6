"""Adapters for layouts in memory, head sizes, grouped heads and keys that no query sees."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ..call import Call, Grads, Saved
from ..problem import Problem
from ..strides import Operand
from .base import Adapter


class Align(Adapter):
    """Copies the operands whose rows are not contiguous runs on 16-byte boundaries."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        pairs = list(zip(problem.operands, problem.shapes, strict=True))
        self.copied = [not self.fits(operand, shape) for operand, shape in pairs]
        if any(self.copied):
            operands = (
                Operand.contiguous(shape) if copy else old
                for (old, shape), copy in zip(pairs, self.copied, strict=True)
            )
            self.inner = problem._replace(operands=tuple(operands))

    def fits(self, operand: Operand, shape: tuple[int, ...]) -> bool:
        *outer, last = operand.strides
        itemsize = self.problem.key_dtype.itemsize  # no operand has narrower elements
        return operand.aligned and last == 1 and all(stride * itemsize % 16 == 0 for stride in outer)

    def inputs(self, call: Call) -> Call:
        q, k, v = (
            x.new_empty(x.shape).copy_(x) if copy else x for x, copy in zip(call.operands, self.copied, strict=True)
        )
        return call.with_operands(q, k, v)


def _pad_head(x: Tensor, size: int) -> Tensor:
    padded = x.new_zeros(*x.shape[:-1], size)
    padded[..., : x.shape[-1]] = x
    return padded


class PadHeads(Adapter):
    """Pads head sizes with zeros to a multiple of 8. The scale was fixed from the real size."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.head_dim, self.value_dim = (size + -size % 8 for size in (problem.head_dim, problem.value_dim))
        if (self.head_dim, self.value_dim) != (problem.head_dim, problem.value_dim):
            padded = problem._replace(head_dim=self.head_dim, value_dim=self.value_dim, shared_gradients=False)
            self.inner = padded.with_contiguous_operands()

    def inputs(self, call: Call) -> Call:
        q, k = _pad_head(call.q, self.head_dim), _pad_head(call.k, self.head_dim)
        return call.with_operands(q, k, _pad_head(call.v, self.value_dim))

    def outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> tuple[Tensor, Tensor | None]:
        return out[..., : self.problem.value_dim].contiguous(), lse

    def saved(self, saved: Saved) -> Saved:
        return (
            super()
            .saved(saved)
            ._replace(out=_pad_head(saved.out, self.value_dim), d_out=_pad_head(saved.d_out, self.value_dim))
        )

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        head_dim, value_dim = self.problem.head_dim, self.problem.value_dim
        return grads._replace(q=grads.q[..., :head_dim], k=grads.k[..., :head_dim], v=grads.v[..., :value_dim])


class RepeatKVHeads(Adapter):
    """Gives every query head its own copy of K and V, for a kernel without grouped heads."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.kv_heads != problem.heads and self.applies():
            repeated = problem._replace(kv_heads=problem.heads, gradient_per_head=False)
            self.inner = repeated._replace(
                operands=(problem.operands[0], *repeated.with_contiguous_operands().operands[1:])
            )

    def applies(self) -> bool:
        return True

    def inputs(self, call: Call) -> Call:
        group = self.problem.heads // self.problem.kv_heads
        k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).contiguous().flatten(2, 3) for x in (call.k, call.v))
        return call.with_operands(call.q, k, v)

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        if self.problem.gradient_per_head:
            return grads
        dk, dv = (x.unflatten(2, (self.problem.kv_heads, -1)).sum(3) for x in (grads.k, grads.v))
        return grads._replace(k=dk, v=dv)


class RepeatForGradientPerHead(RepeatKVHeads):
    """For a backward kernel that has grouped heads, but can only sum their gradients."""

    def applies(self) -> bool:
        return self.problem.gradient_per_head


class TrimUnseenKeys(Adapter):
    """Cuts off the keys of a dense batch that the band hides from every query, which may hold NaN."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        seen = problem.band.keys(range(problem.q_len), problem.q_len, problem.kv_len)
        self.seen = slice(seen.start, seen.stop)
        if problem.packing is None and len(seen) != problem.kv_len:
            band = problem.band.simplified(problem.q_len, len(seen))
            if (bias := problem.bias) is not None and bias.shape[3] > 1:
                aligned = bias.aligned and not seen.start
                problem = problem.with_bias(bias._replace(shape=(*bias.shape[:3], len(seen)), aligned=aligned))
            self.inner = problem._replace(kv_len=len(seen), band=band, trimmed=(seen.start, problem.kv_len - seen.stop))

    def inputs(self, call: Call) -> Call:
        bias = call.modifiers.bias
        if bias is not None and bias.shape[-1] > 1:
            call = call.with_bias(bias[..., self.seen])
        return call.with_operands(call.q, call.k[:, self.seen], call.v[:, self.seen])

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        margins = (self.seen.start, self.problem.kv_len - self.seen.stop)
        d_bias, bias = grads.bias, saved.call.modifiers.bias
        if d_bias is not None and bias is not None and bias.shape[-1] > 1:
            d_bias = F.pad(d_bias, margins)
        if grads.k.shape[1] == self.problem.kv_len:  # the kernel has left room for the margins
            return grads._replace(bias=d_bias)
        dk, dv = (F.pad(x, (0, 0, 0, 0, *margins)) for x in (grads.k, grads.v))
        return grads._replace(k=dk, v=dv, bias=d_bias)
