"""What the tiles of both passes are reckoned with."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Constants

T = TypeVar("T")

BOOKKEEPING_BYTES = 1280
"""Barriers and the job queue."""


def row_bytes(dim: int, slab: int) -> int:
    return 2 * ceil_div(dim, slab) * slab


def registers(groups: int, least_for_producer: int = 32) -> Constants:
    """The math groups take what the producer group gives up, which must add up to what the launch got."""
    total = min(512 // (groups + 1) // 8 * 8, 248) * (groups + 1)
    math = min((total - least_for_producer) // groups // 8 * 8, 240)
    return ("PRODUCER_REGISTERS", min(total - groups * math, 56)), ("MATH_REGISTERS", math)


def named_constants(tiles: NamedTuple) -> Constants:
    fields = tiles._asdict()
    return fields.pop("flags").constants() + tuple((name.upper(), value) for name, value in fields.items())


def for_size(table: dict[int, T], widest: int) -> T:
    """The tables go by the larger of the two head sizes."""
    return next(row for bound, row in table.items() if widest <= bound)


def slab_for(head_dim: int, value_dim: int) -> int:
    """Narrow slabs waste less shared memory on sizes such as 80; wide ones make longer requests to L2."""
    return 32 if ceil_div(head_dim, 32) % 2 or ceil_div(value_dim, 32) % 2 else 64
