"""Real values, for a kernel that takes no quantised ones."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..problem import Problem
from ..quantized import decoded, scales_by_row, times_scale
from .base import Adapter


class Dequantize(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.is_quantized:
            real = problem._replace(dtype=problem.out_dtype, scales=None, cache_groups=0)
            self.inner = real.with_contiguous_operands()

    def _real(self, call: Call, name: str) -> Tensor:
        x = getattr(call, name)
        scale = None if call.quantization is None else getattr(call.quantization, name)
        if x.dtype == torch.int32:
            x = decoded(x, scale, self.problem.head_dim)
        elif scale is not None:
            x = times_scale(x.float(), scales_by_row(scale, call.mask, x.shape[1], of_keys=name != "q"))
        return x.to(self.problem.out_dtype, copy=True, memory_format=torch.contiguous_format)

    def inputs(self, call: Call) -> Call:
        return Call(self._real(call, "q"), self._real(call, "k"), self._real(call, "v"), call.mask, call.modifiers)
