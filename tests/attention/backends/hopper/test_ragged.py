"""The ragged kernel and its planner, on mixes of prompts and decoding steps."""

import random

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import jobs, tuning
from fusedops._attention.backends.hopper.ragged import plan
from fusedops._attention.backends.hopper.ragged.tiles import tiles_for
from fusedops.flex import create_block_mask, flex_attention
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, FP64, HOPPER, assert_close_to_plain, check, dense_bias, everywhere
from tests.support.masks import BANDS, cache_masks, paged

pytestmark = pytest.mark.usefixtures("ragged")


@pytest.fixture
def merged_rows(monkeypatch):
    """Returns how many rows the last call left to the merge."""
    workspaces, allocate = [], jobs.Jobs.allocate

    def noting(*arguments):
        results = allocate(*arguments)
        workspaces[:] = [results[1]]
        return results

    monkeypatch.setattr(jobs.Jobs, "allocate", noting)
    return lambda: workspaces[0].view(torch.int32)[3].item()


@pytest.fixture
def without_planner(monkeypatch):
    """Returns a function that sets the parts of every sequence."""
    monkeypatch.setattr(tuning, "COUNTING_CLOCKS", -1e9)
    monkeypatch.delattr(jobs, "plan_variant")
    return lambda parts: monkeypatch.setattr(jobs, "host_parts", lambda *_: parts)


def check_with_nan(target, q, k, v, mask, **extras):
    unseen = (dense_bias(mask, q, k) == -torch.inf).all(0)[:, None, None]
    dirty = [x.masked_fill(unseen, torch.nan) for x in (k, v)]
    return check(target, q, *dirty, mask, clean=(q, k, v), backward=False, **extras)


@everywhere(
    "page, heads, kv_heads, dim, value_dim",
    [
        (1, 6, 2, 64, 64),
        (7, 7, 1, 128, 128),
        (16, 2, 2, 40, 24),
        (256, 8, 1, 256, 256),
        (3, 4, 2, 192, 128),
        (48, 3, 3, 8, 8),
        (16, 32, 8, 80, 80),
        (5, 130, 1, 32, 32),
        (64, 4, 2, 24, 256),
    ],
    emulated=3,
)
def test_prompts_and_steps_on_pages_of_any_size(merged_rows, target, page, heads, kv_heads, dim, value_dim):
    q_lengths, kv_lengths = [1, 40, 0, 3, 1], [900, 130, 5, 3, 77]
    mask, rows = paged(q_lengths, kv_lengths, page, target.device)
    check_with_nan(target, *target.inputs(1, sum(q_lengths), rows, heads, dim, BF16, kv_heads, value_dim), mask)
    assert merged_rows() > 0


@everywhere(
    "dim, alternative", [(dim, alternative) for alternative in (1, 0) for dim in (256, 192, 64, 128)], emulated=8
)
def test_every_shape_of_tiles(monkeypatch, target, dim, alternative):
    tiles = tiles_for(dim, dim).alternatives()[alternative]
    monkeypatch.setattr(plan, "ragged_tiles", lambda _: tiles._replace(paged=True))
    q_lengths = [1, 50, 3, 1]
    mask, rows = paged(q_lengths, [300, 130, 3, 77], 8, target.device)
    check_with_nan(target, *target.inputs(1, sum(q_lengths), rows, 4, dim, kv_heads=1), mask)


@everywhere("kind", [(kind,) for kind in reversed(cache_masks([1] * 4, 320, "cpu"))], emulated=8)
def test_every_kind_of_cache(target, kind):
    mask = cache_masks([70, 2, 0, 19], 320, target.device)[kind]
    check_with_nan(target, *target.inputs(1, 91, 4 * 320, 6, 64, kv_heads=2), mask)


@everywhere("band, lengths", [(band, x) for x in ((70, 520), (300, 140), (1, 3000)) for band in BANDS], emulated=7)
def test_a_dense_batch(target, band, lengths):
    check(target, *target.inputs(2, *lengths, 3, 64, FP16, kv_heads=1), BANDS[band], backward=False)


