"""A sample of the Hopper kernels' tests, on the CPU. With EMULATE_HOPPER=1, `pytest -k hopper` runs all that fit."""

import pytest
import torch

from fusedops._attention.backends.hopper import schedule, tuning
from fusedops._runtime import compiler
from fusedops.fmha import attn_bias as masks
from tests.support.attention import EMULATED, FP16, check
from tests.support.checks import check_forward, check_fp8_scales, check_large_bias, check_negative_fp8_scales
from tests.support.emulator import build
from tests.support.masks import BANDS, paged
from tests.support.modifiers import check_dropout_with_everything

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("band", ["causal", "two-sided"])
@pytest.mark.parametrize("lengths, dim", [((130, 197), 64), ((270, 400), 64), ((70, 140), 160)], ids=str)
def test_each_form_of_the_backward(band, lengths, dim):
    check(EMULATED, *EMULATED.inputs(1, *lengths, 2, dim, FP16, kv_heads=1), BANDS[band])


@pytest.mark.parametrize("lengths, heads", [((130, 197), 2), ((200, 530), 2), ((700, 100), 1)], ids=str)
def test_the_deterministic_backward(deterministic, lengths, heads):
    """With so few heads, the jobs of a key tile are split over its queries or its grouped heads."""
    inputs = EMULATED.inputs(1, *lengths, heads, 64, FP16, kv_heads=1)
    d_out = torch.randn_like(inputs[0])
    first, second = (check(EMULATED, *inputs, BANDS["two-sided"], d_out=d_out) for _ in range(2))
    assert len(first) == 5 and all(map(torch.equal, first, second))


@pytest.mark.parametrize("lengths", [(70, 140), (100, 400)], ids=str)
def test_a_dense_batch(lengths):
    check(EMULATED, *EMULATED.inputs(3, *lengths, 2, 64, FP16), BANDS["bottom-right"])


@pytest.mark.parametrize("claims_first", [False, True])
def test_runs_of_jobs_from_a_counter_that_each_launch_leaves_at_zero(monkeypatch, claims_first):
    monkeypatch.setattr(tuning, "LEAST_CLAIMS", 2)
    monkeypatch.setattr(tuning, "LONG_JOB_ROWS", 1 if claims_first else 999)
    for batch in (25, 26, 27):
        check(EMULATED, *EMULATED.inputs(batch, 9, 20, 1, 64, FP16))


@pytest.mark.parametrize("longest", [20, 197, 600])
def test_a_packed_batch_of_mostly_tiny_sequences_is_claimed_in_runs(monkeypatch, longest):
    monkeypatch.setattr(tuning, "LEAST_CLAIMS", 2)
    claims, prepare = [], schedule.Jobs.prepare
    monkeypatch.setattr(
        schedule.Jobs, "prepare", lambda jobs, *x: claims.append(jobs.schedule.jobs_per_claim) or prepare(jobs, *x)
    )
    lengths = [longest, *[9] * 24, longest * 3 // 4]
    mask = masks.BlockDiagonalMask.from_seqlens(lengths)
    check(EMULATED, *EMULATED.inputs(1, sum(lengths), sum(lengths), 1, 64, FP16), mask)
    assert claims[0] > 1


def test_a_warp_lists_the_tiles_of_a_long_sequence():
    mask = masks.BlockDiagonalMask.from_seqlens([3, 5, 2], [40, 13000, 9])
    check(EMULATED, *EMULATED.inputs(1, 10, 13049, 1, 32, FP16), mask)


def test_packed_sequences():
    mask = masks.BlockDiagonalMask.from_seqlens([70, 0, 1, 200], [300, 5, 0, 64]).make_causal()
    check(EMULATED, *EMULATED.inputs(1, 271, 369, 2, 64, FP16), mask)


def test_dropout_with_everything():
    check_dropout_with_everything(EMULATED, 64, "bias", (60, 100))


@pytest.mark.parametrize("q_lengths", [[1, 1, 1], [70, 17, 3]], ids=["decoding", "prefill"])
def test_pages(q_lengths):
    mask, rows = paged(q_lengths, [333, 17, 200], 16, "cpu")
    check_forward(EMULATED, *EMULATED.inputs(1, sum(q_lengths), rows, 2, 64, FP16, kv_heads=1), mask)


def test_fp8():
    check_fp8_scales(EMULATED)
    check_negative_fp8_scales(EMULATED, 64)


@pytest.mark.parametrize("modified", [False, True])
def test_a_large_bias(modified):
    check_large_bias(EMULATED, 1e7, modified)


@pytest.mark.parametrize(
    "path, right, wrong",
    [
        ("fmha/forward/load.cuh", "ring.await_empty();", ""),
        ("fmha/forward/compute.cuh", "shared.q.await_full();", ""),
        ("fmha/forward/compute.cuh", "ping_pong.start();", ""),
    ],
)
def test_the_emulator_notices_a_broken_protocol(monkeypatch, path, right, wrong):
    assert right.encode() in compiler._sources()[path]
    broken = compiler._sources() | {path: compiler._sources()[path].replace(right.encode(), wrong.encode())}
    monkeypatch.setattr(compiler, "_sources", lambda: broken)
    monkeypatch.setattr(build, "library", build.library.__wrapped__)
    with pytest.raises(AssertionError, match=r"deadlock|arrival|out: error"):
        check(EMULATED, *EMULATED.inputs(1, 256, 700, 8, 128, FP16), backward=False)
