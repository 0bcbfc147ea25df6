"""FP8 on the forward kernel.

Q and K are multiplied in FP8, and pass for 16-bit tensors of half the head size. V is first widened to
bfloat16: 8-bit `wgmma` could not read it row-major, and would round the weights to 3 bits and the sums to 14.
"""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Variant
from ..._adapters import Adapter, Inputs
from ..._mask import Mask
from ..._problem import Operand, Problem
from ..._quantized import scales_by_row
from . import trials
from .extras import addresses
from .operands import Strided

_THREADS, _AT_ONCE = 256, 4


class _Params(C.Structure):
    _fields_ = (
        ("source", Strided),
        *((name, C.c_void_p) for name in ("to", "scales")),
        ("scale_strides", C.c_int64 * 3),
        ("count", C.c_int64),
        *((name, C.c_int) for name in ("rows", "heads")),
    )


def takes(problem: Problem) -> bool:
    """Whether the kernel takes these inputs as they are. Others are dequantised first."""
    plain = problem.bias is None and not (problem.softcap or problem.alibi or problem.dropout or problem.table_width)
    sizes = problem.head_dim == problem.value_dim and problem.head_dim in (64, 128, 256)
    by_head = problem.scales is None or not problem.scales[1].by_row
    return problem.dtype == torch.float8_e4m3fn and plain and sizes and by_head and problem.max_q_len > 16


def variant(value_dim: int) -> Variant:
    constants = (("ELEMENT", "bf16"), ("VALUE_DIM", value_dim), launch.params_bytes(_Params))
    return Variant("fmha/widen.cu", "fusedops_fmha_widen", constants)


class WidenValues(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.dtype != torch.float8_e4m3fn:
            return
        q, k, v = (Operand(tuple(stride // 2 for stride in operand.strides)) for operand in problem.operands)
        self._in_kernel = trials.current.widens
        operands = (q, k, v if self._in_kernel else Operand.contiguous(problem.shapes[2]))
        self.inner = problem._replace(
            dtype=torch.bfloat16, head_dim=problem.head_dim // 2, operands=operands, fp8_pairs=True
        )
        if self._in_kernel:
            return
        count = problem.batch * problem.kv_len * problem.kv_heads
        strides = (0, 0, 0) if problem.scales is None else problem.scales[2].row_strides(problem, problem.kv_len)
        self._launch = launch.Launch(
            launch.load(variant(problem.value_dim), problem.device.ordinal),
            _Params(Strided.of(v.strides), None, None, strides, count, problem.kv_len, problem.kv_heads),
            blocks=ceil_div(count * problem.value_dim // 8, _THREADS * _AT_ONCE),
            threads=_THREADS,
            pointers=("source.data", "to", "scales"),
        )

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        scales = None if mask.scales is None else scales_by_row(mask.scales[2], mask, v.shape[1], of_keys=True)
        if self._in_kernel:
            if mask.scales is not None and scales is not None:
                mask = mask._replace(scales=(*mask.scales[:2], scales))
            return q, k, v.view(torch.bfloat16), mask
        wide = v.new_empty(v.shape, dtype=torch.bfloat16)
        self._launch(launch.current_stream(self.problem.device.ordinal), addresses(v, wide, scales))
        return q, k, wide, mask
