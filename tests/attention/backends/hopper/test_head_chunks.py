"""A backward pass that takes its heads in chunks: to store dS above head size 128, or to bound the sums of dQ."""

import random

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper.backward import workspace
from fusedops._attention.backends.hopper.backward.splits import INTO_PARTS, INTO_SUMS, Splits
from fusedops._attention.backends.hopper.backward.workspace import DsLayout
from fusedops._attention.call import Call, Options
from fusedops._attention.mask import CAUSAL, FULL, Band, Mask
from fusedops._attention.plans import planning
from fusedops._attention.plans.buckets import bucket_bounds
from fusedops._runtime.arithmetic import round_up
from fusedops._runtime.device import HOPPER
from fusedops._runtime.plan_cache import forget_plans
from tests.support import flex
from tests.support.attention import FP16, check, everywhere
from tests.support.flex import ON_GPU
from tests.support.masks import BANDS


@pytest.fixture
def in_chunks_of(monkeypatch):
    """0 means no chunks, so wide passes compute their scores again."""

    def force(units):
        def forced(problem):
            return workspace.HeadChunks.single(problem)._replace(units=units) if units else None

        monkeypatch.setattr(workspace, "for_sums", forced)
        monkeypatch.setattr(workspace, "for_stored_scores", lambda each: forced(each) if each.head_dim > 128 else None)
        forget_plans()

    yield force
    forget_plans()


@everywhere(
    "dim, value_dim, units", [(256, 256, 4), (192, 192, 4), (192, 128, 1), (136, 200, 5), (256, 256, 0), (192, 128, 0)]
)
@pytest.mark.parametrize(
    "band, lengths", [("window", (150, 140)), *[("full", (70, 150)), ("bottom-right", (900, 470))] * ON_GPU]
)
def test_chunks_cross_batch_entries_and_the_last_is_short(target, in_chunks_of, dim, value_dim, units, band, lengths):
    in_chunks_of(units)
    q, k, v = target.inputs(2, *lengths, 6 if ON_GPU else 3, dim, FP16, kv_heads=3)
    check(target, q, k, target.randn(*v.shape[:3], value_dim, dtype=FP16), BANDS[band])


@everywhere(
    "band, lengths",
    [
        ("causal", (500, 500)),
        ("window", (530, 560)),
        *((band, lengths) for band in BANDS for lengths in ((1500, 1500), (700, 1900), (1900, 700))),
    ],
    emulated=2,
)
def test_blocks_of_stored_scores_overlap_where_the_band_hides_them(target, in_chunks_of, band, lengths):
    in_chunks_of(2)
    heads = (6, 3) if target.device == "cuda" else (1, 1)
    check(target, *target.inputs(1, *lengths, heads[0], 136, FP16, kv_heads=heads[1]), BANDS[band])


PACKED_BANDS = {
    "causal": lambda mask: mask.make_causal(),
    "full": lambda mask: mask,
    "window": lambda mask: mask.make_local_attention_from_bottomright(90),
}


@everywhere(
    "band, dim, q_lengths, kv_lengths",
    [
        ("causal", 136, [130, 0, 1, 70], [140, 5, 0, 64]),
        *(
            (band, dim, [900, 1, 0, 127, 129, 640, 3], kv_lengths)
            for band in PACKED_BANDS
            for dim, kv_lengths in ((256, None), (192, [1000, 200, 70, 127, 130, 700, 3]))
        ),
    ],
)
def test_packed_sequences_store_their_scores(target, in_chunks_of, band, dim, q_lengths, kv_lengths):
    in_chunks_of(2)
    mask = PACKED_BANDS[band](fusedops.fmha.BlockDiagonalMask.from_seqlens(q_lengths, kv_lengths))
    heads = 6 if target.device == "cuda" else 3
    check(target, *target.inputs(1, sum(q_lengths), sum(kv_lengths or q_lengths), heads, dim, FP16, kv_heads=3), mask)


