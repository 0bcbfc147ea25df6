"""xFormers' names for AMD's Composable Kernel. They select the `ck` backend."""

from .common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase, backend="ck"):
    NAME = "ckF"


class BwOp(AttentionBwOpBase, backend="ck"):
    NAME = "ckB"
