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
from .sequences import GatherPages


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
            real = problem._replace(dtype=problem.out_dtype, scales=None, cache_groups=0, fp8_cache=False, int8=None)
            self.inner = real.with_contiguous_operands()

    def inputs(self, call: Call) -> Call:
        q, k, v = (_real(call, name, self.problem.head_dim) for name in "qkv")
        if call.quantization is not None and call.quantization.k_shift is not None:
            k = k + call.quantization.k_shift
        q, k, v = (x.new_empty(x.shape, dtype=self.problem.out_dtype).copy_(x) for x in (q, k, v))
        return Call(q, k, v, call.mask, call.modifiers)


class WidenQueries(Adapter):
    """Gives FP8 queries 16 bits, which hold their codes exactly. Their scale stays, and K and V are not copied."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.dtype == torch.float8_e4m3fn:
            operands = (Operand.contiguous(problem.shapes[0]), *problem.operands[1:])
            self.inner = problem._replace(dtype=problem.out_dtype, fp8_cache=True, operands=operands)

    def inputs(self, call: Call) -> Call:
        q = call.q.new_empty(call.q.shape, dtype=self.problem.out_dtype).copy_(call.q)
        return call.with_operands(q, call.k, call.v)


def _for_each_query(scale: Tensor | None, call: Call) -> Tensor | float:
    """Spreads a scale over the rows and heads of q. One of K or V is that of the query's own sequence and group."""
    if scale is None:
        return 1.0
    _, rows, heads, _ = call.q.shape
    by_row = scales_by_row(scale, call.mask, rows, of_keys=False)
    return by_row.repeat_interleave(heads // scale.shape[2], 2)[..., None]


class ScaleQueriesAndOutput(Adapter):
    """Leaves FP8 keys and values as they are, and applies their scales to float32 queries and to the output."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.has_fp8_keys_by_head and problem.scales and self.applies():
            real = problem._replace(dtype=self.query_dtype(), fp8_cache=True, scales=None)
            self.inner = real._replace(operands=(Operand.contiguous(problem.shapes[0]), *problem.operands[1:]))

    def applies(self) -> bool:
        return True

    def query_dtype(self) -> torch.dtype:
        return torch.float32

    def inputs(self, call: Call) -> Call:
        assert call.quantization is not None
        of_q, of_k = (_for_each_query(scale, call) for scale in call.quantization[:2])
        q = call.q.new_empty(call.q.shape, dtype=self.query_dtype()).copy_(call.q.float() * of_q * of_k)
        return Call(q, call.k, call.v, call.mask, call.modifiers)

    def outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> tuple[Tensor, Tensor | None]:
        assert call.quantization is not None
        return (out * _for_each_query(call.quantization.v, call)).to(self.problem.out_dtype), lse


class ScaleAroundSharedKeys(ScaleQueriesAndOutput):
    """Comes before dequantising. Where sequences may share keys, no one scale belongs to a row of K or V."""

    def applies(self) -> bool:
        by_sequence = any(scale.sequences > 1 for scale in (self.problem.scales or ())[1:])
        return by_sequence and self.problem.keys_may_overlap

    def query_dtype(self) -> torch.dtype:
        return self.problem.out_dtype


class GatherListedPages(GatherPages):
    """Comes before dequantising, so that of a large pool only the pages in the table are converted."""

    def applies(self) -> bool:
        problem = self.problem
        return problem.has_fp8_keys_by_head and problem.sequences * problem.max_kv_len < problem.kv_len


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
