"""The tiles of the Hopper product, and which one suits a shape."""

from __future__ import annotations

from typing import NamedTuple

from ..._runtime.arithmetic import ceil_div
from ..._runtime.device import HOPPER

STEP = 64


class Tile(NamedTuple):
    """`csrc/sparse24/product_config.cuh` describes the first four fields."""

    slabs: int
    columns: int
    cluster: int
    stages: int
    speed: float
    """Its rate on a full GPU, relative to the best tile's."""
    sparse: bool = True

    @property
    def rows(self) -> int:
        return 128 * self.slabs

    @property
    def box_columns(self) -> int:
        return 16 if self.columns % 64 else 64

    @property
    def _fixed_bytes(self) -> int:
        stage = 2 * STEP * self.columns + self.rows * (STEP * 9 // 8 if self.sparse else 2 * STEP)
        return self.stages * (stage + 16) + (4 if self.sparse else 16) * self.columns

    @property
    def boxes(self) -> int:
        """As few rounds of staging as fit, all about equally large."""
        in_all, fit = (
            self.slabs * self.columns // self.box_columns,
            (HOPPER.shared_bytes - self._fixed_bytes) // (256 * self.box_columns),
        )
        return ceil_div(in_all, ceil_div(in_all, fit))

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + 256 * self.box_columns * self.boxes

    def counts(self, rows: int, columns: int) -> tuple[int, int]:
        """Tiles of a whole cluster, down and across."""
        return ceil_div(rows, self.rows * self.cluster), ceil_div(columns, self.columns)

    def cost(self, rows: int, columns: int, multiprocessors: int) -> float:
        """The time of a product, as the number of elements that the best tile would compute in it."""
        down, across = self.counts(rows, columns)
        waves = ceil_div(down * across, multiprocessors // self.cluster)
        return waves * multiprocessors * self.rows * self.columns / self.speed

    def band(self, rows: int, columns: int, depth: int) -> int:
        """All rows at once if the left operand stays in L2; otherwise a wave of tiles is about square."""
        down, _ = self.counts(rows, columns)
        if rows * depth <= 16 << 20:
            return down
        return ceil_div(down, ceil_div(down, (3072 if self.sparse else 2048) // (self.rows * self.cluster)))


MASKED = Tile(1, 256, 2, 3, 1.0, sparse=False)
SPARSE = (
    Tile(2, 192, 2, 4, 1.0),
    Tile(2, 208, 2, 4, 1.0),
    Tile(2, 160, 2, 4, 0.97),
    Tile(1, 256, 2, 5, 0.95),
    Tile(2, 128, 2, 4, 0.93),
    Tile(1, 128, 2, 6, 0.7),
    Tile(2, 64, 1, 6, 0.6),
    Tile(1, 64, 1, 8, 0.4),
)


def choose(rows: int, columns: int, any_width: bool, multiprocessors: int) -> Tile:
    """Without `any_width`, the right operand or the result moves in boxes of 64 columns."""
    able = (tile for tile in SPARSE if any_width or tile.box_columns == 64)
    return min(able, key=lambda tile: tile.cost(rows, columns, multiprocessors))


def masking_pays(rows: int, columns: int, depth: int, multiprocessors: int) -> bool:
    """Whether our masked product beats cuBLAS, which fills the GPU better, followed by a masking pass."""
    cublas, masking_as_depth = 1.04, 520
    return MASKED.cost(rows, columns, multiprocessors) < rows * columns * (cublas + masking_as_depth / depth)
