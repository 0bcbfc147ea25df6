"""One launch of `csrc/fmha/backward/kernel.cu`, whose `config.cuh` explains the terms."""

from __future__ import annotations

import ctypes as C
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Constants, Variant
from ...._runtime.driver import TensorMap
from ...._runtime.launch import params_bytes
from ...mask import FULL, Mask
from ...problem import Problem, Strides
from . import modifiers
from .modifiers import Extras
from .operands import ELEMENTS, Strided, map_layout
from .schedule import Jobs, Schedule, section_tiles
from .tiles import DQ_IN_PLACE, DQ_SUMMED, BackwardTiles

UNSHARED, INTO_SUMS, INTO_PARTS = range(3)


class _Params(C.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("fixed1", "fixed2", "stream1", "stream2", "out", "bias")),
        *((name, Strided) for name in ("gradient1", "gradient2", "dq")),
        *((name, C.c_void_p) for name in ("sums1", "sums2", "q_sums", "offsets", "deltas", "q_partials", "q_tickets")),
        ("schedule", Schedule),
        *(
            (name, C.c_int)
            for name in ("q_heads", "heads_per_kv", "gradient_heads", "heads_per_job", "head_splits", "row_splits")
        ),
        ("tickets_per_head", C.c_int),
        ("partial_steps", C.c_int),
        ("scale", C.c_float),
        ("scale_log2", C.c_float),
        ("extras", Extras),
        ("excesses", C.c_void_p),
        ("d_bias", C.c_void_p),
        ("d_bias_strides", C.c_int64 * 4),
    )


class Sharing(NamedTuple):
    """How the work on one head's dK and dV is divided."""

    head_splits: int = 1
    row_splits: int = 1
    mode: int = UNSHARED

    @property
    def parts(self) -> int:
        """How many gradients the kernel writes for each head."""
        return self.head_splits * self.row_splits if self.mode == INTO_PARTS else 1


class Layouts(NamedTuple):
    """The strides that the problem does not hold."""

    out: Strides
    d_out: Strides
    dq: Strides
    dk: Strides
    dv: Strides
    d_bias: Strides


def gradient_heads(problem: Problem) -> int:
    return problem.heads if problem.gradient_per_head else problem.kv_heads


def tickets_per_head(problem: Problem) -> int:
    """One for each piece of 64 queries, wherever sequences start."""
    return problem.q_len // 64 + problem.sequences + 3


def partial_steps(problem: Problem, tiles: BackwardTiles, sharing: Sharing) -> int:
    """The steps of the longest job, if its dQ must wait for a further tile of keys."""
    if tiles.fused_dq != DQ_IN_PLACE or problem.max_kv_len <= 64 * tiles.groups:
        return 0
    heads_per_job = problem.heads // (gradient_heads(problem) * sharing.head_splits)
    return heads_per_job * ceil_div(ceil_div(problem.max_q_len, tiles.stream_rows), sharing.row_splits)


