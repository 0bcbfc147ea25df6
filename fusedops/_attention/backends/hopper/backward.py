"""Plans the backward pass: the main kernels, and those before and after them."""

from __future__ import annotations

import ctypes as C
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...._runtime import launch, params, torch_private
from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Variant
from ...._runtime.params import FLOAT, INT, POINTER, fields
from ...adapters import compact
from ...adapters.modifiers import sink_gradient
from ...call import Backward, Grads, Saved
from ...mask import GAPPY
from ...problem import Problem
from ...strides import Operand, Strides
from . import modifiers
from .backward_buffers import BiasGradient, Gradients, Scratch
from .backward_pass import INTO_SUMS, Layouts, Pass, Sharing, choose_sharing, partial_words, tickets_per_head
from .operands import ELEMENTS, Strided
from .schedule import keys_ahead
from .tiles import DQ_IN_PLACE, DQ_SUMMED, BackwardTiles, backward_tiles

_BLOCK_ROWS, _BLOCK_THREADS = 64, 256
_MAX_LAYOUTS = 8


class _BiasedScores(C.Structure):
    _fields_ = fields(
        q=Strided,
        k=Strided,
        bias=Strided,
        slopes=POINTER,
        slope_stride=INT,
        heads_per_kv=INT,
        keys=INT,
        keys_ahead=INT,
        alibi_diagonal=INT,
        logit_scale=FLOAT,
        tanh_scale=FLOAT,
    )
    POINTERS = ("scores.q.data", "scores.k.data", "scores.bias.data", "scores.slopes")

    @classmethod
    def of(cls, problem: Problem) -> _BiasedScores:
        if problem.bias is None:
            return cls()
        q, k, _ = problem.operands
        batch_stride, head_stride, row_stride, _ = problem.bias.strides
        numbers = modifiers.ModifierParams.of(problem)
        return cls(
            q=Strided.of(q.strides),
            k=Strided.of(k.strides),
            bias=Strided(batch_stride=batch_stride, row_stride=row_stride, head_stride=head_stride),
            slope_stride=numbers.slope_stride,
            heads_per_kv=problem.heads // problem.kv_heads,
            keys=problem.kv_len,
            keys_ahead=keys_ahead(problem),
            alibi_diagonal=problem.kv_len + numbers.keys_after - problem.q_len,
            logit_scale=numbers.logit_scale,
            tanh_scale=numbers.tanh_scale if problem.modifiers.softcap else 0,
        )


class _PrepareParams(C.Structure):
    _fields_ = fields(
        out=Strided,
        d_out=Strided,
        lse=POINTER,
        d_lse=POINTER,
        offsets=POINTER,
        deltas=POINTER,
        q_sums=POINTER,
        heads=INT,
        rows=INT,
        head_dim=INT,
        scores=_BiasedScores,
        excesses=POINTER,
    )


class _FinishParams(C.Structure):
    _fields_ = fields(gradient=Strided, sums=POINTER, heads=INT, rows=INT, scale=FLOAT)


@functools.cache
def prepare_variant(dtype: torch.dtype, value_dim: int) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("VALUE_DIM", value_dim))
    return Variant("fmha/backward/prepare.cu", "fusedops_fmha_prepare", constants, (params.header(_PrepareParams),))


@functools.cache
def finish_variant(dtype: torch.dtype, dim: int) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("DIM", dim))
    return Variant("fmha/backward/finish.cu", "fusedops_fmha_finish", constants, (params.header(_FinishParams),))


def _row_blocks(shape: tuple[int, ...]) -> int:
    batch, rows, heads, _ = shape
    return batch * ceil_div(rows, _BLOCK_ROWS) * heads


def _needs_statistics(problem: Problem, tiles: BackwardTiles) -> bool:
    """The short form makes its own, but the gradient of sinks needs them in memory."""
    return tiles.fused_dq != DQ_IN_PLACE or problem.modifiers.sinks


def _prepare(problem: Problem, layouts: Layouts) -> launch.Launch:
    arguments = _PrepareParams(
        out=Strided.of(layouts.out),
        d_out=Strided.of(layouts.d_out),
        heads=problem.heads,
        rows=problem.q_len,
        head_dim=problem.head_dim,
        scores=_BiasedScores.of(problem),
    )
    pointers = ("out.data", "d_out.data", "lse", "d_lse", "offsets", "deltas", "q_sums")
    return launch.Launch(
        launch.load(prepare_variant(problem.dtype, problem.value_dim), problem.device.ordinal),
        arguments,
        blocks=_row_blocks(problem.shapes[0]),
        threads=_BLOCK_THREADS,
        pointers=pointers if problem.bias is None else (*pointers, *_BiasedScores.POINTERS, "excesses"),
    )


