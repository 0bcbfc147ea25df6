"""Beyond 256 keys, a single modifier has backward tiles of its own at each head size."""

import pytest

from .harness import FP16, check
from .test_conformance import BANDS
from .test_extras import check_dropout
from .test_hopper_forms import everywhere

SIZES = [(64,), (128,), (40,), (96,), (56,)]
LENGTHS = (200, 400)
every_band = pytest.mark.parametrize("band", ["full", "bottom-right", "two-sided"])


@everywhere("dim", SIZES)
@every_band
def test_softcap(target, dim, band):
    check(target, *target.inputs(1, *LENGTHS, 2, dim, FP16, kv_heads=1), BANDS[band], softcap=1.5)


@everywhere("dim", SIZES)
@every_band
def test_dropout(target, dim, band):
    check_dropout(target, dim, LENGTHS, BANDS[band])