@everywhere("dim, packed", [(64, False), (128, False), (64, True), (128, True), (72, False)])
@pytest.mark.parametrize("ordered", [False, True] if ON_GPU else [False])
def test_the_sums_of_dq_are_used_again(target, in_chunks_of, request, dim, packed, ordered):
    in_chunks_of(2)
    if ordered:
        request.getfixturevalue("deterministic")
    mask = (
        fusedops.fmha.BlockDiagonalMask.from_seqlens([700, 1, 299]).make_causal() if packed else BANDS["bottom-right"]
    )
    sizes = (1, 1000, 1000, 10) if packed else (3, 1001, 900, 6) if ON_GPU else (3, 70, 270, 1)
    check(target, *target.inputs(*sizes, dim, FP16, kv_heads=max(sizes[3] // 2, 1)), mask)


@everywhere("dim", [(64,), (128,)], emulated=0)
def test_the_sums_of_dq_under_softcap(target, in_chunks_of, dim):
    in_chunks_of(2)
    check(target, *target.inputs(3, 500, 600, 2, dim, FP16), BANDS["bottom-right"], softcap=1.5)


@pytest.mark.parametrize("target", [pytest.param(flex.HOPPER, marks=pytest.mark.hopper)])
def test_a_tile_mask_for_each_head(target, in_chunks_of):
    in_chunks_of(3)
    shape = flex.Shape(2, 4, 700, 700, kv_heads=2)
    flex.check(
        target, *shape.inputs(target), None, shape.block_mask(target, lambda b, h, q, k: q + 90 * h >= k + 200 * b)
    )


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [128, 256])
def test_the_workspace_stays_bounded(dim):
    q, k, v = (torch.randn(64, 2048, 16, dim, device="cuda", dtype=FP16, requires_grad=True) for _ in range(3))
    out = fusedops.memory_efficient_attention(q, k, v)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    grads = torch.autograd.grad(out, (q, k, v), out.detach())
    words_of_rows = 8 * 4 * q[..., 0].numel()
    assert torch.cuda.max_memory_allocated() - before - 3 * q.nbytes < (560 << 20) + words_of_rows
    leaves = [x[-1:].detach().requires_grad_() for x in (q, k, v)]
    alone = torch.autograd.grad(fusedops.memory_efficient_attention(*leaves), leaves, out[-1:].detach())
    torch.testing.assert_close([grad[-1:] for grad in grads], list(alone), atol=1e-4, rtol=4e-3)


@everywhere("splits", [(Splits(2, 2, INTO_SUMS),), (Splits(2, 3, INTO_PARTS),)], emulated=0)
def test_split_jobs(target, in_chunks_of, force_splits, splits):
    in_chunks_of(2)
    force_splits(splits)
    check(target, *target.inputs(3, 333, 333, 2, 256, FP16, kv_heads=1), BANDS["causal"])


@pytest.mark.hopper
def test_modifiers_follow_their_heads_through_the_chunks(in_chunks_of):
    q, k, v, d_out = torch.randn(4, 2, 1500, 3, 256, device="cuda", dtype=FP16)
    options = {"p": 0.3, "softcap": 3.0, "alibi_slopes": torch.rand(2, 3, device="cuda") / 50}
    leaves, results = [x.requires_grad_() for x in (q.clone(), k.clone(), v.clone())], []
    for units in (0, 4):
        in_chunks_of(units)
        torch.manual_seed(0)
        out = fusedops.memory_efficient_attention(*leaves, BANDS["causal"], **options)
        results.append(torch.autograd.grad(out, leaves, d_out))
    torch.testing.assert_close(*results, atol=4e-3, rtol=4e-3)


def problem_of(card, batch, lengths, heads, mask):
    card(HOPPER._replace(multiprocessors=132))
    q, k = (torch.empty(batch, length, heads, 256, dtype=FP16, device="meta") for length in lengths)
    call = Call(q, k, k, mask)
    return bucket_bounds(planning.kind_of(call, Options(needs_lse=True)).problem(call))


@pytest.mark.parametrize(
    "batch, length, band, units",
    [
        (4, 4096, CAUSAL, 16),
        (400, 1024, FULL, 280),
        (2, 200, FULL, 16),
        (1, 8192, CAUSAL, 8),
        (1, 16384, CAUSAL, 2),
        (1, 65536, Band(1023, 0), 3),
        (1, 32768, FULL, None),
        (1, 32768, CAUSAL, None),
    ],
)
def test_the_ds_buffer_is_bounded_and_chunks_fill_the_card(card, batch, length, band, units):
    problem = problem_of(card, batch, (length, length), 8, Mask(band))
    chosen = workspace.for_stored_scores(problem)
    assert (chosen and chosen.units) == units
    assert chosen is None or chosen.heads * DsLayout.of(problem).head_bytes <= 560 << 20


def place_of(layout, block, query):
    shortened = max(block - layout.whole_blocks, 0)
    return block * layout.pitch - 32 * shortened * (shortened + 1) + query


def visited(band, first, rows, streamed, shift, tile):
    """The streamed rows of a job, in whole tiles. `band` is as its fixed rows see it."""
    begin = 0 if band.left is None else max(first + shift - band.left, 0)
    end = streamed if band.right is None else min(first + rows + shift + band.right, streamed)
    return range(begin // tile * tile, round_up(max(end, 0), tile)) if begin < streamed else range(0)


@pytest.mark.parametrize("seed", range(4))
def test_blocks_of_stored_scores_never_collide_and_all_loads_stay_in_the_buffer(card, seed):
    draw = random.Random(seed)
    for _ in range(150):
        q_len, kv_len = draw.randrange(1, 3000), draw.randrange(1, 3000)
        band = Band(*(draw.choice([None, 0, draw.randrange(900)]) for _ in range(2)), draw.random() < 0.5)
        layout = DsLayout.of(problem_of(card, 1, (q_len, kv_len), 1, Mask(band)))
        shift, storing_tile, stored_until = band.shift(q_len, kv_len), draw.choice([48, 64]), 0
        for block in range(round_up(kv_len, 128) // 64):
            job = (Band(band.right, band.left), block // 2 * 128, min(kv_len - block // 2 * 128, 128), q_len, -shift)
            if stored := visited(*job, storing_tile):
                assert place_of(layout, block, stored.start) >= stored_until, (q_len, kv_len, band)
                stored_until = place_of(layout, block, min(stored.stop, round_up(q_len, 16)))
            if loaded := visited(*job, 64):
                assert (
                    0 <= place_of(layout, block, loaded.start) < place_of(layout, block, loaded.stop) <= layout.per_head
                )
        assert stored_until <= layout.per_head
        for first in range(0, q_len, 128):
            for key in visited(band, first, min(q_len - first, 128), kv_len, shift, 64)[::64]:
                assert 0 <= place_of(layout, key // 64, first) <= layout.per_head - 128, (q_len, kv_len, band)