@everywhere("parts, band", [(parts, band) for parts in (3, 1, 40) for band in ("bottom-right", "window")], emulated=3)
def test_jobs_that_the_host_plans_in_several_waves(monkeypatch, target, parts, band):
    """Under a window, and with more parts than tiles, some parts are empty."""
    monkeypatch.setattr(jobs, "host_parts", lambda *_: parts)
    batch = 70 if target == HOPPER else 3
    sinks = torch.randn(6, device=target.device)
    check(target, *target.inputs(batch, 50, 600, 6, 64, kv_heads=2), BANDS[band], backward=False, sinks=sinks)


@everywhere("parts, queries, dim", [(29, 1, 64), (13, 3, 256), (132, 1, 256), (50, 40, 128), (17, 130, 72)], emulated=2)
def test_warps_share_the_merge_of_many_parts(monkeypatch, target, parts, queries, dim):
    monkeypatch.setattr(jobs, "host_parts", lambda *_: parts)
    q, k, v = target.inputs(1, queries, 130 * parts, 2, dim, kv_heads=1)
    check(target, 3 * q, k, v, backward=False, sinks=torch.randn(2, device=target.device))


@everywhere("kind, parts", [(kind, parts) for parts in (3, 1) for kind in cache_masks([1] * 4, 320, "cpu")], emulated=0)
def test_a_few_sequences_on_any_cache_without_the_planner(without_planner, target, kind, parts):
    without_planner(parts)
    mask = cache_masks([70, 2, 0, 19], 320, target.device)[kind]
    check_with_nan(target, *target.inputs(1, 91, 4 * 320, 6, 128, kv_heads=2), mask)


