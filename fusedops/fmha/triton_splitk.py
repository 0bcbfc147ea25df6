"""xFormers' names for its decoding kernel. They ask for speed alone, so they leave the choice to dispatch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._attention.call import Call, Quantization
from ._split_ops import SPLITS, SplitOp
from .common import Inputs


@dataclass
class InputsFp8(Inputs):
    """`key` and `value` are FP8 bytes viewed as int32. Each row has an int32 of a float16 scale and shift."""

    k_fp8_scale_shift: Tensor | None = None
    v_fp8_scale_shift: Tensor | None = None

    def _lowered(self) -> Call:
        call = super()._lowered()
        of_k, of_v = self.k_fp8_scale_shift, self.v_fp8_scale_shift
        if (of_k is None) != (of_v is None) or (of_k is not None and call.k.dtype != torch.int32):
            raise ValueError("k_fp8_scale_shift and v_fp8_scale_shift go together, with an int32 key and value")
        if of_k is not None and of_v is not None:
            call = call._replace(quantization=Quantization(None, of_k[..., None], of_v[..., None]))
        return call


class FwOp(SplitOp, backend=""):
    NAME = "triton_splitKF"
    _PARTIAL_DTYPE = torch.float32


FwOp_Map = {splits: FwOp.get_operator(splits) for splits in sorted((*SPLITS, 48, 72, 80, 96, 112))}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = map(FwOp.get_operator, SPLITS)
