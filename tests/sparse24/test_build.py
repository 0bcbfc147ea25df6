"""Every kernel compiles cleanly, and the choice of tile is sound. NVRTC needs no GPU."""

import re

import pytest
import torch

from fusedops._runtime import compiler
from fusedops.sparse24._backends import hopper, packing, tiles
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
    *(hopper.product_variant(FP16, tile, True, True, True) for tile in tiles.SPARSE),
    *(hopper.product_variant(BF16, tile, False, False, True) for tile in tiles.SPARSE if tile.box_columns == 64),
    hopper.product_variant(BF16, tiles.MASKED, False, False, False),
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
