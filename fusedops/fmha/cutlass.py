"""Operator classes for the `cutlass` backend."""

from .common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase, backend="cutlass"):
    NAME = "cutlassF-pt"


class BwOp(AttentionBwOpBase, backend="cutlass"):
    NAME = "cutlassB-pt"
