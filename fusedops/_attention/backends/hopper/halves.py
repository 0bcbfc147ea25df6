"""Above 256 columns, no warpgroup has the registers for a result. So each of two launches makes half of it."""

from __future__ import annotations

from typing import NamedTuple

from ...._runtime.arithmetic import round_up
from ...problem import Problem

MOST_COLUMNS = 256


class Halves(NamedTuple):
    columns: int
    byte_offsets: tuple[int, ...]

    @classmethod
    def of(cls, dim: int) -> Halves:
        """Both start on a boundary of 16 bytes and have the same size, so they may overlap."""
        if dim <= MOST_COLUMNS:
            return cls(dim, (0,))
        columns = round_up(dim // 2, 8)
        return cls(columns, (0, 2 * (dim - columns)))


def are_needed(problem: Problem) -> bool:
    return max(problem.head_dim, problem.value_dim) > MOST_COLUMNS
