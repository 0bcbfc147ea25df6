"""Shapes and options that reach each variant of our Hopper kernels."""

import pytest

from fusedops._attention.backends.hopper.backward import passes as backward_passes
from fusedops._attention.backends.hopper.backward import tiles as backward_tiles
from fusedops._attention.backends.hopper.backward.splits import UNSPLIT
from fusedops._attention.backends.hopper.forward import plan as forward
from fusedops._attention.backends.hopper.forward import tiles as forward_tiles
from fusedops._attention.backends.hopper.modifiers import STORED, Flags
from fusedops.fmha import attn_bias as masks
from fusedops.sparse24._backends import packing
from fusedops.sparse24._backends.hopper import fp8, narrow, parts, tiles
from fusedops.sparse24._backends.hopper.product import ACTIVATE, DIFFERENTIATE, KEEP, PARTIAL, Form
from fusedops.sparse24._format import ALGORITHMS
from tests.support.attention import BF16, FP16, FP32
from tests.support.masks import BANDS

SPLIT_BY_CHOICE = [
    pytest.param((1, 2500, 32, 128), 8, masks.LowerTriangularFromBottomRightLocalAttentionMask(600), id="window"),
    pytest.param((3, 1800, 28, 64), 4, BANDS["causal"], id="prime group"),
    pytest.param((1, 2176, 32, 128), 8, None, id="thin wave"),
    pytest.param(
        (1, 2900, 32, 128),
        8,
        masks.BlockDiagonalMask.from_seqlens([1700, 1, 1199]).make_local_attention(700),
        id="packed window",
    ),
]


EVERYTHING = Flags(True, True, True, True, True, STORED)


def with_extras(dim, flags):
    found = [forward.variant(BF16, each) for each in forward_tiles.forward_candidates(dim, dim, flags, causal=True)]
    passes = dict.fromkeys(backward_tiles.possible_passes(dim, dim, flags))
    return found + [backward_passes.variant(BF16, each, UNSPLIT, False) for each in passes]


SPARSE_VARIANTS = [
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
