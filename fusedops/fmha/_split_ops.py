"""The base of xFormers' split-key operator classes."""

from __future__ import annotations

import functools
from typing import ClassVar

from .common import AttentionFwOpBase

SPLITS = (1, 2, 4, 8, 16, 32, 64, 128)


class SplitOp(AttentionFwOpBase):
    SPLIT_K: ClassVar[int | None] = None
    NUM_GROUPS: ClassVar[int] = 1

    @classmethod
    def get_operator(
        cls,
        splitk: int,
        *,
        block_m: int | None = None,
        block_n: int | None = None,
        num_warps: int | None = None,
        num_stages: int | None = None,
        split_k_early_exit: bool | None = None,
    ) -> type[SplitOp]:
        """The arguments only tune xFormers' speed, and change nothing here."""
        return _with_splits(cls, splitk)  # type: ignore[arg-type]


@functools.cache
def _with_splits(base: type[SplitOp], splits: int) -> type[SplitOp]:
    return type(f"FwOp_S{splits}", (base,), {"SPLIT_K": splits, "NAME": f"{base.NAME.removesuffix('F')}{splits}"})
