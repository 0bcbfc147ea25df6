"""Steps that turn a call which a kernel cannot take into one that it can, and its results back.

Each is chosen when the plan is made. A call that needs none pays for none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..mask import Mask
from ..problem import Backward, Forward, Grads, Operand, Outputs, Problem, Saved

Inputs = tuple[Tensor, Tensor, Tensor, Mask]


class Adapter:
    """Does nothing. A subclass that is needed sets `inner` to the problem that the kernel sees."""

    inner: Problem | None = None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        return q, k, v, mask

    def outputs(self, out: Tensor, lse: Tensor | None, mask: Mask) -> tuple[Tensor, Tensor | None]:
        return out, lse

    def saved(self, saved: Saved) -> Saved:
        q, k, v, mask = self.inputs(*saved[:4])
        return saved._replace(q=q, k=k, v=v, mask=mask)

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        return grads

    def forward(self, kernel: Forward) -> Forward:
        def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
            out, lse, state = kernel(*self.inputs(q, k, v, mask))
            return *self.outputs(out, lse, mask), state

        return run

    def backward(self, kernel: Backward) -> Backward:
        return lambda saved: self.grads(kernel(self.saved(saved)), saved)


Steps = Sequence[Callable[[Problem], Adapter]]


def _needed(steps: Steps, problem: Problem) -> tuple[list[Adapter], Problem]:
    adapters = []
    for step in steps:
        adapter = step(problem)
        if adapter.inner is not None:
            adapters.append(adapter)
            problem = adapter.inner
    return adapters[::-1], problem


def adapted_forward(steps: Steps, plan: Callable[[Problem], Forward], problem: Problem) -> Forward:
    adapters, inner = _needed(steps, problem)
    kernel = plan(inner)
    for adapter in adapters:
        kernel = adapter.forward(kernel)
    return kernel


def adapted_backward(steps: Steps, plan: Callable[[Problem], Backward], problem: Problem) -> Backward:
    adapters, inner = _needed(steps, problem)
    kernel = plan(inner)
    for adapter in adapters:
        kernel = adapter.backward(kernel)
    return kernel


def compact(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and 16-byte aligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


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
        return operand.aligned and last == 1 and all(stride * self.problem.dtype.itemsize % 16 == 0 for stride in outer)

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        q, k, v = (x.new_empty(x.shape).copy_(x) if copy else x for x, copy in zip((q, k, v), self.copied, strict=True))
        return q, k, v, mask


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

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        return _pad_head(q, self.head_dim), _pad_head(k, self.head_dim), _pad_head(v, self.value_dim), mask

    def outputs(self, out: Tensor, lse: Tensor | None, mask: Mask) -> tuple[Tensor, Tensor | None]:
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

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        group = self.problem.heads // self.problem.kv_heads
        k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).contiguous().flatten(2, 3) for x in (k, v))
        return q, k, v, mask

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
                problem = problem._replace(bias=bias._replace(shape=(*bias.shape[:3], len(seen)), aligned=aligned))
            self.inner = problem._replace(kv_len=len(seen), band=band, trimmed=(seen.start, problem.kv_len - seen.stop))

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        if mask.bias is not None and mask.bias.shape[-1] > 1:
            mask = mask._replace(bias=mask.bias[..., self.seen])
        return q, k[:, self.seen], v[:, self.seen], mask

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        margins = (self.seen.start, self.problem.kv_len - self.seen.stop)
        d_bias = grads.bias
        if d_bias is not None and saved.mask.bias is not None and saved.mask.bias.shape[-1] > 1:
            d_bias = F.pad(d_bias, margins)
        dk, dv = (F.pad(x, (0, 0, 0, 0, *margins)) for x in (grads.k, grads.v))
        return grads._replace(k=dk, v=dv, bias=d_bias)


class LSEGradient(Adapter):
    """A gradient through the LSE, from a kernel without one, by running it a second time.

    The LSE adds `P * d_lse` to the scores' gradient `P * (dO V^T - rowsum(dO * O))`. That is what the
    kernel computes for V = 0, O = -1 and rows of dO that sum to `d_lse`.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.lse_gradient:
            self.inner = problem._replace(lse_gradient=False)

    def backward(self, kernel: Backward) -> Backward:
        def run(saved: Saved) -> Grads:
            assert saved.d_lse is not None
            d_lse, plain = saved.d_lse.transpose(1, 2), saved._replace(d_lse=None)
            d_out = saved.out.new_zeros(saved.out.shape)
            d_out[..., 0] = d_lse
            d_out[..., 1] = d_lse - d_out[..., 0]  # what rounding lost
            zeros = saved.v.new_zeros(saved.v.shape)
            first, second = kernel(plain), kernel(plain._replace(v=zeros, out=torch.full_like(d_out, -1), d_out=d_out))
            d_bias = None if first.bias is None or second.bias is None else first.bias + second.bias
            return Grads(first.q + second.q, first.k + second.k, first.v, d_bias)

        return run


class ZeroLeftoverRows(Adapter):
    """Zeroes the rows after the last packed sequence, which borrowed kernels leave unwritten.

    The validator rules such rows out, but not for the replays of a CUDA graph, whose lengths may shrink.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.packing is not None:
            self.inner = problem

    @staticmethod
    def _fill(x: Tensor, starts: Tensor, value: float, dim: int) -> Tensor:
        leftover = torch.arange(x.shape[dim], device=x.device) >= starts[-1]
        return x.masked_fill(leftover.view(-1, *[1] * (x.ndim - 1 - dim)), value)

    def outputs(self, out: Tensor, lse: Tensor | None, mask: Mask) -> tuple[Tensor, Tensor | None]:
        if mask.seqs is None or not (out.is_cuda and torch.cuda.is_current_stream_capturing()):
            return out, lse
        starts = mask.seqs.q_start
        return self._fill(out, starts, 0, 1), None if lse is None else self._fill(lse, starts, -torch.inf, 2)

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        seqs = saved.mask.seqs
        if seqs is None or not (grads.q.is_cuda and torch.cuda.is_current_stream_capturing()):
            return grads
        dk, dv = (self._fill(x, seqs.kv_start, 0, 1) for x in (grads.k, grads.v))
        return grads._replace(q=self._fill(grads.q, seqs.q_start, 0, 1), k=dk, v=dv)
