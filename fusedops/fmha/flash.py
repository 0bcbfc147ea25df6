"""Operator classes for the `flash2` backend, PyTorch's copy of FlashAttention-2."""

import torch

from .common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["FLASH_VERSION", "BwOp", "FwOp"]

FLASH_VERSION = getattr(torch.nn.attention, "_get_flash_version", lambda: "2")()


class FwOp(AttentionFwOpBase, backend="flash2"):
    NAME = f"fa2F@{FLASH_VERSION}-pt"
    VERSION = FLASH_VERSION


class BwOp(AttentionBwOpBase, backend="flash2"):
    NAME = f"fa2B@{FLASH_VERSION}-pt"
    VERSION = FLASH_VERSION
