"""What backends share for a bias, sinks, ALiBi, dropout and a gradient through the LSE."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Backward, Call, Grads, Saved
from ..mask import FULL
from ..problem import Problem
from ..strides import without_expansion
from .base import Adapter

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Its multiples differ in all their bits."""


def slopes_by_sequence(slopes: Tensor, sequences: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`[sequences, heads]`, with contiguous rows."""
    return slopes.to(dtype).contiguous().expand(sequences, slopes.shape[-1])


def draw_seed(device: torch.device, shard: int = 0) -> Tensor:
    """From the device's generator, so that seeding, checkpointing and CUDA graphs treat it as they do any dropout."""
    seed = torch.randint(1 << 62, (2,), device=device)
    return seed ^ (shard * _GOLDEN_RATIO % (1 << 62)) if shard else seed


def dropout_threshold(p: float) -> int:
    """A weight is dropped if its 32 random bits are below this."""
    return min(round(p * 2**32), 2**32 - 1)


def sink_gradient(sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    """`deltas` is `rowsum(dO * O) - d_lse`. A sink acts as a key whose value is zero."""
    shares = (sinks.to(lse.dtype)[:, None] - lse).exp_().masked_fill_(lse == -torch.inf, 0)
    return shares.mul_(deltas).sum((0, 2)).neg_().to(sinks.dtype)


def without_unseen(k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Zeroes the keys that a bias hides from every query. They may hold NaN, which a weight of 0 would let through."""
    unseen = ~bias.any(2) if bias.dtype == torch.bool else bias.amax(2) == -torch.inf
    unseen = unseen if unseen.shape[1] == 1 else unseen.unflatten(1, (k.shape[2], -1)).all(2)
    k, v = (x.masked_fill(unseen.transpose(1, 2)[..., None], 0).contiguous() for x in (k, v))
    return k, v


class ClearUnseenKeys(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.bias is not None:
            cleared = problem.with_contiguous_operands().operands[1:]
            self.inner = problem._replace(operands=(problem.operands[0], *cleared))

    def inputs(self, call: Call) -> Call:
        bias = call.modifiers.bias
        assert bias is not None
        bias = without_expansion(bias)
        if self.problem.band != FULL and bias.shape[2] > 1:  # only the causal mask comes with a bias
            causal = torch.ones(self.problem.q_len, self.problem.kv_len, dtype=torch.bool, device=bias.device).tril_()
            bias = bias & causal if bias.dtype == torch.bool else bias.where(causal, -torch.inf)
        return call.with_operands(call.q, *without_unseen(call.k, call.v, bias))


class ApplySinks(Adapter):
    """Sinks around a kernel without them. With the new output and LSE, its backward needs no change."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.modifiers.sinks:
            self.inner = problem._replace(modifiers=problem.modifiers._replace(sinks=False), needs_lse=True)

    def outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> tuple[Tensor, Tensor | None]:
        assert lse is not None and call.modifiers.sinks is not None
        joined = torch.logaddexp(lse, call.modifiers.sinks.to(lse.dtype)[:, None])
        share = (lse - joined).exp_().masked_fill_(lse == -torch.inf, 0)
        return out.mul_(share.transpose(1, 2).unsqueeze(-1)), joined

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        assert saved.call.modifiers.sinks is not None
        deltas = (saved.d_out.to(saved.lse.dtype) * saved.out).sum(-1).transpose(1, 2)
        deltas = deltas if saved.d_lse is None else deltas - saved.d_lse
        return grads._replace(sinks=sink_gradient(saved.call.modifiers.sinks, saved.lse, deltas))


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
            without_values = saved.call._replace(v=saved.call.v.new_zeros(saved.call.v.shape))
            first = kernel(plain)
            second = kernel(plain._replace(call=without_values, out=torch.full_like(d_out, -1), d_out=d_out))
            d_bias = None if first.bias is None or second.bias is None else first.bias + second.bias
            return Grads(first.q + second.q, first.k + second.k, first.v, d_bias)

        return run
