"""Every kernel compiles cleanly, and the choice of tile is sound. NVRTC needs no GPU."""

import re

import pytest
import torch

from fusedops._runtime import compiler
from fusedops.sparse24._backends import packing
from fusedops.sparse24._backends.hopper import fp8, narrow, parts, tiles
from fusedops.sparse24._backends.hopper.product import ACTIVATE, DIFFERENTIATE, KEEP, PARTIAL, Form
from fusedops.sparse24._format import ALGORITHMS

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
VARIANTS = [
    *(
        variant
        for dtype, arch, algo in ((FP16, 90, ""), (BF16, 80, "largest_abs_values_greedy"), (FP32, 89, "causal1122"))
        for variant in (
            packing.pack_variant(dtype, arch, ALGORITHMS[algo], True, True, True),
            packing.pack_variant(dtype, arch, packing.GIVEN, False, True, False),
            packing.unpack_variant(dtype, arch),
            packing.scale_variant(dtype, arch),
        )
    ),
    *(Form(FP16, tile, True, True, True).variant() for tile in tiles.SPARSE),
    *(Form(BF16, tile, bias=True).variant() for tile in tiles.SPARSE if tile.box_columns == 64),
    Form(BF16, tiles.MASKED).variant(),
    *(
        Form(BF16, tiles.choose_fused(6144, 16384, gated, 132), True, True, bias, fusion, activation, gated).variant()
        for fusion, activation, gated, bias in (
            (KEEP, "", False, True),
            (ACTIVATE, "gelu", False, True),
            (ACTIVATE, "silu", True, True),
            (DIFFERENTIATE, "gelu", False, False),
            (DIFFERENTIATE, "silu", True, False),
        )
    ),
    *(Form(BF16, tiles.choose_fp8(9999, 9999, way, 132).for_fp8(), True, way, way).variant() for way in (False, True)),
    packing.pack_variant(BF16, 80, ALGORITHMS[""], True, True, True, packing.Pointwise("gelu")),
    packing.pack_variant(FP16, 90, ALGORITHMS[""], True, True, True, packing.Pointwise("silu", factors=1)),
    packing.pack_variant(FP16, 90, packing.GIVEN, True, True, False, packing.Pointwise("silu", True, 2)),
    *(narrow.variant(BF16, tiles.narrow_block(9999, 16, 132), is_fp8) for is_fp8 in (False, True)),
    fp8.quantize_variant(FP16),
    Form(BF16, tiles.SPARSE[-2], True, True, fusion=PARTIAL).variant(),
    parts.variant(BF16),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.entry)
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
