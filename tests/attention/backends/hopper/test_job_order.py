"""In whatever order a kernel takes its jobs, it takes each once: see `csrc/fmha/schedule.cuh`."""

import pytest

from fusedops._attention.backends.hopper.backward import passes as backward_passes
from fusedops._attention.backends.hopper.schedule import Order
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, check, everywhere
from tests.support.masks import BANDS


@pytest.fixture
def force_order(monkeypatch):
    forget_plans()
    yield lambda order: monkeypatch.setattr(backward_passes, "_order", lambda *_: order)
    forget_plans()


@everywhere("dim, keys, run", [(64, 1300, 2), (128, 1400, 3), (128, 2300, 4), (96, 2048, 4), (40, 600, 4)])
@pytest.mark.parametrize("packed", [False, True])
def test_runs_of_tiles(target, force_order, dim, keys, run, packed):
    """A head's last run may be short, and so may the first section."""
    force_order(Order(section_tiles=20, last_section_tiles=20, run_tiles=run))
    mask = masks.BlockDiagonalMask.from_seqlens([20, 10], [keys - 30, 30]) if packed else BANDS["bottom-right"]
    check(target, *target.inputs(1, 30, keys, 6, dim, BF16, kv_heads=3), mask)


@everywhere("heads, length, dim", [(5, 260, 128), (150, 384, 112), (61, 768, 64), (45, 640, 256)])
def test_the_forward_takes_short_heads_one_by_one_but_for_the_last_wave(target, heads, length, dim):
    check(target, *target.inputs(1, length, length, heads, dim, BF16), BANDS["causal"], backward=False)
