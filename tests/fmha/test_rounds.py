"""A backward pass that takes its heads in rounds: to store dS above head size 128, or to bound the sums of dQ."""

import pytest
import torch

import fusedops
from fusedops._attention import planning
from fusedops._attention.backends.hopper import backward, rounds
from fusedops._attention.backends.hopper.backward_pass import INTO_PARTS, INTO_SUMS, Sharing
from fusedops._attention.call import Call, Options
from fusedops._attention.mask import CAUSAL, NO_MASK, Mask
from fusedops._runtime.device import HOPPER

from ..flex import harness as flex
from ..flex.harness import ON_GPU
from .harness import FP16, check
from .test_conformance import BANDS
from .test_hopper_forms import everywhere


@pytest.fixture
def in_rounds_of(monkeypatch):
    """0 means no rounds, so wide passes compute their scores again."""

    def force(units):
        def forced(problem):
            return rounds.Rounds.single(problem)._replace(units=units) if units else None

        monkeypatch.setattr(rounds, "for_sums", forced)
        monkeypatch.setattr(rounds, "for_stored_scores", lambda each: forced(each) if each.head_dim > 128 else None)
        planning.PLANS.clear()

    yield force
    planning.PLANS.clear()


@everywhere(
    "dim, value_dim, units", [(256, 256, 4), (192, 192, 4), (192, 128, 1), (136, 200, 5), (256, 256, 0), (192, 128, 0)]
)
@pytest.mark.parametrize(
    "band, lengths", [("window", (150, 140)), *[("full", (70, 150)), ("bottom-right", (900, 470))] * ON_GPU]
)
def test_rounds_cross_batch_entries_and_the_last_is_short(target, in_rounds_of, dim, value_dim, units, band, lengths):
    in_rounds_of(units)
    q, k, v = target.inputs(2, *lengths, 6 if ON_GPU else 3, dim, FP16, kv_heads=3)
    check(target, q, k, target.randn(*v.shape[:3], value_dim, dtype=FP16), BANDS[band])


@everywhere("dim, packed", [(64, False), (128, False), (64, True), (128, True), (72, False)])
@pytest.mark.parametrize("ordered", [False, True] if ON_GPU else [False])
def test_the_sums_of_dq_are_used_again(target, in_rounds_of, request, dim, packed, ordered):
    in_rounds_of(2)
    if ordered:
        request.getfixturevalue("deterministic")
    mask = (
        fusedops.fmha.BlockDiagonalMask.from_seqlens([700, 1, 299]).make_causal() if packed else BANDS["bottom-right"]
    )
    sizes = (1, 1000, 1000, 10) if packed else (3, 1001, 900, 6) if ON_GPU else (3, 70, 270, 1)
    check(target, *target.inputs(*sizes, dim, FP16, kv_heads=max(sizes[3] // 2, 1)), mask)


@pytest.mark.parametrize("target", [pytest.param(flex.HOPPER, marks=pytest.mark.hopper)])
def test_a_tile_mask_for_each_head(target, in_rounds_of):
    in_rounds_of(3)
    shape = flex.Shape(2, 4, 700, 700, kv_heads=2)
    flex.check(
        target, *shape.inputs(target), None, shape.block_mask(target, lambda b, h, q, k: q + 90 * h >= k + 200 * b)
    )


@pytest.mark.hopper
@pytest.mark.parametrize("dim, most", [(128, 512 << 20), (256, 256 << 20)])
def test_the_workspace_stays_bounded(dim, most):
    q, k, v = (torch.randn(64, 2048, 16, dim, device="cuda", dtype=FP16, requires_grad=True) for _ in range(3))
    out = fusedops.memory_efficient_attention(q, k, v)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    grads = torch.autograd.grad(out, (q, k, v), out.detach())
    words_of_rows = 4 * 4 * q[..., 0].numel()
    assert torch.cuda.max_memory_allocated() - before - 3 * q.nbytes < most + words_of_rows
    leaves = [x[-1:].detach().requires_grad_() for x in (q, k, v)]
    alone = torch.autograd.grad(fusedops.memory_efficient_attention(*leaves), leaves, out[-1:].detach())
    torch.testing.assert_close([grad[-1:] for grad in grads], list(alone), atol=1e-4, rtol=4e-3)


@everywhere("sharing", [(Sharing(2, 2, INTO_SUMS),), (Sharing(2, 3, INTO_PARTS),)], emulated=0)
def test_jobs_that_share_keys(target, in_rounds_of, monkeypatch, sharing):
    in_rounds_of(2)
    monkeypatch.setattr(backward, "choose_sharing", lambda *_: sharing)
    check(target, *target.inputs(3, 333, 333, 2, 256, FP16, kv_heads=1), BANDS["causal"])


@pytest.mark.hopper
def test_modifiers_follow_their_heads_through_the_rounds(in_rounds_of):
    q, k, v, d_out = torch.randn(4, 2, 1500, 3, 256, device="cuda", dtype=FP16)
    options = {"p": 0.3, "softcap": 3.0, "alibi_slopes": torch.rand(2, 3, device="cuda") / 50}
    leaves, results = [x.requires_grad_() for x in (q.clone(), k.clone(), v.clone())], []
    for units in (0, 4):
        in_rounds_of(units)
        torch.manual_seed(0)
        out = fusedops.memory_efficient_attention(*leaves, BANDS["causal"], **options)
        results.append(torch.autograd.grad(out, leaves, d_out))
    torch.testing.assert_close(*results, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    "batch, length, heads, causal, units",
    [
        (4, 4096, 8, True, 8),
        (400, 1024, 8, False, 128),
        (2, 200, 3, False, 6),
        (1, 16384, 8, False, None),
        (1, 8192, 8, True, None),
    ],
)
def test_the_room_is_bounded_and_rounds_fill_the_card(monkeypatch, batch, length, heads, causal, units):
    monkeypatch.setattr(planning, "describe", lambda _: HOPPER._replace(multiprocessors=132))
    q = torch.empty(batch, length, heads, 256, dtype=FP16, device="meta")
    call = Call(q, q, q, Mask(CAUSAL) if causal else NO_MASK)
    chosen = rounds.for_stored_scores(planning.kind_of(call, Options(needs_lse=True)).problem(call))
    assert (chosen and chosen.units) == units
    assert chosen is None or 2 * chosen.heads * length**2 <= 256 << 20
