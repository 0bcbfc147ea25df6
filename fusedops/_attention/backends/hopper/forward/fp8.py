"""FP8 on the forward kernel.

Q and K are multiplied in FP8, and pass for 16-bit tensors of half the head size. V is widened to
bfloat16: 8-bit `wgmma` could not read it row-major, and would round the weights to 3 bits and the sums to 14.
"""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ....._runtime import launch, params
from ....._runtime.arithmetic import ceil_div, round_up
from ....._runtime.compiler import Variant
from ....._runtime.params import INT, INT64, POINTER, fields
from ....adapters import Adapter
from ....call import Call
from ....problem import Problem
from ....quantization.formats import scales_by_row
from ....strides import Operand
from .. import tuning
from ..operands import Strided
from ..schedule import Schedule

_THREADS, _AT_ONCE = 256, 4


class Widening(C.Structure):
    _fields_ = fields(
        codes=Strided,
        wide=POINTER,
        v_scales=POINTER,
        progress=POINTER,
        scale_strides=INT64 * 3,
        rows=INT,
        heads=INT,
        early_heads=INT,
        late_heads=INT,
    )


_POINTERS = ("codes.data", "wide", "v_scales", "progress")
LATE_POINTERS = tuple(f"widening.{name}" for name in _POINTERS)


def takes(problem: Problem) -> bool:
    """Whether the kernel takes these inputs as they are. Others are dequantised first."""
    plain = problem.modifiers.has_only("sinks") and not (problem.dropout or problem.table_width)
    sizes = problem.head_dim == problem.value_dim and problem.head_dim in (64, 128, 256)
    by_head = problem.scales is None or not problem.scales[1].by_row
    return problem.dtype == torch.float8_e4m3fn and plain and sizes and by_head and problem.max_q_len > 16


def variant(value_dim: int) -> Variant:
    constants = (("ELEMENT", "bf16"), ("VALUE_DIM", value_dim))
    return Variant("fmha/widen.cu", "fusedops_fmha_widen", constants, (params.header(Widening),))


class InPairs(Adapter):
    """The output takes its dtype from V."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.dtype == torch.float8_e4m3fn:
            q, k, v = (Operand(tuple(stride // 2 for stride in operand.strides)) for operand in problem.operands)
            self.inner = problem._replace(
                dtype=torch.bfloat16, head_dim=problem.head_dim // 2, operands=(q, k, v), fp8_pairs=True
            )

    def inputs(self, call: Call) -> Call:
        return call.with_operands(call.q, call.k, call.v.view(torch.bfloat16))


def _early_heads(problem: Problem, schedule: Schedule) -> int:
    """Counts the batch's value heads that the first jobs need, or that the forward kernel has no time for."""
    all_heads, group = problem.batch * problem.kv_heads, problem.heads // problem.kv_heads
    if problem.packing is not None:
        return all_heads
    middle = problem.band.keys(range(problem.q_len // 2, problem.q_len // 2 + 1), problem.q_len, problem.kv_len)
    readers = group * problem.q_len * len(middle) // problem.kv_len
    early = max(
        ceil_div(max(problem.device.multiprocessors, schedule.section_tiles), schedule.tiles * group),
        tuning.LEAST_WIDENED_AHEAD_BYTES // (problem.kv_len * problem.value_dim),
        all_heads
        - all_heads * (readers - tuning.LEAST_READERS_TO_WIDEN[problem.value_dim]) // tuning.MORE_READERS_TO_WIDEN_ALL,
    )
    return min(early if early < problem.kv_heads else round_up(early, problem.kv_heads), all_heads)


class Widener:
    """Launches `csrc/fmha/widen.cu`."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        all_heads, early = problem.batch * problem.kv_heads, _early_heads(problem, schedule)
        strides = (0, 0, 0) if problem.scales is None else problem.scales[2].row_strides(problem, problem.kv_len)
        self._shape = problem.shapes[2]
        self._late = all_heads - early
        self.arguments = Widening(
            codes=Strided.of(problem.operands[2].strides),
            scale_strides=strides,
            rows=problem.kv_len,
            heads=problem.kv_heads,
            early_heads=early,
            late_heads=self._late,
        )
        self._launch = launch.Launch(
            launch.load(variant(problem.value_dim), problem.device.ordinal),
            self.arguments,
            blocks=ceil_div(early * problem.kv_len * problem.value_dim // 8, _THREADS * _AT_ONCE),
            threads=_THREADS,
            pointers=_POINTERS,
        )

    def __call__(self, call: Call, stream: int) -> dict[str, Tensor | None]:
        """The tensors that `LATE_POINTERS` name. "wide" is V in bfloat16."""
        v, scales = call.v, call.quantization
        tensors = {
            "codes": v,
            "wide": v.new_empty(self._shape),
            "v_scales": None
            if scales is None or scales.v is None
            else scales_by_row(scales.v, call.mask, v.shape[1], of_keys=True),
            "progress": v.new_empty(1 + self._late, dtype=torch.int32) if self._late else None,
        }
        self._launch(stream, launch.addresses_of(tensors))
        return tensors
