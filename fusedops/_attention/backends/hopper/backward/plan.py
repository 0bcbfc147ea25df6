"""Plans the backward pass: the main kernels, and those before and after them."""

from __future__ import annotations

import ctypes as C
import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ....._runtime import launch, params, torch_private
from ....._runtime.arithmetic import ceil_div
from ....._runtime.compiler import Variant
from ....._runtime.params import FLOAT, INT, INT64, POINTER, fields
from ....adapters import compact
from ....adapters.modifiers import sink_gradient
from ....call import Backward, Call, Grads, Kernel, Saved
from ....plans.buckets import bucket_bounds
from ....problem import Problem
from .. import guard, modifiers
from ..operands import ELEMENTS, Gate, Strided, readable
from ..schedule import keys_ahead
from . import workspace
from .buffers import BiasGradient, Gradients, Scratch
from .passes import Layouts, Pass, convert_dq_early, partial_words, query_blocks
from .splits import INTO_SUMS, Splits, choose_splits
from .tiles import DQ_IN_PLACE, DQ_SUMMED, STORED, BackwardTiles, Form, passes_of, possible_forms, suits_the_short_form
from .workspace import DsLayout, HeadChunks, gradient_heads

_BLOCK_ROWS, _BLOCK_THREADS = 64, 256
_ADDRESSES = 1 << 64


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
        lse_log2=POINTER,
        deltas=POINTER,
        statistics_operand=POINTER,
        zeroed=POINTER,
        zeroed_quads=INT64,
        heads=INT,
        rows=INT,
        head_dim=INT,
        scale=FLOAT,
        scores=_BiasedScores,
        lse_corrections=POINTER,
        gate=Gate,
    )


class _FinishParams(C.Structure):
    _fields_ = fields(
        dq=Strided,
        dk=Strided,
        dv=Strided,
        q_sums=POINTER,
        k_sums=POINTER,
        v_sums=POINTER,
        row_states=POINTER,
        first_head=INT64,
        batch=INT,
        q_heads=INT,
        kv_heads=INT,
        q_rows=INT,
        kv_rows=INT,
        kv_blocks=INT,
        scale=FLOAT,
        padding=INT,
        gate=Gate,
    )


@functools.cache
def prepare_variant(dtype: torch.dtype, value_dim: int) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("VALUE_DIM", value_dim))
    return Variant("fmha/backward/prepare.cu", "fusedops_fmha_prepare", constants, (params.header(_PrepareParams),))


@functools.cache
def finish_variant(dtype: torch.dtype, head_dim: int, value_dim: int) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("HEAD_DIM", head_dim), ("VALUE_DIM", value_dim))
    return Variant("fmha/backward/finish.cu", "fusedops_fmha_finish", constants, (params.header(_FinishParams),))


def _needs_statistics(problem: Problem, tiles: BackwardTiles) -> bool:
    """The short form makes its own, but the gradient of sinks needs them in memory."""
    return tiles.fused_dq != DQ_IN_PLACE or problem.modifiers.sinks


def _fit_prepare(prepare: launch.Launch, layouts: Layouts) -> None:
    problem = layouts.problem
    prepare.arguments.out.set(layouts.out)
    prepare.arguments.d_out.set(layouts.d_out)
    prepare.arguments.rows = problem.q_len
    prepare.set_blocks(problem.batch * ceil_div(problem.q_len, _BLOCK_ROWS) * problem.heads)


def prepare_launch(problem: Problem, zeroed_floats: int) -> launch.Launch:
    pointers: tuple[str, ...] = (
        "out.data",
        "d_out.data",
        "lse",
        "d_lse",
        "lse_log2",
        "deltas",
        "statistics_operand",
        "zeroed",
        "gate.gate",
    )
    return launch.Launch(
        launch.load(prepare_variant(problem.dtype, problem.value_dim), problem.device.ordinal),
        _PrepareParams(
            zeroed_quads=zeroed_floats // 4,
            heads=problem.heads,
            head_dim=problem.head_dim,
            scale=problem.scale,
            scores=_BiasedScores.of(problem),
            gate=Gate.of(problem.bias is not None),
        ),
        threads=_BLOCK_THREADS,
        pointers=pointers if problem.bias is None else (*pointers, *_BiasedScores.POINTERS, "lse_corrections"),
        fit=_fit_prepare,
    )


def _fit_finish(q_heads: int, kv_heads: int, finish: launch.Launch, layouts: Layouts) -> None:
    problem, arguments = layouts.problem, finish.arguments
    arguments.dq.set(layouts.dq)
    arguments.dk.set(layouts.dk)
    arguments.dv.set(layouts.dv)
    arguments.q_rows, arguments.kv_rows = problem.q_len, problem.kv_len
    arguments.kv_blocks = kv_heads * ceil_div(problem.kv_len, _BLOCK_ROWS)
    finish.set_blocks(q_heads * ceil_div(problem.q_len, _BLOCK_ROWS) + 2 * arguments.kv_blocks)