def _finish(problem: Problem, gradients: Gradients, name: str) -> launch.Launch:
    """Rounds the sums of "q", "k" or "v" into its gradient."""
    which = "qkv".index(name)
    _, rows, heads, dim = shape = gradients.shapes[which]
    scale = 1 if name == "v" else problem.scale
    return launch.Launch(
        launch.load(finish_variant(problem.dtype, dim), problem.device.ordinal),
        _FinishParams(gradient=Strided.of(gradients.strides[which]), heads=heads, rows=rows, scale=scale),
        blocks=_row_blocks(shape),
        threads=_BLOCK_THREADS,
        pointers=("gradient.data", "sums"),
        sources={"gradient": f"d{name}", "sums": f"{name}_sums"},
        dependent=True,
    )


def _scratch(problem: Problem, tiles: BackwardTiles, sharing: Sharing, gradients: Gradients) -> Scratch:
    q_size, k_size, v_size = (math.prod(shape) for shape in gradients.shapes)
    statistics = q_size // problem.head_dim * _needs_statistics(problem, tiles)
    tickets = problem.batch * problem.heads * tickets_per_head(problem) * problem.deterministic
    sizes = {
        "offsets": statistics,
        "deltas": statistics,
        "excesses": statistics * (problem.bias is not None),
        "q_partials": partial_words(problem, tiles, sharing),
        "q_sums": q_size * (tiles.fused_dq == DQ_SUMMED),
        "k_sums": k_size * (sharing.mode == INTO_SUMS),
        "v_sums": v_size * (sharing.mode == INTO_SUMS),
        "q_tickets": tickets * (tiles.fused_dq == DQ_SUMMED),
    }
    return Scratch(sizes, zeroed_from="k_sums")


def _readable(x: Tensor) -> Tensor:
    batch, row, head, column = x.stride()
    aligned = not (batch | row | head) % 8 and not x.data_ptr() % 16
    return x if column == 1 and aligned else x.new_empty(x.shape).copy_(x)


def plan(problem: Problem, tiles: Sequence[BackwardTiles] | None = None) -> Backward:
    passes = tiles or backward_tiles(problem)
    first, device = passes[0], problem.device.ordinal
    overlapping = problem.packing is not None and problem.packing.layout == GAPPY
    sharing = choose_sharing(problem, first, overlapping)
    gradients, bias_gradient = Gradients(problem, sharing), BiasGradient(problem)
    scratch = _scratch(problem, first, sharing, gradients)
    summed = "q" * (first.fused_dq == DQ_SUMMED) + "kv" * (sharing.mode == INTO_SUMS)
    finishes = [_finish(problem, gradients, name) for name in summed]

    @functools.lru_cache(_MAX_LAYOUTS)
    def launches(out: Strides, d_out: Strides) -> tuple[launch.Launch | None, list[Pass]]:
        dq, dk, dv = gradients.strides
        layouts = Layouts(out, d_out, dq, dk, dv, bias_gradient.strides)
        prepare = _prepare(problem, layouts) if _needs_statistics(problem, first) else None
        return prepare, [Pass(problem, each, sharing, layouts) for each in passes]

    # The usual layout is planned now, so that a failed compile reaches dispatch.
    usual = Operand.contiguous((problem.batch, problem.q_len, problem.heads, problem.value_dim)).strides
    launches(usual, usual)

    def run(saved: Saved) -> Grads:
        q, k, v, mask, given, _ = saved.call
        out, d_out, lse = _readable(saved.out), _readable(saved.d_out), compact(saved.lse)
        d_lse = None if saved.d_lse is None else compact(saved.d_lse)
        prepare, main_passes = launches(out.stride(), d_out.stride())

        grads = gradients.allocate(q)
        dq, dk, dv = targets = gradients.targets(grads)
        buffer, parts = scratch.allocate(lse)
        tensors = {"q": q, "k": k, "v": v, "out": out, "d_out": d_out, "lse": lse, "d_lse": d_lse}
        tensors |= {"dq": dq, "dk": dk, "dv": dv}
        d_bias = None
        if first.flags.per_score:
            tensors |= modifiers.tensors(given, saved.seed if problem.dropout else None)
            tensors["d_bias"] = d_bias = bias_gradient.allocate(q)
        addresses = launch.addresses_of(tensors)
        addresses |= parts

        stream = torch_private.current_stream(device)
        if prepare is not None:
            prepare(stream, addresses)
        for main_pass in main_passes:
            main_pass(stream, mask, addresses)
        for finish in finishes:
            finish(stream, addresses)

        d_sinks = None
        if given.sinks is not None and buffer is not None:
            d_sinks = sink_gradient(given.sinks, lse, scratch.part(buffer, "deltas", lse))
        gradients.collect(targets, grads)
        dq, dk, dv = grads
        return Grads(dq, dk, dv, bias_gradient.collect(d_bias, problem.dtype), d_sinks)

    return run
