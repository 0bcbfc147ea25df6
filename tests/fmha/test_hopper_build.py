"""The tile table compiles cleanly. NVRTC needs no GPU."""

import re

import pytest

from fusedops._runtime import compiler
from fusedops._runtime.selection import KernelUnavailable
from fusedops.fmha._backends.hopper.variants import variants

from .harness import BF16, FP16

# The largest size of each row of the table and each slab width, and some that end inside a slab.
SIZES = [(dim, dim) for dim in (8, 32, 40, 64, 80, 96, 120, 128, 160, 192, 224, 256)] + [
    (192, 128),
    (64, 128),
    (256, 24),
    (40, 256),
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_no_spill_and_no_serialised_wgmma(sizes):
    try:
        compiler.nvrtc_version()
    except KernelUnavailable as error:
        pytest.skip(str(error))
    faults = {}
    for variant in variants(FP16 if SIZES.index(sizes) % 2 else BF16, *sizes):
        cubin, report = compiler.compile_variant(variant)
        assert cubin.startswith(b"\x7fELF")
        if found := re.findall(r"[1-9]\d* bytes (?:spill|stack)|C75\d\d|warning", report):
            faults[str(variant)] = found
    assert not faults


def test_every_head_size_fits_in_shared_memory():
    for head_dim in range(8, 257, 8):
        for value_dim in range(8, 257, 8):
            assert all(
                dict(each.constants).get("SHARED_BYTES", 0) <= 227 << 10 for each in variants(BF16, head_dim, value_dim)
            )