def _finish(problem: Problem, q_sums: str | None, of_keys: bool, chunks: HeadChunks | None = None) -> launch.Launch:
    """Converts the sums of dQ that have this name, and if `of_keys` those of dK and dV."""
    q_heads = 0 if q_sums is None else problem.batch * problem.heads if chunks is None else chunks.heads
    pointers = ("dq.data", "dk.data", "dv.data", "q_sums", "k_sums", "v_sums", "row_states", "gate.gate")
    return launch.Launch(
        launch.load(finish_variant(problem.dtype, problem.head_dim, problem.value_dim), problem.device.ordinal),
        _FinishParams(
            batch=problem.batch,
            q_heads=problem.heads,
            kv_heads=gradient_heads(problem),
            scale=problem.scale,
            gate=Gate.of(problem.bias is not None),
        ),
        threads=_BLOCK_THREADS,
        pointers=pointers if chunks is None else (*pointers, "first_head"),
        sources={"q_sums": q_sums or "q_sums"},
        dependent=True,
        fit=functools.partial(_fit_finish, q_heads, problem.batch * gradient_heads(problem) * of_keys),
    )


def _finished_words(launched: Problem) -> int:
    """Returns the size of one head chunk's list of finished blocks."""
    return 4 * (query_blocks(launched) + 1)


def _scratch(problem: Problem, tiles: BackwardTiles, splits: Splits, chunks: HeadChunks) -> Scratch:
    q_size, k_size, v_size = (math.prod(shape) for shape in Gradients(problem, splits).shapes)
    rows = q_size // problem.head_dim
    statistics = rows * _needs_statistics(problem, tiles)
    uninitialized = {
        "lse_log2": statistics,
        "deltas": statistics,
        "statistics_operand": 4 * rows * tiles.statistics_in_product,
        "lse_corrections": statistics * (problem.bias is not None),
        "q_partials": partial_words(problem, tiles, splits),
        "q_sums": chunks.heads * problem.q_len * problem.head_dim * (tiles.fused_dq == DQ_SUMMED),
        "ds_buffer": chunks.heads * DsLayout.of(problem).head_bytes // 4 if tiles.scores == STORED else 0,
    }
    lists = chunks.how_many * convert_dq_early(tiles, problem.deterministic)
    zeroed = {
        "k_sums": k_size * (splits.mode == INTO_SUMS),
        "v_sums": v_size * (splits.mode == INTO_SUMS),
        "split_q_sums": q_size * (splits.key_splits > 1),
        "row_states": rows * (tiles.fused_dq == DQ_SUMMED),
        "finished": lists * _finished_words(chunks.one_of(problem)),
    }
    return Scratch(uninitialized, zeroed)


class _Kernels:
    """The launches and their settings, which do not change within a length bucket."""

    def __init__(self, bounds: Problem, tiles: Sequence[BackwardTiles], chunks: HeadChunks | None) -> None:
        first = tiles[0]
        launched = bounds if chunks is None else chunks.one_of(bounds)
        self.splits = choose_splits(bounds, launched, tiles)
        self.scratch = _scratch(bounds, first, self.splits, chunks or HeadChunks.single(bounds))
        self.bias_gradient = BiasGradient(bounds)
        self.reads_modifiers = first.flags.per_score or first.flags.listed
        self._chunks, self._finished_bytes = chunks, 4 * _finished_words(launched)
        self._score_bytes = DsLayout.of(bounds).head_bytes
        self.prepare = prepare_launch(bounds, self.scratch.zeroed_floats) if _needs_statistics(bounds, first) else None
        self._passes = [
            Pass(bounds, each, self.splits, chunks, overlaps=n > 0 and each.may_overlap(tiles[n - 1]))
            for n, each in enumerate(tiles)
        ]
        q_sums = "q_sums" if first.fused_dq == DQ_SUMMED else "split_q_sums" if self.splits.key_splits > 1 else None
        self._finish_chunk = self._finish = None
        if chunks is not None and first.fused_dq == DQ_SUMMED:
            self._finish_chunk, q_sums = _finish(bounds, q_sums, False, chunks), None
        if q_sums is not None or self.splits.mode == INTO_SUMS:
            self._finish = _finish(bounds, q_sums, self.splits.mode == INTO_SUMS)

    def _each_chunk(self, chunks: HeadChunks, addresses: dict[str, int], problem: Problem) -> Iterator[dict[str, int]]:
        """The kernels index by the heads of the whole call, so each buffer is moved back by the earlier chunks."""
        for number in range(chunks.how_many):
            first_head = number * chunks.heads
            yield addresses | {
                "chunk": number,
                "first_head": first_head,
                "q_sums": (addresses["q_sums"] - 4 * first_head * problem.q_len * problem.head_dim) % _ADDRESSES,
                "ds_buffer": (addresses["ds_buffer"] - first_head * self._score_bytes) % _ADDRESSES,
                "finished": addresses["finished"] + number * self._finished_bytes,
            }

    def launch(self, call: Call, addresses: dict[str, int], layouts: Layouts) -> None:
        stream = torch_private.current_stream(layouts.problem.device.ordinal)
        if self.prepare is not None:
            self.prepare(stream, addresses, layouts)
        listed = [main_pass.list_jobs(stream, call, layouts) for main_pass in self._passes]
        for own in [addresses] if self._chunks is None else self._each_chunk(self._chunks, addresses, layouts.problem):
            for main_pass, jobs in zip(self._passes, listed, strict=True):
                main_pass(stream, call, own, layouts, jobs)
            if self._finish_chunk is not None:
                self._finish_chunk(stream, own, layouts)
        if self._finish is not None:
            self._finish(stream, addresses, layouts)


