"""xFormers' names for its Blackwell kernels. They import, and are never available."""

from .common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase, backend="cutlass_blackwell"):
    NAME = "cutlassF-blackwell"


class BwOp(AttentionBwOpBase, backend="cutlass_blackwell"):
    NAME = "cutlassB-blackwell"
