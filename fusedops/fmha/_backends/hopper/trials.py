"""Forms of the kernels that pass in the emulator but have not run on a GPU, so that no call uses them.

`python -m benchmarks.trials` checks and times them. One that wins becomes the rule, and one that loses goes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class Trial(NamedTuple):
    reversed_keys: bool = False
    """A causal forward with ALiBi starts at the diagonal, so that it can keep its first maximum."""
    shortcut: bool = False
    widening_warps: int = 0
    forward_shape: tuple[int, int, int, bool] | None = None
    """Its groups, keys, stages of Q and overlap."""
    decode_shape: tuple[int, int] | None = None
    merge_warps: int = 4
    no_merge: bool = False
    prefetch: bool = False
    """Decoding brings the page table and the start of its next sequence to L2."""
    by_slab: bool = False
    """Decoding copies 128 bytes of four rows at a time, which needs fewer addresses."""
    constant_page_size: bool = False
    """Decoding is compiled for each page size, and so never divides by it."""


current = Trial()


@contextlib.contextmanager
def trying(trial: Trial) -> Iterator[None]:
    """For plans made inside the block."""
    global current
    before, current = current, trial
    try:
        yield
    finally:
        current = before
