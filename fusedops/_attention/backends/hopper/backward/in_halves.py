"""The backward pass above head size 256, which makes each gradient in halves.

It still makes five products, since P and then dS go through memory: see `csrc/fmha/backward/stored.cuh`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ....._runtime import torch_private
from ....._runtime.arithmetic import ceil_div
from ....adapters import compact
from ....adapters.modifiers import sink_gradient
from ....call import Backward, Grads, Kernel, Saved
from ....plans.buckets import bucket_bounds
from ....problem import Problem
from ....strides import Operand, Strides
from .. import tuning
from ..halves import Halves
from ..operands import readable
from . import workspace
from .buffers import Gradients
from .passes import Layouts, Pass
from .plan import prepare_launch
from .splits import Splits
from .tiles import WEIGHTS_REPLACED, WEIGHTS_STORED, BackwardTiles, loading_scores, storing_weights
from .workspace import JOB_ROWS, DsLayout, HeadChunks

_ADDRESSES = 1 << 64
_UNUSED = (
    *("k_sums", "v_sums", "q_sums", "split_q_sums", "q_partials", "row_states", "finished"),
    *("statistics_operand", "zeroed", "gate"),
)


class Step(NamedTuple):
    """One launch. The kernel knows its tensors by the names of an ordinary backward pass."""

    tiles: BackwardTiles
    parts: dict[str, tuple[str, int]]
    """For each of those names that stands for something else: a tensor, and the byte of its rows to start from."""
    is_scaled: bool = True


def steps_for(head_dim: int, value_dim: int) -> list[Step]:
    of_keys, of_values = Halves.of(head_dim), Halves.of(value_dim)
    widest = max(head_dim, value_dim)
    steps = [Step(storing_weights(head_dim, of_values.columns, widest, WEIGHTS_STORED), {})]
    for offset in of_values.byte_offsets[1:]:
        parts = {"q": ("d_out", offset), "dk": ("dv", offset)}
        steps.append(Step(loading_scores(of_values.columns, over_keys=True), parts, is_scaled=False))
    swapped = {"k": "v", "q": "d_out", "d_out": "q", "dv": "dk", "lse_log2": "deltas"}
    parts = {name: (source, 0) for name, source in swapped.items()}
    steps.append(Step(storing_weights(value_dim, of_keys.columns, widest, WEIGHTS_REPLACED), parts))
    for offset in of_keys.byte_offsets[1:]:
        steps.append(Step(loading_scores(of_keys.columns, over_keys=True), {"q": ("q", offset), "dk": ("dk", offset)}))
    for offset in of_keys.byte_offsets:
        steps.append(Step(loading_scores(of_keys.columns, over_keys=False), {"k": ("k", offset), "dq": ("dq", offset)}))
    return steps


def _seen_by(step: Step, problem: Problem) -> Problem:
    tiles, modifiers = step.tiles, problem.modifiers._replace(sinks=False)
    scale = problem.scale if step.is_scaled else 1.0
    return problem._replace(head_dim=tiles.head_dim, value_dim=tiles.value_dim, scale=scale, modifiers=modifiers)


def _layouts(step: Step, problem: Problem, strides: dict[str, Strides]) -> Layouts:
    own = strides | {name: strides[source] for name, (source, _) in step.parts.items() if source in strides}
    operands = tuple(Operand(own[name], True) for name in "qkv")
    seen = _seen_by(step, problem)._replace(operands=operands)
    return Layouts(seen, own["out"], own["d_out"], own["dq"], own["dk"], own["dv"], (0, 0, 0, 0))


def _by_query_head(bounds: Problem) -> bool:
    """Whether each query head should make its own dK and dV, because whole groups are too large or too few."""
    chunks = workspace.for_the_only_form(bounds)
    jobs = chunks.units * ceil_div(bounds.kv_len, JOB_ROWS)
    is_too_large = chunks.heads * DsLayout.of(bounds).head_bytes > tuning.MOST_WORKSPACE_BYTES
    return chunks.heads_per_unit > 1 and (is_too_large or jobs < 2 * bounds.device.multiprocessors)


class _Kernels:
    """The launches of a length bucket."""

    def __init__(self, bounds: Problem) -> None:
        self.sums_groups = _by_query_head(bounds)
        bounds = bounds._replace(gradient_per_head=True) if self.sums_groups else bounds
        self.chunks: HeadChunks = workspace.for_the_only_form(bounds)
        self.head_bytes = DsLayout.of(bounds).head_bytes
        self.prepare = prepare_launch(bounds, 0)
        self.steps = steps_for(bounds.head_dim, bounds.value_dim)
        self.passes = [Pass(_seen_by(step, bounds), step.tiles, Splits(), self.chunks) for step in self.steps]


class _Backward:
    def __init__(self, kernels: _Kernels, problem: Problem) -> None:
        self._kernels = kernels
        self._problem = problem._replace(gradient_per_head=True) if kernels.sums_groups else problem
        self._gradients = Gradients(self._problem._replace(shared_gradients=False), Splits())
        self._layouts = functools.lru_cache(1)(functools.partial(_all_layouts, kernels, self._problem, self._gradients))

    def __call__(self, saved: Saved) -> Grads:
        kernels, problem = self._kernels, self._problem
        q, k, v, _, modifiers, _ = saved.call
        (out, out_strides), (d_out, d_out_strides) = readable(saved.out), readable(saved.d_out)
        whole, by_step = self._layouts(out_strides, d_out_strides)
        lse, d_lse = compact(saved.lse), None if saved.d_lse is None else compact(saved.d_lse)
        grads = self._gradients.allocate(q)
        dq, dk, dv = self._gradients.targets(grads)
        lse_log2, deltas = torch.empty_like(lse), torch.empty_like(lse)
        scores = q.new_empty(kernels.chunks.heads * kernels.head_bytes, dtype=torch.uint8)
        tensors = {"q": q, "k": k, "v": v, "out": out, "d_out": d_out, "dq": dq, "dk": dk, "dv": dv}
        tensors |= {"lse": lse, "lse_log2": lse_log2, "deltas": deltas}
        addresses = dict.fromkeys(_UNUSED, 0) | {name: x.data_ptr() for name, x in tensors.items()}
        addresses["d_lse"] = 0 if d_lse is None else d_lse.data_ptr()

        stream = torch_private.current_stream(problem.device.ordinal)
        kernels.prepare(stream, addresses, whole)
        listed = [main_pass.list_jobs(stream, saved.call, whole) for main_pass in kernels.passes]
        for chunk in range(kernels.chunks.how_many):
            # The kernels index by the heads of the whole call.
            earlier_bytes = chunk * kernels.chunks.heads * kernels.head_bytes
            addresses |= {"chunk": chunk, "ds_buffer": (scores.data_ptr() - earlier_bytes) % _ADDRESSES}
            for step, main_pass, layouts, jobs in zip(kernels.steps, kernels.passes, by_step, listed, strict=True):
                moved = {name: addresses[source] + offset for name, (source, offset) in step.parts.items()}
                main_pass(stream, saved.call, addresses | moved, layouts, jobs)

        dq, dk, dv = grads
        if kernels.sums_groups:
            dk, dv = (_sum_of_groups(grad, problem.kv_heads) for grad in (dk, dv))
        return Grads(dq, dk, dv, None, None if modifiers.sinks is None else sink_gradient(modifiers.sinks, lse, deltas))


def _sum_of_groups(grad: Tensor, kv_heads: int) -> Tensor:
    return grad.unflatten(2, (kv_heads, -1)).sum(3)


def _all_layouts(
    kernels: _Kernels, problem: Problem, gradients: Gradients, out: Strides, d_out: Strides
) -> tuple[Layouts, list[Layouts]]:
    """Returns those of the whole call, and those that each step sees."""
    dq, dk, dv = gradients.strides
    strides = {name: operand.strides for name, operand in zip("qkv", problem.operands, strict=True)}
    strides |= {"out": out, "d_out": d_out, "dq": dq, "dk": dk, "dv": dv}
    whole = Layouts(problem, out, d_out, dq, dk, dv, (0, 0, 0, 0))
    return whole, [_layouts(step, problem, strides) for step in kernels.steps]


def plan(problem: Problem) -> Kernel[Backward]:
    return Kernel.resizable(functools.partial(_Backward, _Kernels(bucket_bounds(problem))), problem)
