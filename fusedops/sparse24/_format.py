"""The packed form in memory, which every backend reads and writes. It may change between releases.

A matrix is padded with zeros to squares of 128 x 128 and cut into panels of 128 rows and 64 columns.
Each panel is contiguous and laid out as `wgmma.sp` reads it, so that one bulk copy fetches it:

- values, `[128, 32]`: a row's kept values in column order, in four chunks of eight. Chunk `c` of row
  `r` lies in place `c ^ (r // 2 % 4)`. A group of four that keeps fewer than two is filled with zeros.
- metadata, 1024 bytes: a nibble for each group, with the first position in its low two bits and the
  second above it. The byte for row `16a + 8b + g` and columns `16c + 8d` onwards is
  `128a + 16g + 4c + 2b + d`.

The mask has 8 bytes for each block of 8 x 8: the 16 bits of its top-left, top-right, bottom-left and
bottom-right tiles, with bit `4 * row + column` set where an element is kept.

An FP8 matrix has the same metadata. Its values are plain rows of e4m3 codes, padded to a multiple of 16.

A fused MLP keeps the values before its activation in strips: see `csrc/sparse24/fusion.cuh`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.arithmetic import ceil_div

SQUARE = 128
FP8 = torch.float8_e4m3fn
LARGEST_CODE = 448
MOST_UNROUNDED_TOKENS = 16
"""An FP8 layer rounds its input to FP8 too if it has more rows than these."""
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Algorithm(NamedTuple):
    rule: str
    """"greedy", "causal" or "rows"."""
    magnitude: bool

    @property
    def both_ways(self) -> bool:
        """Whether the transpose is 2:4 too."""
        return self.rule != "rows"


ALGORITHMS = {
    "": Algorithm("greedy", False),
    "largest_values_greedy": Algorithm("greedy", False),
    "largest_abs_values_greedy": Algorithm("greedy", True),
    "causal1122": Algorithm("causal", False),
    "largest_notranspose": Algorithm("rows", False),
    "largest_abs_notranspose": Algorithm("rows", True),
}


def values_shape(rows: int, columns: int) -> tuple[int, ...]:
    return ceil_div(rows, SQUARE), 2 * ceil_div(columns, SQUARE), SQUARE, 32


def meta_shape(rows: int, columns: int) -> tuple[int, ...]:
    return ceil_div(rows, SQUARE), 2 * ceil_div(columns, SQUARE), 1024


def masks_shape(rows: int, columns: int) -> tuple[int, ...]:
    return 16 * ceil_div(rows, SQUARE), 16 * ceil_div(columns, SQUARE), 8


def codes_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows, 16 * ceil_div(columns, 32)


def strips_shape(tokens: int, hidden: int) -> tuple[int, ...]:
    return ceil_div(hidden, 16), ceil_div(tokens, 16), 256


ABSENT = (0,)
"""The shape of a field that was not asked for, or of a form that is not 2:4."""


def form_layouts(
    x: Tensor, straight: bool, transpose: bool, with_meta: bool
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The values and metadata of `x`, then those of its transpose."""
    layouts = []
    for wanted, shape in ((straight, x.shape), (transpose, x.shape[::-1])):
        layouts.append((values_shape(*shape) if wanted else ABSENT, x.dtype))
        layouts.append((meta_shape(*shape) if wanted and with_meta else ABSENT, torch.uint8))
    return layouts
