"""Real values, for a kernel that takes no quantised ones, and whole keys for one that takes no latent ones."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..latent import APART
from ..problem import Problem
from ..quantization.formats import decoded, scales_by_row, times_scale
from ..strides import Operand
from .base import Adapter


def _real(call: Call, name: str, head_dim: int) -> Tensor:
    """Returns the real values, without the keys' shift."""
    x = getattr(call, name)
    scale = None if call.quantization is None else getattr(call.quantization, name)
    if x.dtype == torch.int32:
        return decoded(x, scale, head_dim)
    if scale is None:
        return x
    return times_scale(x.float(), scales_by_row(scale, call.mask, x.shape[1], of_keys=name != "q"))


class Dequantize(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.is_quantized:
            real = problem._replace(dtype=problem.out_dtype, scales=None, cache_groups=0, int8=None)
            self.inner = real.with_contiguous_operands()

    def inputs(self, call: Call) -> Call:
        q, k, v = (_real(call, name, self.problem.head_dim) for name in "qkv")
        if call.quantization is not None and call.quantization.k_shift is not None:
            k = k + call.quantization.k_shift
        q, k, v = (x.new_empty(x.shape, dtype=self.problem.out_dtype).copy_(x) for x in (q, k, v))
        return Call(q, k, v, call.mask, call.modifiers)


class LeaveOutShift(Adapter):
    """The keys' shift adds the same to all scores of a row, so it changes only the LSE, unless they are capped or have
    a sink to compete with."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if (
            problem.int8 is not None
            and problem.int8.centred
            and not (problem.modifiers.softcap or problem.modifiers.sinks)
        ):
            self.inner = problem._replace(int8=problem.int8._replace(centred=False))

    def inputs(self, call: Call) -> Call:
        assert call.quantization is not None
        return call._replace(quantization=call.quantization._replace(k_shift=None))

    def outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> tuple[Tensor, Tensor | None]:
        if lse is None or not self.problem.needs_lse:
            return out, lse
        assert call.quantization is not None and call.quantization.k_shift is not None
        shift = call.quantization.k_shift
        grouped = _real(call, "q", self.problem.head_dim).unflatten(2, (shift.shape[2], -1))
        offsets = (grouped * shift[:, :, :, None]).sum(-1).flatten(2).transpose(1, 2) * self.problem.scale
        return out, lse.where(lse == -torch.inf, lse + offsets).contiguous()


class JoinKeys(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.latent:
            joined = problem._replace(latent=0)
            q, k, v = problem.operands
            self.inner = joined._replace(
                operands=(q, Operand.contiguous(joined.shapes[1]) if problem.latent == APART else k, v)
            )

    def inputs(self, call: Call) -> Call:
        if self.problem.latent != APART:
            return call
        return call.with_operands(call.q, torch.cat([call.v, call.k], -1).contiguous(), call.v)
