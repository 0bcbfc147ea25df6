"""Plans the backward pass: its buffers, and the kernels before and after the main ones."""

from __future__ import annotations

import ctypes as C
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Variant
from ...._runtime.launch import params_bytes
from ...adapters.modifiers import sink_gradient
from ...adapters.shapes import compact
from ...mask import FULL, GAPPY
from ...problem import Backward, Grads, Operand, Problem, Saved, Strides, broadcast_strides
from . import modifiers
from .backward_pass import (
    INTO_SUMS,
    Layouts,
    Pass,
    Sharing,
    choose_sharing,
    gradient_heads,
    partial_words,
    tickets_per_head,
)
from .operands import ELEMENTS, Strided
from .schedule import reach
from .tiles import DQ_IN_PLACE, DQ_SUMMED, BackwardTiles, backward_tiles

_BLOCK_ROWS, _BLOCK_THREADS = 64, 256
_MAX_LAYOUTS = 8


class _PrepareParams(C.Structure):
    _fields_ = (
        ("out", Strided),
        ("d_out", Strided),
        *((name, C.c_void_p) for name in ("lse", "d_lse", "offsets", "deltas", "q_sums")),
        *((name, C.c_int) for name in ("heads", "rows", "head_dim", "reach")),
        *((name, C.c_void_p) for name in ("bias", "excesses")),
        ("bias_strides", C.c_int64 * 3),
        *((name, C.c_int) for name in ("keys", "unused")),
    )


class _FinishParams(C.Structure):
    _fields_ = (
        ("gradient", Strided),
        ("sums", C.c_void_p),
        ("heads", C.c_int),
        ("rows", C.c_int),
        ("scale", C.c_float),
    )


def prepare_variant(dtype: torch.dtype, value_dim: int) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("VALUE_DIM", value_dim), params_bytes(_PrepareParams))
    return Variant("fmha/backward/prepare.cu", "fusedops_fmha_prepare", constants)


def finish_variant(dtype: torch.dtype, dim: int) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("DIM", dim), params_bytes(_FinishParams))
    return Variant("fmha/backward/finish.cu", "fusedops_fmha_finish", constants)


def _row_blocks(shape: tuple[int, ...]) -> int:
    return shape[0] * ceil_div(shape[1], _BLOCK_ROWS) * shape[2]


