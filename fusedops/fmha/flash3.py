"""xFormers' names for its Hopper kernels. They select the `hopper` backend."""

from .common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["FLASH_VERSION", "BwOp", "FwOp", "FwOp_KVSplit"]

FLASH_VERSION = "fusedops"


class FwOp(AttentionFwOpBase, backend="hopper"):
    NAME = f"fa3F@{FLASH_VERSION}"
    VERSION = FLASH_VERSION


class BwOp(AttentionBwOpBase, backend="hopper"):
    NAME = f"fa3B@{FLASH_VERSION}"
    VERSION = FLASH_VERSION


class FwOp_KVSplit(FwOp, backend=""):
    """Asks for decoding speed, so it leaves the choice to dispatch."""

    NAME = f"fa3F_splitKV@{FLASH_VERSION}"
