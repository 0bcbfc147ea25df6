"""Head sizes above 256, and the backward passes that cut a call into blocks or split its keys."""

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import tuning
from fusedops._attention.backends.hopper.backward import in_blocks, in_halves, plan
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, check
from tests.support.flex import ON_GPU, on_own_kernels
from tests.support.masks import BANDS

SCALE = 5 if ON_GPU else 1


@pytest.fixture
def tuned(monkeypatch):
    def tune(**values):
        for name, value in values.items():
            monkeypatch.setattr(tuning, name, value)
        forget_plans()

    yield tune
    forget_plans()


def results_of(monkeypatch, module, name):
    found, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: found.append(function(*arguments)) or found[-1])
    return found


@on_own_kernels
@pytest.mark.parametrize(
    "dim, value_dim, dtype, band",
    [(512, 512, BF16, "causal"), (328, 264, FP16, None), *[(128, 512, BF16, None), (512, 64, FP16, "causal")] * ON_GPU],
    ids=str,
)
def test_sizes(target, dim, value_dim, dtype, band):
    inputs = target.inputs(1 + ON_GPU, 137 * SCALE, 150 * SCALE, 1 + ON_GPU, dim, dtype, value_dim=value_dim)
    check(target, *inputs, BANDS.get(band), lse_gradient=band is None)


@on_own_kernels
@pytest.mark.parametrize("by_query_head", [False, True])
def test_grouped_heads_a_window_sinks_and_values_that_are_the_keys(monkeypatch, tuned, target, by_query_head):
    monkeypatch.setattr(in_halves, "_by_query_head", lambda _: by_query_head)
    tuned(MOST_WORKSPACE_BYTES=1 << 18 + 4 * ON_GPU)
    q, k, _ = target.inputs(1, 140 * SCALE, 140 * SCALE, 4, 512, kv_heads=2)
    sinks = torch.randn(4, device=target.device, requires_grad=True)
    check(target, q, k, k, masks.LowerTriangularFromBottomRightLocalAttentionMask(50 * SCALE), sinks=sinks)


@on_own_kernels
def test_packed_documents(target):
    mask = masks.BlockDiagonalMask.from_seqlens([130 * SCALE, 1, 19 * SCALE]).make_causal()
    check(target, *target.inputs(1, 149 * SCALE + 1, 149 * SCALE + 1, 2, 512, kv_heads=1), mask)


@on_own_kernels
def test_what_it_declines(target):
    q, k, v = target.inputs(1, 64, 64, 1, 512)
    with fusedops.backend("hopper"):
        assert "no modifier but sinks above head size 256" in str(fusedops.explain(q, k, v, softcap=30.0))


@on_own_kernels
@pytest.mark.parametrize("dim, mask", [(192, masks.LowerTriangularFromBottomRightMask()), (264, None)])
def test_a_long_call_in_blocks(monkeypatch, tuned, target, dim, mask):
    tuned(MOST_BLOCK_SCORES=128 * 128 * SCALE**2)
    monkeypatch.setattr(in_blocks, "suit", in_blocks.are_possible)
    plans = results_of(monkeypatch, in_blocks, "plan")
    sinks = torch.randn(1, device=target.device, requires_grad=True)
    check(target, *target.inputs(1, 150 * SCALE, 200 * SCALE, 1, dim), mask, sinks=sinks, lse_gradient=True)
    assert len(plans) == 1


@on_own_kernels
@pytest.mark.parametrize("form", ["stored", "wide", "packed"])
def test_few_queries_on_many_keys(monkeypatch, tuned, target, form):
    tuned(ADDING_ROWS=0, CONVERTING_ROWS=0, SUMMING_ROWS=0, STORED_MARGIN_OVER_8_PRODUCTS=9 * (form == "stored"))
    splits = results_of(monkeypatch, plan, "choose_splits")
    keys = 700 * SCALE
    mask = masks.BlockDiagonalMask.from_seqlens([9, 7], [keys - 30, 30]) if form == "packed" else None
    check(target, *target.inputs(1, 16, keys, 1, 192), mask)
    assert splits[0].key_splits > 1
