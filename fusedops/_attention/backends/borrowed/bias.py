"""Makes a tensor bias safe for a borrowed kernel, at the price of a few passes over it.

The kernels misread a boolean or unaligned bias, and mishandle two kinds of row:

- An empty row, all -inf. It runs with a bias of 0, and its results are then replaced.
- A saturated row, whose largest entry, such as `finfo.min`, swallows the scores. Its answer is the
  mean over the keys that tie for that entry, but the kernels overflow on it and its LSE cannot hold
  `log(ties)`. Those keys get a power of two that swallows the scores just as well and scales
  exactly; in the backward pass their weights come out as 1, so the row's gradient is divided by `ties`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...adapters import Adapter
from ...adapters.modifiers import without_unseen
from ...call import Backward, Call, Forward, Grads, Outputs, Saved
from ...mask import FULL
from ...problem import Problem
from ...strides import without_expansion

_SATURATED_FROM = 2.0**28
_STAND_IN = -(2.0**40)


class _Rows(NamedTuple):
    """Each is `[batch or 1, heads or 1, q_len or 1]`."""

    top: Tensor
    empty: Tensor
    saturated: Tensor | None
    ties: Tensor | None


class GuardBias(Adapter):
    """Also folds a causal mask into the bias, since it decides which rows are empty."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.bias is not None:
            self.inner = problem._replace(band=FULL)

    def _inputs(self, call: Call) -> tuple[Call, _Rows]:
        problem, (q, k, v), bias = self.problem, call.operands, call.modifiers.bias
        assert bias is not None
        can_saturate = bias.dtype in (torch.float32, torch.bfloat16)
        bias = without_expansion(bias)
        if bias.dtype == torch.bool:
            bias = torch.where(bias, k.new_zeros(()), -torch.inf)
        if problem.band != FULL:
            bias = bias.where(
                torch.ones(problem.q_len, problem.kv_len, dtype=torch.bool, device=k.device).tril_(), -torch.inf
            )
        bias = bias.expand(-1, -1, -1, problem.kv_len)

        k, v = without_unseen(k, v, bias)

        top = bias.amax(-1, keepdim=True)
        empty, saturated, ties = top == -torch.inf, None, None
        if can_saturate:
            saturated, tied = (top.abs() >= _SATURATED_FROM) & top.isfinite(), bias == top
            bias = torch.where(saturated, torch.where(tied, k.new_full((), _STAND_IN), -torch.inf), bias)
            saturated, ties = saturated.squeeze(-1), tied.sum(-1)
        aligned = k.new_zeros(*bias.shape[:3], problem.kv_len + -problem.kv_len % 16)[..., : problem.kv_len]
        torch.where(empty, k.new_zeros(()), bias, out=aligned)
        full = aligned.expand(problem.batch, problem.heads, problem.q_len, -1)
        return Call(q, k, v).with_bias(full), _Rows(top.squeeze(-1), empty.squeeze(-1), saturated, ties)

    def forward(self, kernel: Forward) -> Forward:
        def run(call: Call) -> Outputs:
            safe, rows = self._inputs(call)
            out, lse, state, _ = kernel(safe)
            if lse is not None:
                lse = torch.where(rows.empty if rows.saturated is None else rows.empty | rows.saturated, rows.top, lse)
            return Outputs(out.masked_fill_(_by_row(rows.empty), 0), lse, state)

        return run

    def backward(self, kernel: Backward) -> Backward:
        def run(saved: Saved) -> Grads:
            bias = saved.call.modifiers.bias
            assert bias is not None
            safe, rows = self._inputs(saved.call)
            # Under a merged LSE that is larger, a saturated row of this part has no weight.
            weightless, lse, d_out = rows.empty | saved.lse.isinf(), saved.lse, saved.d_out
            if rows.saturated is not None and rows.ties is not None:
                weightless = weightless | (rows.saturated & (lse > rows.top))
                lse = lse.masked_fill(rows.saturated, _STAND_IN)
                d_out = d_out / _by_row(rows.ties.where(rows.saturated, 1))
            q, d_out = (x.masked_fill(_by_row(weightless), 0).contiguous() for x in (saved.call.q, d_out))
            grads = kernel(
                saved._replace(call=safe._replace(q=q), lse=lse.masked_fill(weightless, -_STAND_IN), d_out=d_out)
            )
            return grads if grads.bias is None else grads._replace(bias=grads.bias.sum_to_size(bias.shape))

        return run


def _by_row(x: Tensor) -> Tensor:
    return x.transpose(1, 2).unsqueeze(-1)