def _uninitialized(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """In deterministic mode `new_empty` fills with NaN, a pass of its own. A bare storage is left alone."""
    if not torch.are_deterministic_algorithms_enabled():
        return like.new_empty(shape)
    storage = torch.UntypedStorage(math.prod(shape) * like.element_size(), device=like.device)
    return like.new_empty(0).set_(storage, 0, shape)  # type: ignore[call-overload]


class _Gradients:
    """Allocates dq, dk and dv: side by side along the heads if the inputs are views of one tensor."""

    def __init__(self, problem: Problem, sharing: Sharing) -> None:
        q_shape, *others = problem.shapes
        self.shapes = [q_shape, *((batch, rows, gradient_heads(problem), dim) for batch, rows, _, dim in others)]
        self._heads = [shape[2] for shape in self.shapes]
        # Keys that belong to no sequence, or that no query sees, are in no job.
        self._zeroed = (problem.uses_cache or problem.hides_packed_keys) and sharing.mode != INTO_SUMS
        self._whole = None
        if (
            problem.shared_gradients
            and problem.q_len == problem.kv_len
            and problem.head_dim == problem.value_dim
            and not self._zeroed
        ):
            self._whole = (*q_shape[:2], sum(self._heads), problem.head_dim)
        self.strides = [Operand.contiguous(self._whole or shape).strides for shape in self.shapes]
        self._parts = sharing.parts
        if self._parts > 1:
            self.strides[1:] = [Operand.contiguous(self._in_parts(shape)).strides for shape in self.shapes[1:]]

    def _in_parts(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:2], shape[2] * self._parts, shape[3])

    def targets(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """What the kernels write, with `strides`: the gradients, or parts of dk and dv for `collect`."""
        if self._parts == 1:
            return grads
        make = Tensor.new_zeros if self._zeroed else _uninitialized
        return grads[0], *(make(grad, self._in_parts(grad.shape)) for grad in grads[1:])

    def collect(self, targets: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        if self._parts > 1:
            for parts, grad in zip(targets[1:], grads[1:], strict=True):
                torch.sum(parts.unflatten(2, (-1, self._parts)), 3, out=grad)

    def allocate(self, q: Tensor) -> Sequence[Tensor]:
        if self._whole is not None:
            return _uninitialized(q, self._whole).split_with_sizes(self._heads, 2)
        for_keys = Tensor.new_zeros if self._zeroed else _uninitialized
        return _uninitialized(q, self.shapes[0]), for_keys(q, self.shapes[1]), for_keys(q, self.shapes[2])


class _BiasGradient:
    def __init__(self, problem: Problem) -> None:
        self._mode, self._banded = modifiers.Flags.of(problem, True).bias_gradient, problem.band != FULL
        self._shape = self._buffer = (1, 1, 1, 1) if problem.bias is None else problem.bias.shape
        if self._mode == modifiers.STORED:
            self._buffer = (*self._shape[:3], round_up(problem.kv_len, 8))
        self.strides = broadcast_strides(self._buffer, Operand.contiguous(self._buffer).strides)

    def allocate(self, q: Tensor) -> Tensor | None:
        if self._mode == modifiers.STORED:
            return q.new_zeros(self._buffer) if self._banded else _uninitialized(q, self._buffer)
        return q.new_zeros(self._buffer, dtype=torch.float32) if self._mode == modifiers.ADDED else None

    def collect(self, buffer: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        return None if buffer is None else buffer[..., : self._shape[3]].to(dtype)


class _Scratch:
    """One float32 buffer, cut into named parts. Those from `zeroed_from` on start as zeros."""

    def __init__(self, sizes: dict[str, int], zeroed_from: str) -> None:
        starts = [0, *itertools.accumulate(size + -size % 64 for size in sizes.values())]
        self._size, self._zeroed = starts[-1], starts[list(sizes).index(zeroed_from)]
        self._offsets = {name: 4 * start for (name, size), start in zip(sizes.items(), starts, strict=False) if size}
        self._absent = dict.fromkeys(sizes, 0)

    def part(self, buffer: Tensor, name: str, like: Tensor) -> Tensor:
        return buffer.narrow(0, self._offsets[name] // 4, like.numel()).view(like.shape)

    def allocate(self, like: Tensor) -> tuple[Tensor | None, dict[str, int]]:
        """A buffer like the float32 `like`, and the address of each part, which is 0 for an empty one."""
        if not self._size:
            return None, self._absent
        buffer = _uninitialized(like, (self._size,))
        if self._zeroed < self._size:
            buffer[self._zeroed :].zero_()
        base = buffer.data_ptr()
        return buffer, self._absent | {name: base + offset for name, offset in self._offsets.items()}


class _Launches:
    """The kernels for one layout of `out` and `d_out`."""

    def __init__(
        self,
        problem: Problem,
        tiles: Sequence[BackwardTiles],
        sharing: Sharing,
        gradients: _Gradients,
        out: Strides,
        d_out: Strides,
    ) -> None:
        index, fused_dq = problem.device.ordinal, tiles[0].fused_dq
        self.prepare = None
        if fused_dq != DQ_IN_PLACE or problem.sinks:
            self.prepare = launch.Launch(
                launch.load(prepare_variant(problem.dtype, problem.value_dim), index),
                _PrepareParams(
                    Strided.of(out),
                    Strided.of(d_out),
                    heads=problem.heads,
                    rows=problem.q_len,
                    head_dim=problem.head_dim,
                    reach=reach(problem),
                    bias_strides=() if problem.bias is None else problem.bias.strides[:3],
                    keys=problem.kv_len,
                ),
                blocks=_row_blocks(gradients.shapes[0]),
                threads=_BLOCK_THREADS,
                pointers=("out.data", "d_out.data", "lse", "d_lse", "offsets", "deltas", "q_sums", "bias", "excesses"),
            )
        dq, dk, dv = gradients.strides
        layouts = Layouts(out, d_out, dq, dk, dv, _BiasGradient(problem).strides)
        self.passes = [Pass(problem, each, sharing, layouts) for each in tiles]
        self.finishes = []
        summed = (
            ("q_sums", fused_dq == DQ_SUMMED, problem.scale),
            ("k_sums", (sharing.mode == INTO_SUMS), problem.scale),
            ("v_sums", (sharing.mode == INTO_SUMS), 1),
        )
        for which, (sums, needed, scale) in enumerate(summed):
            if needed:
                shape = gradients.shapes[which]
                finish = launch.Launch(
                    launch.load(finish_variant(problem.dtype, shape[3]), index),
                    _FinishParams(Strided.of(gradients.strides[which]), None, shape[2], shape[1], scale),
                    blocks=_row_blocks(shape),
                    threads=_BLOCK_THREADS,
                    pointers=("gradient.data", "sums"),
                    dependent=True,
                )
                self.finishes.append((which, sums, finish))


def _readable(x: Tensor) -> Tensor:
    batch, row, head, column = x.stride()
    return (
        x if column == 1 and not (batch | row | head) % 8 and not x.data_ptr() % 16 else x.new_empty(x.shape).copy_(x)
    )


def plan(problem: Problem, tiles: Sequence[BackwardTiles] | None = None) -> Backward:
    tiles = tiles or backward_tiles(problem)
    fused_dq, index = tiles[0].fused_dq, problem.device.ordinal
    sharing = choose_sharing(
        problem, tiles[0], overlapping=problem.packing is not None and problem.packing.layout == GAPPY
    )
    gradients, bias_gradient = _Gradients(problem, sharing), _BiasGradient(problem)

    q_size, k_size, v_size = (math.prod(shape) for shape in gradients.shapes)
    statistics = 0 if fused_dq == DQ_IN_PLACE and not problem.sinks else q_size // problem.head_dim
    tickets = problem.batch * problem.heads * tickets_per_head(problem) * problem.deterministic
    sizes = {"offsets": statistics, "deltas": statistics, "excesses": statistics * (problem.bias is not None)}
    sizes |= {
        "q_partials": partial_words(problem, tiles[0], sharing),
        "q_sums": q_size * (fused_dq == DQ_SUMMED),
        "k_sums": k_size * (sharing.mode == INTO_SUMS),
        "v_sums": v_size * (sharing.mode == INTO_SUMS),
        "q_tickets": tickets * (fused_dq == DQ_SUMMED),
    }
    scratch = _Scratch(sizes, zeroed_from="k_sums")

    # The usual layout is planned now, so that a failed compile reaches dispatch.
    usual = Operand.contiguous((problem.batch, problem.q_len, problem.heads, problem.value_dim)).strides
    by_layout = {(usual, usual): _Launches(problem, tiles, sharing, gradients, usual, usual)}

    def run(saved: Saved) -> Grads:
        out, d_out = _readable(saved.out), _readable(saved.d_out)
        lse, d_lse = compact(saved.lse), None if saved.d_lse is None else compact(saved.d_lse)
        layout = (out.stride(), d_out.stride())
        if (launches := by_layout.get(layout)) is None:
            if len(by_layout) >= _MAX_LAYOUTS:
                by_layout.clear()
            launches = by_layout[layout] = _Launches(problem, tiles, sharing, gradients, *layout)

        grads = gradients.allocate(saved.q)
        buffer, at = scratch.allocate(lse)
        d_bias = bias_gradient.allocate(saved.q)
        held = modifiers.tensors(saved.mask, saved.dropout_state[0] if problem.dropout else None)
        stream = launch.current_stream(index)
        inputs = modifiers.addresses(saved.q, saved.k, saved.v, d_out, out, saved.mask.bias)
        targets = gradients.targets(grads)
        results = [target.data_ptr() for target in targets]
        statistics = lse.data_ptr(), 0 if d_lse is None else d_lse.data_ptr()
        if launches.prepare is not None:
            made = (at["offsets"], at["deltas"], at["q_sums"], inputs[5], at["excesses"])
            launches.prepare(stream, (inputs[4], inputs[3], *statistics, *made))
        if fused_dq != DQ_IN_PLACE:
            statistics = at["offsets"], at["deltas"]
        buffers: tuple[int, ...] = (
            at["k_sums"],
            at["v_sums"],
            at["q_sums"],
            *statistics,
            at["q_partials"],
            at["q_tickets"],
            at["excesses"],
        )
        buffers += (*modifiers.addresses(d_bias, *held),)
        for one_pass in launches.passes:
            one_pass(stream, saved.mask, inputs, results, buffers)
        for which, sums, finish in launches.finishes:
            finish(stream, (results[which], at[sums]))
        d_sinks = None
        if saved.mask.sinks is not None and buffer is not None:
            d_sinks = sink_gradient(saved.mask.sinks, lse, scratch.part(buffer, "deltas", lse))
        gradients.collect(targets, grads)
        return Grads(grads[0], grads[1], grads[2], bias_gradient.collect(d_bias, problem.dtype), d_sinks)

    return run
