"""`cudnn` through `nvidia-cudnn-frontend`, for bottom-right masks, causal windows, head sizes above 128 and FP8.

A graph is built once for each plan.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ... import adapters
from ...adapters import compact
from ...call import HALF, Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...mask import CAUSAL, FULL
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from ...quantization.formats import FP8, scale_of_head
from . import cudnn, frontend
from .frontend import Graph

_LARGEST, _LARGEST_CODE = 448.0, 0x7E
_SCALAR = (1, 1, 1, 1)


def _takes_fp8(problem: Problem) -> bool:
    """It has one scale for all of Q and one for K. That of V is applied afterwards."""
    if problem.dtype != FP8 or not problem.forced or problem.device.arch != 90 or frontend.missing(problem.device):
        return False
    scales = problem.scales is None or (problem.scales[:2] == ((1, 1, 1),) * 2 and not problem.scales[2].by_row)
    sizes = problem.head_dim == problem.value_dim and problem.head_dim in (64, 128, 256)
    return scales and sizes and problem.band in (FULL, CAUSAL) and problem.bias is None and not problem.dropout


@frontend.declining
def _plan_fp8(problem: Problem) -> Kernel[Forward]:
    graph, (out_shape, *lse_layout) = frontend.Graph(problem), frontend.layouts(problem)
    inputs = [*graph.operands(problem), *(graph.input(_SCALAR, data_type=torch.float32) for _ in range(6))]
    results = graph.graph.sdpa_fp8(
        *inputs, generate_stats=True, attn_scale=problem.scale, use_causal_mask=problem.band != FULL
    )
    graph.output(results[0], out_shape).set_data_type(FP8)
    graph.output(results[1], *lse_layout).set_data_type(torch.float32)
    for maximum in results[2:]:
        graph.output(maximum, _SCALAR).set_data_type(torch.float32)
    graph.build()

    def run(call: Call) -> Outputs:
        q, k, v = call.operands
        scales = call.quantization
        # No result exceeds the largest value, so that is where FP8's range is made to end.
        largest = (v.view(torch.uint8) & 0x7F).amax().clamp(1, _LARGEST_CODE).view(FP8).float()
        one, down, up, *maxima = (largest.new_full((), x) for x in (1, 1 / _LARGEST, _LARGEST, 0, 0))
        of_q, of_k = (one, one) if scales is None else (scales.q, scales.k)
        out, lse = q.new_empty(out_shape), largest.new_empty(problem.batch, problem.heads, problem.q_len)
        assert of_q is not None
        graph(q, k, v, of_q, of_k, one, down, up, up / largest, out, lse, *maxima)
        factor = largest / _LARGEST
        if scales is not None and scales.v is not None:
            factor = factor * scale_of_head(scales.v, problem.batch, problem.heads)[:, None, :, None]
        return Outputs((out.float() * factor).bfloat16(), lse)

    return Kernel(run)


def _start(problem: Problem) -> tuple[Graph, list[Any], dict[str, Any]]:
    graph, (left, right, bottom_right) = Graph(problem), problem.band
    inputs = graph.operands(problem)
    alignment = graph.api.diagonal_alignment
    options = {
        "attn_scale": problem.scale,
        "diagonal_alignment": alignment.BOTTOM_RIGHT if bottom_right else alignment.TOP_LEFT,
        "diagonal_band_left_bound": None if left is None else left + 1,
        "diagonal_band_right_bound": right,
    }
    return graph, inputs, options


@frontend.declining
def _plan_half(problem: Problem) -> Kernel[Forward]:
    (graph, inputs, options), (out_shape, *lse_layout) = _start(problem), frontend.layouts(problem)
    results = graph.graph.sdpa(*inputs, generate_stats=True, **options)
    graph.output(results[0], out_shape)
    graph.output(results[1], *lse_layout).set_data_type(torch.float32)
    graph.build()

    def run(call: Call) -> Outputs:
        out = call.q.new_empty(out_shape)
        lse = out.new_empty(problem.batch, problem.heads, problem.q_len, dtype=torch.float32)
        graph(*call.operands, out, lse)
        return Outputs(out, lse)

    return Kernel(run)


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    return (_plan_fp8 if problem.dtype == FP8 else _plan_half)(problem)


@frontend.declining
def _plan_backward(problem: Problem) -> Kernel[Backward]:
    (graph, inputs, options), (out_shape, *lse_layout) = _start(problem), frontend.layouts(problem)
    inputs += [graph.input(out_shape), graph.input(out_shape), graph.input(*lse_layout, data_type=torch.float32)]
    for gradient, shape in zip(graph.graph.sdpa_backward(*inputs, **options), problem.shapes, strict=True):
        graph.output(gradient, shape)
    graph.build()

    def run(saved: Saved) -> Grads:
        dq, dk, dv = (x.new_empty(x.shape) for x in saved.call.operands)
        graph(*saved.call.operands, compact(saved.out), compact(saved.d_out), compact(saved.lse), dq, dk, dv)
        return Grads(dq, dk, dv)

    return Kernel(run)


def _band_fits(problem: Problem) -> str | None:
    left, right, _ = problem.band
    if right or (left is not None and right is None) or problem.may_have_empty_rows:
        return "takes only causal windows, and no row without keys"
    return None


def _head_sizes_fit(problem: Problem) -> str | None:
    sizes = (problem.head_dim, problem.value_dim)
    if max(sizes) > 128 and (problem.device.arch != 90 or sizes not in ((192, 128), (256, 256))):
        return "takes head sizes above 128 only on sm90, and only 192/128 and 256"
    return None


_FEATURES = frozenset({Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.VALUE_DIM})
_RULES = (_band_fits, _head_sizes_fit)

BACKEND = Backend(
    "cudnn",
    Capabilities(_FEATURES, (*HALF, FP8), 256, (*cudnn.BACKEND.forward.rules, *_RULES)),
    Capabilities(_FEATURES, HALF, 256, (*cudnn.BACKEND.backward.rules, *_RULES)),
    functools.partial(adapters.adapted_forward, cudnn.STEPS, _plan_forward),
    functools.partial(
        adapters.adapted_backward,
        (*cudnn.STEPS, adapters.RepeatForGradientPerHead, adapters.LSEGradient),
        _plan_backward,
    ),
    cudnn.BACKEND.archs,
    frontend.missing,
    _takes_fp8,
)