class _Backward:
    def __init__(self, kernels: _Kernels, problem: Problem, guard_keys: guard.Guard | None = None) -> None:
        self._kernels, self._guard_keys = kernels, guard_keys
        self._gradients = Gradients(problem, kernels.splits)
        dq, dk, dv = self._gradients.strides
        self._last_layouts = Layouts(problem, (), (), dq, dk, dv, kernels.bias_gradient.strides)

    def __call__(self, saved: Saved, grads: Sequence[Tensor] = (), gate: int = 0) -> Grads:
        """With the address of a gate, another backward pass may have made the tensors for the gradients."""
        kernels, gradients, layouts = self._kernels, self._gradients, self._last_layouts
        q, k, v, mask, given, _ = saved.call
        (out, out_strides), (d_out, d_out_strides) = readable(saved.out), readable(saved.d_out)
        if (out_strides, d_out_strides) != (layouts.out, layouts.d_out):
            layouts = self._last_layouts = layouts._replace(out=out_strides, d_out=d_out_strides)
        lse, d_lse = compact(saved.lse), None if saved.d_lse is None else compact(saved.d_lse)

        grads = grads or gradients.allocate(q)
        dq, dk, dv = targets = gradients.targets(grads)
        buffer, parts = kernels.scratch.allocate(lse, zero=kernels.prepare is None)
        addresses = parts | {
            "q": q.data_ptr(),
            "k": k.data_ptr(),
            "v": v.data_ptr(),
            "out": out.data_ptr(),
            "d_out": d_out.data_ptr(),
            "lse": lse.data_ptr(),
            "d_lse": 0 if d_lse is None else d_lse.data_ptr(),
            "dq": dq.data_ptr(),
            "dk": dk.data_ptr(),
            "dv": dv.data_ptr(),
            "gate": gate,
        }
        d_bias = d_sinks = None
        if kernels.reads_modifiers:
            alive = modifiers.tensors(given, saved.seed if layouts.problem.dropout else None)
            alive["d_bias"] = d_bias = kernels.bias_gradient.allocate(q)
            alive["listed"] = mask.lists and mask.lists.indices
            if saved.softmax_stats is not None:
                alive["row_max"], alive["log_row_sum"] = compact(saved.softmax_stats)
            addresses |= launch.addresses_of(alive)
            if self._guard_keys is not None:
                _guarded = self._guard_keys(q, torch_private.current_stream(layouts.problem.device.ordinal), addresses)
        kernels.launch(saved.call, addresses, layouts)

        if given.sinks is not None and buffer is not None:
            d_sinks = sink_gradient(given.sinks, lse, kernels.scratch.part(buffer, "deltas", lse))
        if d_bias is not None:
            d_bias = kernels.bias_gradient.collect(d_bias, q.dtype)
        gradients.collect(targets, grads)
        dq, dk, dv = grads
        return Grads(dq, dk, dv, d_bias, d_sinks)


def passes_for(problem: Problem) -> tuple[tuple[BackwardTiles, ...], HeadChunks | None]:
    """Chooses the form. The stored one comes with the head chunks that fit its dS buffer."""
    arguments = (problem.head_dim, problem.value_dim, modifiers.Flags.of(problem, backward=True), problem.deterministic)
    forms = possible_forms(*arguments)
    if forms == [Form.STORED]:
        return passes_of(Form.STORED, *arguments), workspace.for_the_only_form(problem)
    if Form.STORED in forms and (chunks := workspace.for_stored_scores(problem)) is not None:
        return passes_of(Form.STORED, *arguments), chunks
    return passes_of(
        Form.SHORT if Form.SHORT in forms and suits_the_short_form(problem) else forms[0], *arguments
    ), None


def plan(problem: Problem, tiles: Sequence[BackwardTiles] | None = None) -> Kernel[Backward]:
    """`tiles` replaces the choice of `passes_for`, for tuning."""
    guard_keys = guard.Guard(problem, with_k=True) if guard.is_needed(problem) else None
    problem = problem if guard_keys is None else guard_keys.inner
    bounds = bucket_bounds(problem)
    tiles, chunks = (tiles, None) if tiles else passes_for(bounds)
    if tiles[0].fused_dq == DQ_SUMMED:
        chunks = workspace.for_sums(bounds)
    kernels = _Kernels(bounds, tiles, chunks)
    if guard_keys is not None:
        return Kernel(_Backward(kernels, problem, guard_keys))
    return Kernel.resizable(functools.partial(_Backward, kernels), problem)
