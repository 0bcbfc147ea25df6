"""The `torch` backend's tiles, and its path for accelerators, on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import memory_efficient_attention
from fusedops._attention.backends import pytorch
from fusedops._attention.backends.pytorch import dense, gathered, tiled
from fusedops._attention.call import BOTH_PASSES, Options, Saved
from fusedops._attention.plans import planning
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from fusedops.fmha._lowering import lower
from tests.support.attention import FP32, Target, check
from tests.support.checks import check_cache_with_nan, check_dropout_pattern, check_mask_case
from tests.support.masks import BANDS, MASK_CASES, cache_masks

CPU = Target("torch", "cpu")


@pytest.fixture(autouse=True)
def small_tiles_as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(tiled, "scores_per_tile", lambda device: 1 << 12)
    monkeypatch.setattr(dense, "_fused_causal", lambda *_: None)
    monkeypatch.setattr(pytorch, "looped", gathered)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("case", MASK_CASES, ids=lambda case: case["name"])
def test_mask_cases(case):
    check_mask_case(CPU, case)


@pytest.mark.parametrize("kind", cache_masks([1] * 4, 128, "cpu"))
@pytest.mark.parametrize("q_lengths", [[1, 0, 1, 1], [130, 100, 3, 20]], ids=str)
def test_caches(kind, q_lengths):
    check_cache_with_nan(CPU, kind, q_lengths, 128)


@pytest.mark.parametrize("band", BANDS)
def test_bands_and_lse_gradient(band):
    check(CPU, *CPU.inputs(1, 210, 170, 2, 8, FP32), BANDS[band], lse_gradient=True)


@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_dropout(kind):
    check_dropout_pattern(CPU, kind)


def test_nan_stays_in_its_sequence():
    q, mask = CPU.randn(1, 30, 1, 8, dtype=FP32), masks.BlockDiagonalMask.from_seqlens([7, 20, 3])
    q[0, 0] = torch.nan
    out = memory_efficient_attention(q.requires_grad_(), q, q, mask)
    assert out[0, 7:].isfinite().all() and torch.autograd.grad(out.sum(), q)[0][0, 7:].isfinite().all()


class Watch(TorchDispatchMode):
    largest = products = syncs = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.products += function is torch.ops.aten.bmm.default
        self.syncs += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def watch(mask, length=1024):
    q = CPU.randn(1, length, 1, 8, dtype=FP32)
    call = lower(q, q, q, mask)
    plan = planning.plan_for(call, Options(p=0.1, passes=BOTH_PASSES))
    with Watch() as seen:
        out, lse, state, _ = plan.forward.run(call)
        seen.forward_syncs = seen.syncs
        plan.backward(Saved(call, out, lse, q, None, state))
    return seen


def test_memory_is_linear_and_hidden_tiles_are_skipped():
    full, causal, window = map(
        watch, (None, masks.LowerTriangularMask(), masks.LocalAttentionFromBottomRightMask(64, 0))
    )
    assert full.largest == 1024 * 8
    assert causal.products < 0.55 * full.products and window.products < 0.13 * full.products


def test_packed_lengths_are_never_read_back():
    seen = watch(masks.BlockDiagonalMask.from_seqlens([24, 1000] + [0] * 30))
    assert seen.forward_syncs == 0 and seen.largest <= 1024 * 64


def test_bfloat16_gradients_over_many_queries_are_summed_in_32_bits():
    q, (k, v) = torch.randn(1, 32768, 1, 32).bfloat16(), torch.randn(2, 1, 64, 1, 32).bfloat16()
    d_out = (torch.randn(q.shape) + 1).bfloat16()
    grads = []
    for dtype in (torch.bfloat16, torch.float64):
        keys = [x.to(dtype).requires_grad_() for x in (k, v)]
        out = memory_efficient_attention(q.to(dtype), *keys)
        grads.append(torch.autograd.grad(out, keys, d_out.to(dtype)))
    for got, exact in zip(*grads, strict=True):
        assert (got - exact).norm() < 0.004 * exact.norm()
