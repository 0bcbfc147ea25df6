"""Rounding of sizes."""

from __future__ import annotations


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two(a: int) -> int:
    """The least that is no smaller than `a`."""
    return 1 << max(a - 1, 0).bit_length()
