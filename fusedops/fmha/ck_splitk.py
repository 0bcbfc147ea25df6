"""xFormers' names for AMD's decoding kernel. They import, and are never available."""

from ._split_ops import SPLITS, SplitOp


class FwOp(SplitOp, backend="ck_splitk"):
    NAME = "ck_splitKF"


FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = map(FwOp.get_operator, SPLITS)
