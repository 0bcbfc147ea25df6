"""A plan that takes the kernels of its length bucket gives the very bits of one made from scratch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedops
from fusedops._attention.backends import BACKENDS
from fusedops._attention.call import BOTH_PASSES, Call, Options
from fusedops._attention.mask import Band, Mask
from fusedops._attention.plans import buckets, planning
from fusedops._runtime import launch
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from tests.support.attention import EMULATED, FP16, HOPPER

TARGETS = [pytest.param(EMULATED, marks=pytest.mark.emulated), pytest.param(HOPPER, marks=pytest.mark.hopper)]


def dense(mask=None):
    return lambda n, device: (2, n, n, mask)


def one_query(n, device):
    return 2, 1, n, None


def packed(n, device):
    return 1, n + 30, n + 30, masks.BlockDiagonalMask.from_seqlens([n, 30], device=device).make_causal()


def padded(n, device):
    return 1, 2, 2 * n, masks.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], n, [n, 7], device=device)


CASES = {
    "short": (dense(), 65, 70),
    "long": (dense(masks.LowerTriangularMask()), 285, 273),
    "one query": (one_query, 260, 271),
    "packed": (packed, 275, 286),
    "padded": (padded, 275, 286),
}


def results(target, case, n):
    """The operands lie heads first, so that all their strides change with the length."""
    torch.manual_seed(n)
    batch, q_len, kv_len, mask = case(n, target.device)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in target.inputs(batch, q_len, kv_len, 2, 64, FP16)]
    inputs = [x.requires_grad_() for x in inputs]
    with fusedops.backend("hopper"):
        out = fusedops.memory_efficient_attention(*inputs, mask)
    return out, *torch.autograd.grad(out, inputs, torch.randn_like(out))


@pytest.mark.parametrize("target", TARGETS, ids=["emulated", "hopper"])
@pytest.mark.parametrize("name", CASES)
def test_a_new_length_in_a_bucket_loads_no_kernel_and_changes_no_bit(target, name, deterministic, monkeypatch):
    case, first, second = CASES[name]
    expected = {}
    for n in (second, first):
        forget_plans()
        expected[n] = results(target, case, n)
    monkeypatch.delattr(launch, "load")
    for n in (second, first, second):
        assert all(map(torch.equal, results(target, case, n), expected[n]))


def problem_of(q_len, kv_len, band):
    q, k = (torch.empty(1, n, 2, 64, dtype=FP16, device="meta") for n in (q_len, kv_len))
    call = Call(q, k, k, Mask(band))
    return planning.kind_of(call, Options(passes=BOTH_PASSES)).problem(call)


bounds = st.none() | st.integers(0, 90)
steps = st.integers(-3, 3)


@given(st.integers(4, 90), st.integers(4, 90), steps, steps, st.builds(Band, bounds, bounds, st.booleans()))
def test_the_lengths_of_a_bucket_round_alike_and_need_the_same_adapters(q_len, kv_len, more_q, more_kv, band):
    def summary(problem):
        adapters = BACKENDS["hopper"].plan_backward.args[0]
        needed = [step(problem).inner is not None for step in adapters]
        return buckets.bucket_bounds(problem)._replace(operands=()), needed

    first = problem_of(q_len, kv_len, band)
    for second in (problem_of(q_len + more_q, kv_len + more, band) for more in (more_kv, more_q)):
        if buckets.bucket_of(first) == buckets.bucket_of(second):
            assert summary(first) == summary(second)
