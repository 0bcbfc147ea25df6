"""Tile shapes by card, dtype and head size. The sm90 rows are measured; the others only fit their cards."""

from __future__ import annotations

from typing import NamedTuple

from ...._runtime.device import Device
from ...problem import Problem


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "KEYS": self.keys, "num_warps": self.warps, "num_stages": self.stages}


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkv: Tile
    dv: Tile | None = None
    """Where the registers hold only one gradient, dV gets a launch of its own, and `dkv` makes dK."""


def _tiles(*shapes: tuple[int, int, int, int]) -> Tiles:
    return Tiles(*(Tile(*shape) for shape in shapes))


# By the bytes of an element, then the largest head size.
_HOPPER = {
    2: {
        64: _tiles((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
        128: _tiles((128, 64, 8, 3), (128, 64, 8, 3), (32, 64, 4, 3)),
        256: _tiles((128, 64, 8, 2), (128, 32, 8, 3), (32, 128, 8, 3), (32, 128, 8, 3)),
        512: _tiles((32, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 1)),
    },
    4: {
        64: _tiles((128, 64, 8, 1), (64, 64, 4, 1), (32, 64, 4, 2)),
        128: _tiles((128, 64, 8, 1), (128, 32, 8, 1), (32, 128, 8, 1), (128, 128, 8, 1)),
        256: _tiles((32, 32, 4, 1), (32, 16, 4, 1), (16, 32, 8, 1)),
        512: _tiles((16, 16, 4, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    },
}
_LARGE = {
    2: {
        64: _tiles((128, 64, 4, 3), (128, 32, 4, 3), (32, 128, 4, 3)),
        128: _tiles((128, 32, 4, 3), (64, 32, 4, 3), (32, 64, 4, 2)),
        256: _tiles((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
        512: _tiles((32, 16, 8, 2), (16, 16, 4, 2), (16, 16, 8, 2)),
    },
    4: {
        64: _tiles((32, 32, 2, 2), (32, 32, 4, 2), (32, 32, 4, 2)),
        128: _tiles((32, 32, 4, 2), (32, 16, 4, 1), (16, 32, 4, 1)),
        256: _tiles((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
    },
}
_SMALL = {
    2: {
        64: _tiles((128, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2)),
        128: _tiles((64, 32, 4, 2), (64, 32, 4, 1), (32, 64, 4, 1)),
        256: _tiles((32, 32, 4, 1), (32, 16, 4, 1), (16, 32, 8, 1)),
        512: _tiles((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
    },
    4: {
        64: _tiles((32, 32, 2, 1), (32, 16, 2, 1), (16, 32, 4, 1)),
        128: _tiles((16, 16, 2, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    },
}


def largest_rotation(device: Device) -> int:
    """The head size up to which the quantising kernel can rotate. At 256, the matrix alone takes 128 KB."""
    return 256 if device.shared_bytes > 200 << 10 else 128


def for_latent(device: Device) -> Tile:
    """A key takes 1152 bytes."""
    return Tile(32, 32, 4, 2) if device.shared_bytes >= 163 << 10 or device.kind == "cpu" else Tile(16, 16, 4, 2)


def _table(device: Device) -> dict[int, dict[int, Tiles]]:
    if device.arch == 90 or device.kind == "cpu":
        return _HOPPER
    return _LARGE if device.shared_bytes >= 163 << 10 else _SMALL


def tiles_for(problem: Problem) -> Tiles | None:
    """Returns None if no tile of this head size fits the card."""
    widest, rows = max(problem.head_dim, problem.value_dim), _table(problem.device)[problem.dtype.itemsize]
    tiles = next((tiles for bound, tiles in rows.items() if widest <= bound), None)
    if tiles is not None and (problem.bias or problem.functions):  # each stage would hold a tile of what is loaded too
        return Tiles(*(tile._replace(stages=max(tile.stages - 1, 1)) for tile in tiles if tile is not None))
    return tiles
