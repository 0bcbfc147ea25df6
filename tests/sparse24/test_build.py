"""Every kernel compiles cleanly, and the choice of tile is sound. NVRTC needs no GPU."""

import re

import pytest

from fusedops._runtime import compiler
from fusedops.sparse24._backends.hopper import tiles
from tests.support.variants import SPARSE_VARIANTS


@pytest.mark.parametrize("variant", SPARSE_VARIANTS, ids=lambda variant: variant.entry)
def test_no_spill_and_no_serialised_wgmma(nvrtc, variant):
    cubin, report = compiler.compile_variant(variant)
    assert cubin.startswith(b"\x7fELF")
    assert not re.findall(r"[1-9]\d* bytes (?:spill|stack)|C75\d\d|warning", report), variant
    assert dict(variant.constants).get("SHARED_BYTES", 0) <= (227 if variant.arch == 90 else 99) << 10


@pytest.mark.parametrize("rows", [1, 130, 4096, 50_000])
@pytest.mark.parametrize("columns", [1, 100, 1024, 50_000])
def test_only_whole_boxes_where_the_layout_needs_them(rows, columns):
    tile = tiles.choose(rows, columns, False, 132)
    assert tile.box_columns == 64
    assert 1 <= tile.band(rows, columns, 4096) <= tile.counts(rows, columns)[0]


@pytest.mark.parametrize(
    "rows, tokens, depth, parts", [(4096, 64, 14336, 4), (1024, 20, 4096, 8), (28672, 64, 8192, 1), (4096, 65, 4096, 1)]
)
def test_the_depth_is_split_only_where_the_card_would_idle(rows, tokens, depth, parts):
    tile = tiles.choose_split(rows, tokens, depth, 132)
    assert (tile.parts(rows, tokens, depth, 132) if tile else 1) == parts


@pytest.mark.parametrize("tile", tiles.SPARSE, ids=str)
def test_every_tile_fits_with_fp8(tile):
    assert tile.for_fp8().boxes >= 1 and tile.for_fp8().shared_bytes <= 227 << 10
