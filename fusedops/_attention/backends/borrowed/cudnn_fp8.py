"""cuDNN's FP8 graph. On Hopper it writes only FP8, so its result has three bits of precision."""

from __future__ import annotations

import torch

from ...call import Call, Forward, Outputs
from ...mask import CAUSAL, FULL
from ...problem import Problem
from ...quantized import FP8, scale_of_head
from . import frontend

_LARGEST, _LARGEST_CODE = 448.0, 0x7E
_SCALAR = (1, 1, 1, 1)


def takes(problem: Problem) -> bool:
    """It has one scale for all of Q and one for K. That of V is applied afterwards."""
    if problem.dtype != FP8 or not problem.forced or problem.device.arch != 90 or frontend.missing(problem.device):
        return False
    scales = problem.scales is None or (problem.scales[:2] == ((1, 1, 1),) * 2 and not problem.scales[2].by_row)
    sizes = problem.head_dim == problem.value_dim and problem.head_dim in (64, 128, 256)
    return scales and sizes and problem.band in (FULL, CAUSAL) and problem.bias is None and not problem.dropout


@frontend.declining
def plan(problem: Problem) -> Forward:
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
        return (out.float() * factor).bfloat16(), lse, None

    return run