@everywhere("parts, sequences", [(2, 28), (1, 5), (1, 28), (7, 1)], emulated=2)
def test_a_warp_counts_the_jobs_of_unequal_sequences(without_planner, target, parts, sequences):
    without_planner(parts)
    q_lengths = [(100, 0, 1, 3, 1, 0, 1)[n % 7] for n in range(sequences)]
    mask, rows = paged(q_lengths, [100 + 4 * n for n in range(sequences)], 16, target.device)
    heads = 32 if target == HOPPER else 2
    check_with_nan(target, *target.inputs(1, sum(q_lengths), rows, heads, 64, kv_heads=heads // 2), mask)


@everywhere("dim", [(64,), (128,), (256,)])
def test_modifiers(merged_rows, target, dim):
    mask = masks.BlockDiagonalMask.from_seqlens([2, 50, 0, 1], [700, 60, 9, 0])
    q, k, v = target.inputs(1, 53, 769, 4, dim, kv_heads=1)
    slopes, sinks = torch.rand(4, 4, device=q.device) / 50, torch.randn(4, device=q.device) + 5
    check(target, q, k, v, mask, backward=False, softcap=5.0, alibi_slopes=slopes, sinks=sinks)
    assert merged_rows() > 0


@everywhere("sequences", [(300,), (3000,)])
def test_more_sequences_than_the_planner_has_threads(target, sequences):
    generator = random.Random(0)
    q_lengths = [generator.choice([0, 0, 0, 1, 2]) for _ in range(sequences - 1)] + [3]
    kv_lengths = [generator.randint(0, 4) for _ in range(sequences - 1)] + [2000]
    mask = masks.BlockDiagonalMask.from_seqlens(q_lengths, kv_lengths)
    check(target, *target.inputs(1, sum(q_lengths), sum(kv_lengths), 2, 32, kv_heads=1), mask, backward=False)


def sequences_alone_and_together(target, q_lengths, kv_lengths, heads, kv_heads, dim, **extras):
    """Yields each sequence's results from a paged batch, and from a dense call of its own."""
    mask, rows = paged(q_lengths, kv_lengths, 16, target.device)
    q, k, v = target.inputs(1, sum(q_lengths), rows, heads, dim, kv_heads=kv_heads)
    with fusedops.backend("hopper"):
        out, lse = fusedops.memory_efficient_attention_partial(q, k, v, mask, **extras)
        for n, (top, bottom) in enumerate(mask.q_seqinfo.intervals()):
            positions = torch.arange(kv_lengths[n], device=q.device)
            own = mask.block_tables[n, positions // 16] * 16 + positions % 16
            alone = fusedops.memory_efficient_attention_partial(
                q[:, top:bottom], k[:, own], v[:, own], BANDS["bottom-right"], **extras
            )
            yield (out[:, top:bottom], lse[..., top:bottom]), alone


@everywhere(
    "q_lengths, kv_lengths, heads, kv_heads, dim",
    [
        ([1, 30, 1, 1, 1, 1, 2], [700, 600, 650, 800, 300, 620, 610], 4, 1, 64),
        ([1] * 90 + [700, 24], [*range(1000, 10000, 100), 3000, 20000], 32, 8, 128),
        ([1, 1, 2048, 5], [60000, 100, 2048, 9000], 8, 1, 256),
        ([3] * 200, list(range(2000, 4000, 10)), 28, 4, 64),
    ],
)
def test_in_deterministic_mode_no_bit_depends_on_the_batch(
    deterministic, target, q_lengths, kv_lengths, heads, kv_heads, dim
):
    for extras in ({}, {"sinks": torch.randn(heads, device=target.device)})[: 1 + (target == HOPPER)]:
        pairs = list(sequences_alone_and_together(target, q_lengths, kv_lengths, heads, kv_heads, dim, **extras))
        assert all(all(map(torch.equal, together, alone)) for together, alone in pairs)


@everywhere("dim", [(64,), (128,)])
def test_a_job_that_folds_its_own_parts_is_right(monkeypatch, deterministic, merged_rows, target, dim):
    monkeypatch.setattr(tuning, "MERGE_CLOCKS", 1e9)
    q, k, v = target.inputs(2, 40, 400, 2, dim, kv_heads=1)
    check(target, q * 3, k, v, backward=False)
    assert merged_rows() == 0


@everywhere(
    "kv_len, scored, two_blocks",
    [(900, True, False), (900, False, True), (70000, False, False), (70000, True, True)],
    emulated=2,
)
def test_decoding_with_functions(monkeypatch, target, kv_len, scored, two_blocks):
    monkeypatch.setattr(tuning, "LEAST_CLOCKS_FOR_TWO_BLOCKS", 0 if two_blocks else 1e9)
    q, k, v = (x.transpose(1, 2) for x in target.inputs(2, 2, kv_len, 4, 64, FP16, kv_heads=2))
    ends = torch.tensor([kv_len - 1, kv_len // 3], device=q.device)

    def mask_mod(batch, head, query, key):
        return (key <= ends[batch] - query) & ((key < 3) | (key > ends[batch] - 100 * (head + 1)))

    def score_mod(score, batch, head, query, key):
        return score + (key + query - head) % 3

    blocks = create_block_mask(mask_mod, 2, 4, 2, kv_len, device=q.device)

    def attend(backend, dtype):
        with fusedops.backend(backend):
            inputs = (x.to(dtype) for x in (q, k, v))
            return flex_attention(*inputs, score_mod if scored else None, blocks, enable_gqa=True, return_lse=True)

    (out, lse), (exact, exact_lse) = attend("hopper", FP16), attend("torch", FP64)
    assert_close_to_plain("out", out, exact, attend("torch", FP16)[0], 2)
    torch.testing.assert_close(lse.double(), exact_lse, atol=2e-4, rtol=2e-5)


@pytest.mark.hopper
@pytest.mark.parametrize("q_len", [2, 300])
def test_in_deterministic_mode_a_bias_keeps_a_result_apart_from_its_batch(deterministic, q_len):
    q, k, v = HOPPER.inputs(64, q_len, 1500, 8, 64)
    bias = HOPPER.randn(64, 1, q_len, 1504)[..., :1500].expand(-1, 8, -1, -1)
    together, alone = (fusedops.memory_efficient_attention(q[:n], k[:n], v[:n], bias[:n]) for n in (64, 1))
    assert torch.equal(together[:1], alone)
