"""xFormers' names for its decoding kernel. They ask for speed alone, so they leave the choice to dispatch."""

import torch

from ._split_ops import SPLITS, SplitOp


class FwOp(SplitOp, backend=""):
    NAME = "triton_splitKF"
    _PARTIAL_DTYPE = torch.float32


FwOp_Map = {splits: FwOp.get_operator(splits) for splits in sorted((*SPLITS, 48, 72, 80, 96, 112))}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = map(FwOp.get_operator, SPLITS)
