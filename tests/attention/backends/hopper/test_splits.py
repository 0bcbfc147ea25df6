"""When the backward splits a group's query heads over several jobs, and that their sums are right."""

import pytest
import torch

from fusedops._attention.backends.hopper.backward.plan import passes_for
from fusedops._attention.backends.hopper.backward.splits import INTO_PARTS, INTO_SUMS, UNSPLIT, Splits, choose_splits
from fusedops._attention.call import Call, Options
from fusedops._attention.mask import CAUSAL, FULL, Band, Mask
from fusedops._attention.plans import planning
from fusedops._runtime.device import HOPPER as CARD
from tests.support.attention import BF16, FP16, HOPPER, check, everywhere
from tests.support.masks import BANDS
from tests.support.variants import SPLIT_BY_CHOICE


@pytest.mark.parametrize(
    "batch, length, heads, kv_heads, band, head_splits",
    [
        pytest.param(4, 4096, 32, 8, CAUSAL, 1, id="a small group"),
        pytest.param(4, 8192, 32, 4, CAUSAL, 4, id="a large group"),
        pytest.param(3, 5500, 28, 4, CAUSAL, 7, id="a prime group"),
        pytest.param(32, 512, 32, 4, CAUSAL, 1, id="a large group of short sequences"),
        pytest.param(2, 8192, 32, 8, Band(1023, 0), 4, id="a window"),
        pytest.param(2, 8192, 32, 8, Band(255, 0), 1, id="a narrow window"),
        pytest.param(2, 8192, 32, 16, Band(1023, 0), 1, id="a window on pairs of heads"),
        pytest.param(4, 4096, 32, 8, Band(8191, 0), 1, id="a window that hides nothing"),
        pytest.param(16, 8192, 32, 8, Band(1023, 0), 1, id="sums beyond the bound"),
        pytest.param(1, 4608, 16, 4, FULL, 4, id="a thin last wave"),
        pytest.param(2, 4096, 32, 8, FULL, 1, id="full waves"),
        pytest.param(2, 2048, 16, 1, CAUSAL, 8, id="too few jobs"),
    ],
)
@pytest.mark.parametrize("ordered", [False, True], ids=["usual", "deterministic"])
def test_which_calls_split_their_heads(card, batch, length, heads, kv_heads, band, head_splits, ordered):
    card(CARD._replace(multiprocessors=132))
    q, k = (torch.empty(batch, length, count, 128, dtype=BF16, device="meta") for count in (heads, kv_heads))
    call = Call(q, k, k, Mask(band))
    problem = planning.kind_of(call, Options(needs_lse=True, deterministic=ordered)).problem(call)
    mode = UNSPLIT if head_splits == 1 else INTO_PARTS if ordered else INTO_SUMS
    splits = choose_splits(problem, problem, passes_for(problem)[0])
    assert (splits.head_splits, splits.mode) == (head_splits, mode)


@everywhere("dim, modifiers", [(64, {"softcap": 2.0}), (128, {}), (64, {}), (80, {}), (128, {"softcap": 2.0})])
@pytest.mark.parametrize("mode", [INTO_SUMS, INTO_PARTS], ids=["sums", "parts"])
def test_two_heads_to_a_job(target, force_splits, dim, modifiers, mode):
    force_splits(Splits(head_splits=2, mode=mode))
    check(target, *target.inputs(1, 130, 420, 4, dim, FP16, kv_heads=1), BANDS["two-sided"], **modifiers)


@pytest.mark.hopper
@pytest.mark.parametrize("shape, kv_heads, mask", SPLIT_BY_CHOICE)
@pytest.mark.large
def test_split_heads(shape, kv_heads, mask):
    batch, length, heads, dim = shape
    check(HOPPER, *HOPPER.inputs(batch, length, length, heads, dim, kv_heads=kv_heads), mask)
