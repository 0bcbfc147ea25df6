"""FP8 on the forward kernel.

Q and K are multiplied in FP8, and pass for 16-bit tensors of half the head size. V is widened to
bfloat16: 8-bit `wgmma` could not read it row-major, and would round the weights to 3 bits and the sums to 14.
"""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Variant
from ...adapters.shapes import Adapter, Inputs
from ...mask import Mask
from ...problem import Operand, Problem
from ...quantized import scales_by_row
from .modifiers import addresses
from .operands import Strided
from .schedule import Schedule

_THREADS, _AT_ONCE = 256, 4
_LEAST_EARLY_BYTES = 4 << 20
_LEAST_READERS, _MORE_READERS = {64: 0, 128: 64, 256: 256}, 800
"""How many queries must see a key before the forward kernel has time to widen any of V, and how many more for all."""


class Widening(C.Structure):
    _fields_ = (
        ("source", Strided),
        *((name, C.c_void_p) for name in ("to", "scales", "progress")),
        ("scale_strides", C.c_int64 * 3),
        *((name, C.c_int) for name in ("rows", "heads", "early", "late")),
    )


_POINTERS = ("source.data", "to", "scales", "progress")
LATE_POINTERS = tuple(f"widening.{name}" for name in _POINTERS)


def takes(problem: Problem) -> bool:
    """Whether the kernel takes these inputs as they are. Others are dequantised first."""
    plain = problem.bias is None and not (problem.softcap or problem.alibi or problem.dropout or problem.table_width)
    sizes = problem.head_dim == problem.value_dim and problem.head_dim in (64, 128, 256)
    by_head = problem.scales is None or not problem.scales[1].by_row
    return problem.dtype == torch.float8_e4m3fn and plain and sizes and by_head and problem.max_q_len > 16


def variant(value_dim: int) -> Variant:
    constants = (("ELEMENT", "bf16"), ("VALUE_DIM", value_dim), launch.params_bytes(Widening))
    return Variant("fmha/widen.cu", "fusedops_fmha_widen", constants)


class InPairs(Adapter):
    """The output takes its dtype from V."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.dtype == torch.float8_e4m3fn:
            q, k, v = (Operand(tuple(stride // 2 for stride in operand.strides)) for operand in problem.operands)
            self.inner = problem._replace(
                dtype=torch.bfloat16, head_dim=problem.head_dim // 2, operands=(q, k, v), fp8_pairs=True
            )

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        return q, k, v.view(torch.bfloat16), mask


def _early_units(problem: Problem, schedule: Schedule) -> int:
    """Those of the first jobs, and those that the forward kernel has no time for."""
    units, group = problem.batch * problem.kv_heads, problem.heads // problem.kv_heads
    if problem.packing is not None:
        return units
    middle = problem.band.keys(range(problem.q_len // 2, problem.q_len // 2 + 1), problem.q_len, problem.kv_len)
    readers = group * problem.q_len * len(middle) // problem.kv_len
    early = max(
        ceil_div(max(problem.device.multiprocessors, schedule.section_tiles), schedule.tiles * group),
        _LEAST_EARLY_BYTES // (problem.kv_len * problem.value_dim),
        units - units * (readers - _LEAST_READERS[problem.value_dim]) // _MORE_READERS,
    )
    return min(early if early < problem.kv_heads else round_up(early, problem.kv_heads), units)


class Widener:
    """Launches `csrc/fmha/widen.cu`."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        units, early = problem.batch * problem.kv_heads, _early_units(problem, schedule)
        strides = (0, 0, 0) if problem.scales is None else problem.scales[2].row_strides(problem, problem.kv_len)
        source, self._shape, self._late = Strided.of(problem.operands[2].strides), problem.shapes[2], units - early
        self.params = Widening(source, None, None, None, strides, problem.kv_len, problem.kv_heads, early, self._late)
        self._launch = launch.Launch(
            launch.load(variant(problem.value_dim), problem.device.ordinal),
            self.params,
            blocks=ceil_div(early * problem.kv_len * problem.value_dim // 8, _THREADS * _AT_ONCE),
            threads=_THREADS,
            pointers=_POINTERS,
        )

    def __call__(self, v: Tensor, mask: Mask, stream: int) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """V in bfloat16, and the tensors that `LATE_POINTERS` name."""
        scales = None if mask.scales is None else scales_by_row(mask.scales[2], mask, v.shape[1], of_keys=True)
        wide = v.new_empty(self._shape)
        progress = v.new_empty(1 + self._late, dtype=torch.int32) if self._late else None
        self._launch(stream, addresses(v, wide, scales, progress))
        return wide, (v, wide, scales, progress)