def partial_words(problem: Problem, tiles: BackwardTiles, sharing: Sharing) -> int:
    """The room for those steps in every block: see `csrc/fmha/backward/partial.cuh`."""
    blocks = problem.device.multiprocessors
    if problem.packing is None:
        blocks = min(blocks, problem.batch * gradient_heads(problem) * sharing.head_splits * sharing.row_splits)
    columns = 64 if tiles.parts > 1 else problem.head_dim
    units = tiles.stream_rows // 64 * tiles.parts
    return blocks * partial_steps(problem, tiles, sharing) * units * 128 * (columns // 4 + 1)


def variant(dtype: torch.dtype, tiles: BackwardTiles, sharing: int, deterministic: bool) -> Variant:
    flags = (
        ("SHARING", sharing if tiles.over_keys else UNSHARED),
        ("ORDERED", deterministic and tiles.fused_dq == DQ_SUMMED),
    )
    constants: Constants = (("ELEMENT", ELEMENTS[dtype]), params_bytes(_Params, 64), *flags, *tiles.constants())
    return Variant("fmha/backward/kernel.cu", "fusedops_fmha_backward", constants)


class Pass:
    def __init__(self, problem: Problem, tiles: BackwardTiles, sharing: Sharing, layouts: Layouts) -> None:
        self._over_keys, self._reads_out = tiles.over_keys, tiles.fused_dq == DQ_IN_PLACE
        chosen = variant(problem.dtype, tiles, sharing.mode, problem.deterministic)
        kernel, ordered = launch.load(chosen, problem.device.ordinal), dict(chosen.constants)["ORDERED"]
        packed, fixed_rows = problem.packing is not None, 64 * tiles.groups
        heads, (head_splits, row_splits, _) = (
            (gradient_heads(problem), sharing) if tiles.over_keys else (problem.heads, Sharing())
        )
        heads_per_job = problem.heads // (heads * head_splits)

        # Sections put jobs that wait for each other far apart, besides putting long ones first.
        uneven = bool(ordered) or ((packed or problem.band != FULL) and not self._reads_out)
        row_bytes = 2 * (problem.head_dim + problem.value_dim) + (4 * problem.head_dim if tiles.fused_dq else 0)
        section = section_tiles(fixed_rows * row_bytes // (2 if ordered else 1)) if uneven else 0
        self._jobs = Jobs(
            problem,
            kernel,
            heads=heads * head_splits * row_splits,
            tile_rows=0 if self._reads_out else fixed_rows,
            over_keys=tiles.over_keys,
            section=section,
            dynamic=uneven or (packed and problem.max_q_len > 256),
        )

        q_shape, k_shape, v_shape = problem.shapes
        q, k, v = (operand.strides for operand in problem.operands)
        out_shape = (*q_shape[:3], problem.value_dim)
        queries, keys = [(q_shape, q), (out_shape, layouts.d_out)], [(k_shape, k), (v_shape, v)]
        tensors = (keys + queries if tiles.over_keys else queries + keys) + [(out_shape, layouts.out)] * self._reads_out
        boxes = {"fixed1": fixed_rows, "fixed2": fixed_rows} | dict.fromkeys(
            ("stream1", "stream2", "out"), tiles.stream_rows
        )
        maps = {
            name: map_layout(*tensor, packed, rows, tiles.slab)
            for (name, rows), tensor in zip(boxes.items(), tensors, strict=False)
        }
        if problem.bias is not None:
            maps["bias"] = modifiers.bias_layout(problem, tiles.stream_rows if tiles.over_keys else fixed_rows)
        self._biased = problem.bias is not None

        params = _Params(
            gradient1=Strided.of(layouts.dk if tiles.over_keys else layouts.dq),
            gradient2=Strided.of(layouts.dv),
            dq=Strided.of(layouts.dq),
            schedule=self._jobs.schedule,
            q_heads=problem.heads,
            heads_per_kv=problem.heads // problem.kv_heads,
            gradient_heads=heads,
            heads_per_job=heads_per_job,
            head_splits=head_splits,
            row_splits=row_splits,
            tickets_per_head=tickets_per_head(problem),
            partial_steps=partial_steps(problem, tiles, sharing),
            scale=problem.scale,
            scale_log2=modifiers.scale_log2(problem),
            extras=Extras.of(problem),
            d_bias_strides=layouts.d_bias,
        )
        pointers = (
            "gradient1.data",
            "gradient2.data",
            "dq.data",
            "sums1",
            "sums2",
            "q_sums",
            "offsets",
            "deltas",
            "q_partials",
            "q_tickets",
            "excesses",
            "d_bias",
            *Extras.POINTERS,
        )
        self._launch = launch.Launch(
            kernel,
            params,
            blocks=min(self._jobs.most, problem.device.multiprocessors),
            threads=128 * (tiles.groups + 1),
            pointers=pointers + Jobs.POINTERS,
            maps=maps,
            dependent=packed or not self._reads_out,
        )

    def __call__(
        self, stream: int, mask: Mask, inputs: Sequence[int], gradients: Sequence[int], scratch: Sequence[int]
    ) -> None:
        """`inputs` are the addresses of q, k, v, d_out, out and the bias; `scratch` the pointers from `sums1` on."""
        (q, k, v, d_out, out, bias), (dq, dk, dv) = inputs, gradients
        table, counter, _held = self._jobs.prepare(mask, stream)
        mapped = (k, v, q, d_out, out) if self._reads_out else (k, v, q, d_out) if self._over_keys else (q, d_out, k, v)
        self._launch(
            stream,
            (dk if self._over_keys else dq, dv, dq, *scratch, table, counter),
            (*mapped, bias) if self._biased else mapped,
        )


def choose_sharing(problem: Problem, tiles: BackwardTiles, overlapping: bool) -> Sharing:
    """Splits a group's query heads, and then the queries, until the longest job no longer sets the time."""
    group, fixed_rows = problem.heads // gradient_heads(problem), 64 * tiles.groups
    sequences = problem.sequences or problem.batch
    mean_q, mean_kv = (problem.batch * rows / sequences for rows in (problem.q_len, problem.kv_len))
    longest_q, longest_kv = problem.max_q_len, max(problem.max_kv_len, 1)
    left, right, _ = problem.band
    if left is not None and right is not None:
        mean_q, longest_q = min(mean_q, left + right + fixed_rows), min(longest_q, left + right + fixed_rows)
    elif right is not None:
        mean_q -= min(mean_q, mean_kv) / 2

    # Work is counted in rows of queries that pass one tile of keys.
    longest = longest_q * group * (ceil_div(longest_kv, fixed_rows) if tiles.fused_dq == DQ_IN_PLACE else 1)
    total = sequences * problem.heads * math.ceil(mean_kv / fixed_rows) * mean_q
    fair = max(
        total / problem.device.multiprocessors,
        longest_q * longest_kv / fixed_rows * problem.heads / 2 / problem.device.multiprocessors,
    )
    # Summing costs two more launches, about the time of this many rows.
    if longest <= 1.25 * fair + 512:
        return Sharing(mode=INTO_SUMS if overlapping else UNSHARED)
    wanted = longest / max(fair / 2, 256)
    head_splits = next((n for n in range(1, group + 1) if group % n == 0 and n >= wanted), group)
    row_splits = min(max(round(wanted / head_splits / 2), 1), 64)
    if head_splits * row_splits == 1 and not overlapping:
        return Sharing()
    # Admitting the jobs to the sums one after the other took twice as long as keeping their parts.
    return Sharing(head_splits, row_splits, INTO_PARTS if problem.deterministic else INTO_SUMS)
