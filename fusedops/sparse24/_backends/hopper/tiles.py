"""The tiles of the Hopper product, and which one suits a shape."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...._runtime.arithmetic import ceil_div
from ...._runtime.device import HOPPER

STEP = 64
MOST_NARROW_TOKENS = 16
_NEXT_TILE_BYTES = 32
_LEAST_SPLIT_DEPTH, _MOST_PARTS = 4096, 8


class Tile(NamedTuple):
    """`csrc/sparse24/product_config.cuh` describes the first four fields."""

    slabs: int
    columns: int
    cluster: int
    stages: int
    speed: float
    """Its rate on a full GPU, relative to the best tile's."""
    sparse: bool = True
    fp8: bool = False

    @property
    def rows(self) -> int:
        return 128 * self.slabs

    @property
    def box_columns(self) -> int:
        return 16 if self.columns % 64 else 64

    @property
    def _fixed_bytes(self) -> int:
        left = STEP + (1 + self.fp8) * STEP // 8 if self.sparse else 2 * STEP
        stage = 2 * STEP * self.columns + self.rows * left
        side = 12 if self.fp8 else 4 if self.sparse else 16
        return self.stages * (stage + 16) + side * self.columns + _NEXT_TILE_BYTES

    @property
    def boxes(self) -> int:
        """Chooses as few rounds of staging as fit, all about equally large."""
        in_all, fit = (
            self.slabs * self.columns // self.box_columns,
            (HOPPER.shared_bytes - self._fixed_bytes) // (256 * self.box_columns),
        )
        return ceil_div(in_all, ceil_div(in_all, fit))

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + 256 * self.box_columns * self.boxes

    def for_fp8(self) -> Tile:
        """Returns the tile with a stage less if the larger metadata leaves no room for a box."""
        tile = self._replace(fp8=True)
        fits = tile._fixed_bytes + 256 * tile.box_columns <= HOPPER.shared_bytes
        return tile if fits else tile._replace(stages=tile.stages - 1)

    def counts(self, rows: int, columns: int) -> tuple[int, int]:
        """Tiles of a whole cluster, down and across."""
        return ceil_div(rows, self.rows * self.cluster), ceil_div(columns, self.columns)

    def cost(self, rows: int, columns: int, multiprocessors: int) -> float:
        """The time of a product, as the number of elements that the best tile would compute in it."""
        down, across = self.counts(rows, columns)
        waves = ceil_div(down * across, multiprocessors // self.cluster)
        return waves * multiprocessors * self.rows * self.columns / self.speed

    def parts(self, rows: int, columns: int, depth: int, multiprocessors: int) -> int:
        """Into how many the depth is split, so that enough blocks read the weights. Adding them up takes 2 us."""
        if self.cluster > 1 or columns > self.columns or depth < _LEAST_SPLIT_DEPTH or rows % 8:
            return 1
        return max(min(multiprocessors // ceil_div(rows, self.rows), depth // 512, _MOST_PARTS), 1)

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
    Tile(1, 64, 1, 11, 0.4),
    Tile(1, 32, 1, 14, 0.21),
)


def _cheapest(candidates: Iterable[Tile], rows: int, columns: int, multiprocessors: int) -> Tile:
    return min(candidates, key=lambda tile: tile.cost(rows, columns, multiprocessors))


def choose(rows: int, columns: int, any_width: bool, multiprocessors: int) -> Tile:
    """Without `any_width`, the right operand or the result moves in boxes of 64 columns."""
    return _cheapest((tile for tile in SPARSE if any_width or tile.box_columns == 64), rows, columns, multiprocessors)


def choose_split(rows: int, tokens: int, depth: int, multiprocessors: int) -> Tile | None:
    """Chooses the narrowest tile that holds all the tokens, for a linear layer with too few tiles to fill the card."""
    able = (tile for tile in SPARSE if tile.slabs == 1 and tile.parts(rows, tokens, depth, multiprocessors) > 1)
    return min(able, key=lambda tile: tile.columns, default=None)


def choose_fused(rows: int, columns: int, gated: bool, multiprocessors: int) -> Tile:
    """The epilogue needs registers of its own."""
    most = 320 if gated else 384
    return _cheapest((tile for tile in SPARSE if tile.slabs * tile.columns <= most), rows, columns, multiprocessors)


def choose_fp8(rows: int, columns: int, any_width: bool, multiprocessors: int) -> Tile:
    able = (tile for tile in SPARSE if tile.slabs * tile.columns <= 384 and (any_width or tile.box_columns == 64))
    return _cheapest(able, rows, columns, multiprocessors)


class Narrow(NamedTuple):
    """A block of `csrc/sparse24/narrow.cu`."""

    row_tiles: int
    token_tiles: int
    warps: int

    @property
    def shared_bytes(self) -> int:
        return 512 * self.row_tiles * self.token_tiles * self.warps


def narrow_block(rows: int, tokens: int, multiprocessors: int) -> Narrow:
    """Every block reads all the tokens, so with more of those it takes more rows, if the card stays full."""
    row_tiles = 4 if tokens > 8 and rows >= 40 * multiprocessors else 2 if rows >= 16 * multiprocessors else 1
    return Narrow(row_tiles, ceil_div(tokens, 8), 8)


def masking_pays(rows: int, columns: int, depth: int, multiprocessors: int) -> bool:
    """Whether our masked product beats cuBLAS, which fills the GPU better, followed by a masking pass."""
    cublas, masking_as_depth = 1.04, 520
    return MASKED.cost(rows, columns, multiprocessors) < rows * columns * (cublas + masking_as_depth / depth)
