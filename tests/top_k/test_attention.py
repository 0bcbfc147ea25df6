"""`sparse_attention` against textbook attention under the dense mask that its lists stand for."""

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import tuning
from fusedops._attention.backends.hopper.lists import choice, plan, resolve
from fusedops._attention.lists import passes
from fusedops._runtime.device import HOPPER as HOPPER_CARD
from fusedops.fmha import attn_bias as masks
from tests.support.attention import (
    BF16,
    FP16,
    FP32,
    FP64,
    HOPPER,
    Target,
)
from tests.support.flex import ON_GPU
from tests.support.lists import OWN_MARK, TORCH, as_mask, check, drawn, every_way


def rows_for(way, many, few):
    """Triton's interpreter takes one query at a time, and so does gathering in the emulator."""
    return many if way.device == "cuda" or way is TORCH else few


@every_way
@pytest.mark.parametrize(
    "kv_heads, list_heads, block_size, causal",
    [(1, None, 1, True), (2, 2, 4, True), (2, 1, 48, False), (4, 4, 1, False)],
    ids=["shared", "by key head", "wide blocks", "by head"],
)
def test_lists(way, kv_heads, list_heads, block_size, causal):
    queries, keys = rows_for(way, 150, 3), 203
    q, k, v = way.inputs(2, queries, keys, 4, 64, kv_heads=kv_heads)
    shape = (2, queries, *[list_heads] * (list_heads is not None), 3 + 131 // block_size)
    indices = drawn(*shape, below=-(-keys // block_size), device=way.device)
    visible = as_mask(indices, keys, 4, block_size)
    visible = visible.tril(keys - queries) if causal else visible
    check(way, q, k, v, indices, visible, block_size=block_size, causal=causal)


@every_way
def test_sinks_odd_sizes_any_layout_and_nan_in_unlisted_keys(way):
    queries = rows_for(way, 70, 3)
    q, k, v = (
        way.randn(2, heads, rows, dim).transpose(1, 2)
        for heads, rows, dim in [(6, queries, 36), (2, 90, 36), (2, 90, 20)]
    )
    indices = drawn(2, queries, 2, 42, below=60, device=way.device, dtype=torch.int64)[..., ::2]
    indices[indices == 0] = 61
    hidden = [x.index_fill(1, torch.tensor([0, 60, 89], device=x.device), torch.nan) for x in (k, v)]
    sinks = torch.randn(6, device=way.device, requires_grad=True)
    check(way, q, *hidden, indices, as_mask(indices, 90, 6), clean=(q, k, v), sinks=sinks, scale=0.3)


@every_way
@pytest.mark.parametrize("v", [lambda k: k[..., :512], 512], ids=["view", "number"])
def test_latent_attention(way, v):
    queries, heads = rows_for(way, 20, 2), rows_for(way, 80, 16)
    q, k = way.randn(1, queries, heads, 576), way.randn(1, 300, 1, 576)
    indices = drawn(1, queries, 150, below=300, device=way.device)
    check(way, q, k, v, indices, as_mask(indices, 300, heads))


@every_way
def test_a_cache_with_its_heads_first_is_read_in_place(way):
    q, k, v = way.randn(3, 1, 8, 64), *(way.randn(3, 2, 96, 64).transpose(1, 2)[:, :70] for _ in "kv")
    indices = drawn(3, 1, 33, below=70, device=way.device)
    check(way, q, k, v, indices, as_mask(indices, 70, 8), backward=False)


def sequences(layout, q_lengths, kv_lengths, device):
    """A causal mask, the rows of K, and the row of each key of each sequence."""
    if layout == "packed":
        mask = masks.BlockDiagonalMask.from_seqlens(q_lengths, kv_lengths, device=device)
        return mask, sum(kv_lengths), torch.arange(sum(kv_lengths)).split(kv_lengths)
    if layout == "padded":
        mask = masks.BlockDiagonalPaddedKeysMask.from_seqlens(q_lengths, 96, kv_lengths, device=device)
        return mask, 3 * 96, [96 * n + torch.arange(length) for n, length in enumerate(kv_lengths)]
    table = torch.randperm(48, dtype=torch.int32).view(3, 16)
    mask = masks.PagedBlockDiagonalPaddedKeysMask.from_seqlens(
        q_lengths, kv_lengths, table.to(device), 6, device=device
    )
    rows = (6 * table[..., None] + torch.arange(6)).flatten(1)
    return mask, 48 * 6, [own[:length].long() for own, length in zip(rows, kv_lengths, strict=True)]


@every_way
@pytest.mark.parametrize("layout", ["packed", "padded", "paged"])
def test_an_index_counts_within_its_sequence(way, layout):
    q_lengths, kv_lengths = [rows_for(way, 50, 2), 0, 3], [77, 5, 41]
    mask, kv_rows, rows_of = sequences(layout, q_lengths, kv_lengths, way.device)
    q, k, v = way.inputs(1, sum(q_lengths), kv_rows, 4, 64, kv_heads=2)
    visible = torch.zeros(1, 4, sum(q_lengths), kv_rows, dtype=torch.bool)
    lists = [
        drawn(1, queries, 9, below=-(-keys // 4), device="cpu")
        for queries, keys in zip(q_lengths, kv_lengths, strict=True)
    ]
    for own, indices, rows in zip(visible.split(q_lengths, 2), lists, rows_of, strict=True):
        own[..., rows] = as_mask(indices, len(rows), 4, 4).tril(len(rows) - own.shape[2])
    unused = torch.ones(kv_rows, dtype=torch.bool).index_fill(0, torch.cat(rows_of), False).to(way.device)
    hidden = [x.masked_fill(unused[:, None, None], torch.nan) for x in (k, v)]
    indices, options = torch.cat(lists, 1).to(way.device), {"block_size": 4, "causal": True, "attn_bias": mask}
    check(way, q, *hidden, indices, visible.to(way.device), clean=(q, k, v), **options)


@every_way
def test_a_long_call_goes_in_parts(way, monkeypatch):
    monkeypatch.setattr(resolve, "MOST_WINDOW_WORDS", 4)
    monkeypatch.setattr(tuning, "MOST_TABLE_ROWS", 200)
    monkeypatch.setattr(passes, "_elements_per_query", lambda *_: 1 << (21 if way.device == "cpu" else 25))
    q, k, v = way.inputs(2, 5, 200, 4, 64, kv_heads=1)
    indices = drawn(2, 5, 9, below=29, device=way.device)
    window = masks.LowerTriangularFromBottomRightLocalAttentionMask(150)
    check(way, q, k, v, indices, as_mask(indices, 200, 4, 7).tril(195).triu(46), block_size=7, attn_bias=window)


@pytest.mark.parametrize("way", [pytest.param("bits", marks=OWN_MARK)], indirect=True)
@pytest.mark.parametrize(
    "dim, queries, keys, causal, in_blocks",
    [(192, 200, 328, True, True), (256, 140, 150, True, False)]
    + [(256, 1500, 1500, True, True), (256, 700, 900, False, True), (192, 900, 700, True, False)] * ON_GPU,
)
def test_wide_heads_store_their_scores(way, monkeypatch, dim, queries, keys, causal, in_blocks):
    monkeypatch.setattr(tuning, "STORED_MARGIN_OVER_8_PRODUCTS", 9)
    monkeypatch.setattr(tuning, "MOST_BLOCK_SCORES", 2 * 256 * 256 if ON_GPU else 2 * 128 * 128)
    monkeypatch.setattr(plan.in_blocks, "suit", lambda _: in_blocks)
    monkeypatch.delattr(plan, "_AsTileMask")
    q, k, v = way.inputs(1 + ON_GPU, queries, keys, 4, dim, kv_heads=2)
    indices = drawn(1 + ON_GPU, queries, 2, 50, below=keys, device=way.device)
    indices[indices % 7 == 3] = -1
    hidden = [x.index_fill(1, torch.arange(3, keys, 7, device=x.device), torch.nan) for x in (k, v)]
    visible = as_mask(indices, keys, 4).tril(keys - queries if causal else keys)
    check(way, q, *hidden, indices, visible, clean=(q, k, v), causal=causal)


@every_way
def test_bits_too_large_for_all_key_heads_are_made_for_each(way, monkeypatch):
    monkeypatch.setattr(choice, "bits_fit", lambda _, heads: heads == 1)
    queries = rows_for(way, 70, 3)
    q, k, v = way.inputs(2, queries, 150, 4, 64, kv_heads=2)
    indices = drawn(2, queries, 2, 9, below=150, device=way.device)
    sinks = torch.randn(4, device=way.device, requires_grad=True)
    check(way, q, k, v, indices, as_mask(indices, 150, 4), sinks=sinks)


@pytest.mark.parametrize("backend", ["torch", "triton", pytest.param("hopper", marks=pytest.mark.emulated)])
@pytest.mark.parametrize("bad", [-2, 5, 1 << 33])
def test_an_index_out_of_range_is_an_error(backend, bad):
    if ON_GPU and backend != "torch":
        pytest.skip("a device assertion would end this process")
    q, k, v = Target(backend, "cpu").inputs(1, 2, 20, 1, 64, FP16)
    with fusedops.backend(backend), pytest.raises(RuntimeError, match="indices must be -1, or name a key"):
        fusedops.sparse_attention(q, k, v, torch.tensor([[[0, bad], [4, -1]]]), block_size=4, causal=True)


@pytest.mark.parametrize(
    "indices, options, error",
    [
        (torch.zeros(1, 4, 3), {}, "int32 or int64"),
        (torch.zeros(1, 5, 3).int(), {}, r"indices must be \[1, 4, count\]"),
        (torch.zeros(1, 4, 4, 3).int(), {}, r"\[1, 4, 2, count\]"),
        (torch.zeros(4, 3).int(), {}, "indices must be"),
        (torch.zeros(1, 4, 3).int(), {"block_size": 0}, "block_size"),
        (torch.zeros(1, 4, 3).int(), {"attn_bias": torch.zeros(4, 6)}, "tensor bias"),
    ],
)
def test_bad_arguments(indices, options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        fusedops.sparse_attention(*TORCH.inputs(1, 4, 6, 4, 8, FP32, kv_heads=2), indices, **options)


@pytest.mark.parametrize("batch, queries, keys, count", [(0, 3, 4, 2), (1, 0, 4, 2), (1, 3, 0, 2), (1, 3, 4, 0)])
def test_nothing_to_attend_to(device, batch, queries, keys, count):
    q, k, v = (x.requires_grad_() for x in Target("torch", device).inputs(batch, queries, keys, 2, 64))
    indices = torch.full((batch, queries, count), -1, device=device)
    out, lse = fusedops.sparse_attention(q, k, v, indices, return_lse=True)
    assert out.shape == q.shape and (lse == -torch.inf).all()
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


def test_keys_that_are_expanded_over_the_heads():
    q, k, v = TORCH.inputs(1, 5, 9, 4, 8, FP32, kv_heads=1)
    indices = drawn(1, 5, 4, 3, below=9, device="cpu")
    check(TORCH, q, k.expand(-1, -1, 4, -1), v.expand(-1, -1, 4, -1), indices, as_mask(indices, 9, 4))


def test_higher_derivatives_and_vmap():
    q, k, _ = (x.requires_grad_() for x in TORCH.inputs(1, 4, 7, 2, 4, FP64, kv_heads=1))
    indices = drawn(3, 4, 2, below=4, device="cpu")

    def attend(q, k, indices=indices[:1]):
        return fusedops.sparse_attention(q, k, 3, indices, block_size=2, causal=True)

    assert torch.autograd.gradcheck(attend, (q, k), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(attend, (q, k))
    each = torch.stack([attend(q, k, own) for own in indices[:, None]])
    torch.testing.assert_close(torch.vmap(attend, (None, None, 0))(q, k, indices[:, None]), each)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 320])
def test_deterministic_mode(deterministic, dim):
    q, k, v = (x.requires_grad_() for x in HOPPER.inputs(1, 512, 512, 16, dim, kv_heads=1))
    indices, d_out = drawn(1, 512, 64, below=512, device="cuda"), torch.randn_like(q)
    runs = [torch.autograd.grad(fusedops.sparse_attention(q, k, v, indices), (q, k, v), d_out) for _ in range(5)]
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


@pytest.mark.parametrize("length, with_bits", [(8192, True), (131072, False)])
def test_short_contexts_take_bits_and_long_ones_gather(card, length, with_bits):
    from fusedops._attention import routes
    from fusedops._attention.mask import CAUSAL, KeyLists, Mask

    card(HOPPER_CARD)
    q, k = (torch.zeros(1, 1, heads, 128, dtype=BF16).expand(-1, length, -1, -1) for heads in (64, 4))
    indices = torch.zeros(1, 1, 4, 16, dtype=torch.int32).expand(-1, length, -1, -1)
    call = routes.make_call(q, k, k, Mask(CAUSAL, None, KeyLists(indices, 128)))
    problem = routes.inquiries.problem_of(call, routes.make_options(call))
    assert choice.prefers_bits(problem, backward=False) == choice.prefers_bits(problem, backward=True) == with_bits
