"""The long backward, beyond 256 keys, with softcap, ALiBi or dropout alone."""

import pytest
import torch

from fusedops.fmha import attn_bias as masks
from tests.support.attention import FP16, check, everywhere
from tests.support.masks import BANDS
from tests.support.modifiers import check_dropout

SIZES = [(64,), (128,), (40,), (80,), (96,), (56,)]
LENGTHS = (200, 400)
every_band = pytest.mark.parametrize("band", ["full", "bottom-right", "two-sided"])


@everywhere("dim", SIZES)
@every_band
def test_softcap(target, dim, band):
    check(target, *target.inputs(1, *LENGTHS, 2, dim, FP16, kv_heads=1), BANDS[band], softcap=1.5)


@everywhere("dim", SIZES)
@pytest.mark.parametrize("band", ["full", "bottom-right"])
def test_steep_alibi(target, dim, band):
    """A negative slope makes the LSE large, and under the band the first rows have no keys."""
    slopes = torch.tensor([0.7, -0.4], device=target.device)
    check(target, *target.inputs(1, 340, 270, 2, dim, FP16, kv_heads=1), BANDS[band], alibi_slopes=slopes)


@everywhere("dim", SIZES)
@every_band
def test_dropout(target, dim, band):
    check_dropout(target, dim, LENGTHS, BANDS[band])


def check_packed(target, dim, modifier):
    """Sequences end within each group's keys."""
    mask = masks.BlockDiagonalMask.from_seqlens([70, 30, 130, 5], [420, 30, 150, 200]).make_causal_from_bottomright()
    if modifier == "dropout":
        check_dropout(target, dim, (235, 800), mask)
        return
    options = {"softcap": 1.5, "alibi_slopes": torch.tensor([0.7, -0.04], device=target.device)}
    check(target, *target.inputs(1, 235, 800, 2, dim, FP16, kv_heads=1), mask, **{modifier: options[modifier]})


ALONE = [(dim, modifier) for dim in (64, 128) for modifier in ("alibi_slopes", "softcap", "dropout")]


@everywhere("dim, modifier", ALONE)
def test_packed_sequences(target, dim, modifier):
    check_packed(target, dim, modifier)


@everywhere("dim, modifier", ALONE, emulated=0)
def test_deterministic_mode(target, deterministic, dim, modifier):
    check_packed(target, dim, modifier)
