"""Plans and launches the kernels. Importing this imports Triton."""

from __future__ import annotations

import torch
from torch import Tensor

from ...._runtime.arithmetic import ceil_div, power_of_two
from ...._runtime.triton_launch import Launch, opaque
from ...adapters import compact
from ...adapters.modifiers import draw_seed, sink_gradient
from ...call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...latent import JOINED, ROTARY_DIM
from ...mask import FULL, MOST_DECODED_QUERIES
from ...problem import Problem
from ...strides import Operand, broadcast_strides
from . import arguments
from .kernels import backward, forward, records, small
from .tiles import Tile, Tiles, tiles_for

_LEAST_SPLIT, _PROGRAMS_PER_PROCESSOR = 256, 2
_NO_COEFFICIENTS, _NO_SCALES = ([records.Operand(None, None)] * count for count in (2, 3))


def _required(problem: Problem) -> Tiles:
    tiles = tiles_for(problem)
    assert tiles is not None
    return tiles


def _splits(problem: Problem, programs: int) -> int:
    wanted = _PROGRAMS_PER_PROCESSOR * (problem.device.multiprocessors or 64) // programs
    return max(min(wanted, problem.max_kv_len // _LEAST_SPLIT), 1)


def plan_forward(problem: Problem, tile: Tile | None = None) -> Kernel[Forward]:
    tile, decoding = tile or _required(problem).forward, problem.max_q_len <= MOST_DECODED_QUERIES
    together = problem.heads // problem.kv_heads if decoding else 1
    rows = max(problem.max_q_len, 1) * together
    if decoding:
        tile = tile._replace(rows=min(max(power_of_two(rows), 16), tile.rows), keys=min(tile.keys, 64), warps=4)
    if problem.fp8_cache:  # a stage holds the codes beside the widened keys
        tile = tile._replace(stages=max(tile.stages - 1, 1))
    if problem.cache_groups:
        tile = tile._replace(keys=min(tile.keys, 32), stages=1)
    tiles = ceil_div(rows, tile.rows)
    programs = tiles * (problem.sequences or problem.batch) * problem.heads // together
    splits = _splits(problem, programs) if decoding else 1
    device, numbers = problem.device.torch_index, arguments.numbers(problem, tiles, splits)
    constants = (
        arguments.constants(problem) | tile.constants() | {"GROUPED": together > 1, "GROUPS": problem.cache_groups}
    )
    constants |= {"LATENT": problem.latent > 0, "DIM": ROTARY_DIM if problem.latent else problem.head_dim}
    launch = Launch(forward.attention_forward, programs * splits, device, **constants)
    out_shape = (problem.batch, problem.q_len, problem.heads, problem.value_dim)
    lse_shape, count = (problem.batch, problem.heads, problem.q_len), problem.batch * problem.q_len * problem.heads
    combine = Launch(
        small.merge_parts, count, device, DIM=problem.value_dim, PARTS=16, ROWS=1, num_warps=2, debug=False
    )
    head_counts = (problem.heads, problem.kv_heads, problem.kv_heads)
    scale_strides = [
        opaque((*scale.strides, heads // scale.heads))
        for scale, heads in zip(problem.scales or (), head_counts, strict=False)
    ]

    def run(call: Call) -> Outputs:
        q, given = call.q, call.quantization
        if problem.latent == JOINED:
            call = call.with_operands(q, call.k[..., -ROTARY_DIM:], call.v)
        results = out, lse = q.new_empty(out_shape), q.new_empty(lse_shape, dtype=torch.float32)
        seed = draw_seed(q.device, problem.dropout_shard) if problem.dropout else None
        if splits > 1:
            results = lse.new_empty(splits, *out_shape), lse.new_empty(splits, *lse_shape)
        coefficients, scales = _NO_COEFFICIENTS, _NO_SCALES
        if problem.fp8_cache:  # older cards have no FP8 type
            call = call.with_operands(q, call.k.view(torch.uint8), call.v.view(torch.uint8))
            if given is not None:
                scales = [records.Operand(x, strides) for x, strides in zip(given[:3], scale_strides, strict=True)]
        elif given is not None and given.v is not None:
            coefficients = [records.Operand(x, x.stride()) for x in (given.k, given.v)]
        launch(*results, *coefficients, *scales, *arguments.tensors(call, seed), *numbers)
        if splits > 1:
            combine(out, lse, results[:1], results[1:], splits, count, problem.q_len, problem.heads)
        return Outputs(out, lse, seed)

    return Kernel(run)


def plan_backward(problem: Problem, tiles: Tiles | None = None) -> Kernel[Backward]:
    tiles, device, constants = tiles or _required(problem), problem.device.torch_index, arguments.constants(problem)
    sequences, bias = problem.sequences or problem.batch, problem.bias
    heads = problem.heads if problem.gradient_per_head else problem.kv_heads
    out_shape = (problem.batch, problem.q_len, problem.heads, problem.value_dim)
    out_strides = arguments.in_chunks(Operand.contiguous(out_shape).strides, problem.dtype)

    bias_shape = bias.shape if bias is not None and bias.needs_gradient else None
    bias_strides = bias_shape and broadcast_strides(bias_shape, Operand.contiguous(bias_shape).strides)
    summed = bias_shape is not None and problem.bias_is_broadcast
    count = ceil_div(problem.max_q_len, tiles.dq.rows)
    dq_numbers = (bias_strides, out_strides, *arguments.numbers(problem, count))
    options = constants | tiles.dq.constants() | {"ADDED": summed}
    over_queries = Launch(backward.attention_dq, count * sequences * problem.heads, device, **options)

    def over_keys_with(tile: Tile) -> tuple[Launch, tuple[object, ...]]:
        count = ceil_div(problem.max_kv_len, tile.keys)
        options = constants | tile.constants() | {"ADDED": problem.keys_may_overlap}
        launch = Launch(backward.attention_dkv, count * sequences * heads, device, **options)
        return launch, (heads, out_strides, *arguments.numbers(problem, count))

    over_keys = [over_keys_with(tile) for tile in (tiles.dkv, tiles.dv) if tile is not None]
    all_seen = len(problem.band.keys(range(problem.q_len), problem.q_len, problem.kv_len)) == problem.kv_len
    if problem.packing is not None:
        all_seen = not (problem.uses_cache or problem.hides_packed_keys)
    new_gradient = Tensor.new_empty if all_seen else Tensor.new_zeros
    new_bias = Tensor.new_zeros if summed or problem.band != FULL else Tensor.new_empty
    key_dtype = torch.float32 if problem.keys_may_overlap else problem.dtype

    def run(saved: Saved) -> Grads:
        q, k, v = saved.call.operands
        sinks = saved.call.modifiers.sinks
        out, d_out, lse = compact(saved.out), compact(saved.d_out), compact(saved.lse)
        d_lse = None if saved.d_lse is None else compact(saved.d_lse)
        dq, deltas = (
            q.new_empty(q.shape),
            lse.new_zeros(lse.shape) if problem.modifiers.sinks else lse.new_empty(lse.shape),
        )
        dk, dv = (new_gradient(q, (*x.shape[:2], heads, x.shape[3]), dtype=key_dtype) for x in (k, v))
        lse_corrections = None if bias is None or bias.dtype == torch.bool else lse.new_empty(lse.shape)
        d_bias = None
        if bias is not None and bias_shape is not None:
            d_bias = new_bias(q, bias_shape, dtype=torch.float32 if summed else bias.dtype)
        inputs = arguments.tensors(saved.call, saved.seed if problem.dropout else None)
        over_queries(dq, d_bias, deltas, lse_corrections, out, d_out, lse, d_lse, *inputs, *dq_numbers)
        targets = [(dk, dv)] if tiles.dv is None else [(dk, None), (None, dv)]
        for (launch, numbers), own in zip(over_keys, targets, strict=True):
            launch(*own, deltas, lse_corrections, d_out, lse, *inputs, *numbers)
        d_sinks = None if sinks is None else sink_gradient(sinks, lse, deltas)
        d_bias = None if d_bias is None or bias is None else d_bias.to(bias.dtype)
        return Grads(dq, dk.to(q.dtype), dv.to(q.dtype), d_bias, d_sinks)

    return Kernel(run)
