"""Paths that the Hopper kernels take only for some sizes or values. The emulator runs a sample."""

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import modifiers
from fusedops._attention.backends.hopper.forward import fp8, tiles
from fusedops._attention.backends.hopper.modifiers import Flags
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from tests.support.attention import EMULATED, FP16, check, dense_bias, everywhere, poison_free_memory
from tests.support.checks import check_forward
from tests.support.masks import BANDS, Padded, paged


def shapes(flags):
    return [each for dim in (64, 128, 256) for each in tiles.forward_candidates(dim, dim, flags, causal=True)]


@everywhere("shape", [(each,) for each in shapes(Flags(alibi=True))])
@pytest.mark.parametrize("band", ["causal", "bottom-right", "window"])
@pytest.mark.parametrize("lengths", [(400, 330), (270, 600)], ids=str)
def test_alibi_from_the_diagonal_backwards(target, shape, force_tiles, band, lengths):
    force_tiles(shape)
    slopes = torch.tensor([0.7, -0.4, 0.002], device=target.device)
    inputs = target.inputs(1, *lengths, 3, shape.head_dim, FP16)
    assert shape.reversed_keys
    check(target, *inputs, BANDS[band], backward=False, alibi_slopes=slopes)


def test_the_polynomial_is_accurate_and_then_outgrows_tanh():
    x = torch.linspace(1e-4, 20, 100_000, dtype=torch.float64)
    ratio = sum(term * x ** (2 * i + 1) for i, term in enumerate(modifiers.SoftcapSeries.TERMS)) / x.tanh()
    assert (ratio[x <= modifiers.SoftcapSeries.END] - 1).abs().max() < 2e-5
    assert ratio[x > modifiers.SoftcapSeries.END].min() > 1


@everywhere("shape", [(each,) for each in shapes(Flags(softcap=True))])
@pytest.mark.parametrize("cap", [5.0, 21.0, 50.0, 1e4])
def test_softcap_inside_and_beyond_the_polynomial(target, shape, force_tiles, cap):
    """In each head, late keys score near one of `peaks`, and so leave the range that the first tile set."""
    force_tiles(shape)
    unit, dim = min(cap, 50), shape.head_dim
    peaks = torch.tensor([0.0, 0.2, 0.4, 0.5, 0.8, 30.0, -0.5, -1.0, -30.0], device=target.device) * unit
    q, k, v = target.inputs(1, 70, 500, len(peaks), dim, FP16)
    q[..., 0], k[..., 0] = dim**0.5, 0
    k[:, :300, 6, 0], k[:, 300:, 6, 0], k[:, 300:420:7, :, 0] = -0.42 * unit, -0.6 * unit, peaks
    check(target, q, k, v, BANDS["bottom-right"], backward=False, softcap=cap)


@everywhere("shape", [(each,) for each in (*shapes(Flags(softcap=True)), *shapes(Flags(alibi=True)))])
@pytest.mark.parametrize("band", ["causal", "window"])
def test_a_hidden_key_has_no_weight_in_a_shortcut(target, shape, force_tiles, band):
    force_tiles(shape)
    q, k, v = target.inputs(1, 400, 400, 1, shape.head_dim)
    options = {"softcap": 30.0} if shape.flags.softcap else {"alibi_slopes": torch.tensor([0.01], device=q.device)}
    loud = v.clone()
    loud[:, 300:316] = 1e30
    with fusedops.backend("hopper"):
        outs = [fusedops.memory_efficient_attention(q, k, x, BANDS[band], **options)[0] for x in (v, loud)]
    blind = (dense_bias(BANDS[band], q, k)[:, 300:316] == -torch.inf).all(1)
    assert blind.sum() >= 300 and torch.equal(outs[0][blind], outs[1][blind])


@everywhere("name, page, dim", [("alibi_slopes", 16, 64), ("alibi_slopes", 48, 128), ("softcap", 256, 64)], emulated=0)
def test_shortcuts_over_pages(target, name, page, dim):
    mask, rows = paged([200, 17, 300], [333, 17, 1024], page, target.device)
    inputs = target.inputs(1, 517, rows, 2, dim, FP16)
    options, outs = {name: 30.0 if name == "softcap" else torch.tensor([0.3, 0.004], device=target.device)}, []
    for backend, dtype in (("hopper", FP16), ("torch", torch.float64)):
        with fusedops.backend(backend):
            outs.append(fusedops.memory_efficient_attention(*(x.to(dtype) for x in inputs), mask, **options).double())
    torch.testing.assert_close(*outs, atol=2e-3, rtol=2e-3)


@everywhere("quantize", [(fusedops.quantize_fp8,), (fusedops.quantize_int8,)], emulated=2)
def test_eight_bits_on_the_narrow_tiles_of_wide_heads(target, quantize):
    q, k, v = target.inputs(2, 70, 90, 2, 256)
    with fusedops.backend("hopper"):
        inputs = quantize(q, k, v)
        out = fusedops.memory_efficient_attention(*inputs)
    with fusedops.backend("torch"):
        expected = fusedops.memory_efficient_attention(*inputs)
    assert (out - expected).norm() < 0.008 * expected.norm()


@everywhere("dim, batch, kv_heads", [(64, 1, 4), (128, 3, 2), (256, 3, 1)], emulated=2)
def test_widening_ahead_changes_no_bit(target, monkeypatch, dim, batch, kv_heads):
    inputs, outs = fusedops.quantize_fp8(*target.inputs(batch, 130, 333, 4, dim, kv_heads=kv_heads)), []
    for early in (batch * kv_heads, min(kv_heads, 2)):
        monkeypatch.setattr(fp8, "_early_heads", lambda *_, early=early: early)
        forget_plans(), poison_free_memory(target.device)
        with fusedops.backend("hopper"):
            outs.append(fusedops.memory_efficient_attention(*inputs, BANDS["bottom-right"]))
    assert torch.equal(*outs)


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("band", ["full", "causal"])
def test_no_job_outruns_the_widening(dim, band):
    """Each replay has new values, so a stale or half-written V shows. One batch entry alone is widened beforehand."""
    inputs = [torch.randn(24, 1400, 1024 // dim, dim, device="cuda").to(torch.float8_e4m3fn) for _ in "qkv"]
    with fusedops.backend("hopper"):
        fusedops.memory_efficient_attention(*inputs, BANDS[band])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = fusedops.memory_efficient_attention(*inputs, BANDS[band])
        for _ in range(5):
            inputs[2].copy_(torch.randn(inputs[2].shape, device="cuda"))
            graph.replay()
            alone = [fusedops.memory_efficient_attention(*(x[i, None] for x in inputs), BANDS[band]) for i in range(24)]
            torch.testing.assert_close(out, torch.cat(alone), atol=4e-3, rtol=1.6e-2)


@everywhere("tokens, dim, page", [(1, 128, 16), (16, 40, 48)])
def test_decoding_more_pages_than_one_look_up_covers(target, tokens, dim, page):
    heads = 2 if target == EMULATED else 70
    ends, starts = [130, 17, 7400, 64, 90], [21, 0, 300, 0, 89]
    mask, rows = paged([tokens, 1, tokens, 0, tokens], ends, page, target.device, starts)
    check_forward(target, *target.inputs(1, 3 * tokens + 1, rows, heads, dim, FP16), mask)


@everywhere("sequences, packed", [(75, True), (300, False), (33, True)])
def test_decoding_more_sequences_than_a_warp_has_lanes(target, sequences, packed):
    queries, keys = torch.randint(2, (sequences,)).tolist(), [*torch.randint(200, (sequences - 1,)).tolist(), 200]
    mask = masks.BlockDiagonalMask.from_seqlens(queries, keys) if packed else Padded.from_seqlens(queries, 200, keys)
    rows = sum(keys) if packed else 200 * sequences
    check_forward(target, *target.inputs(1, sum(queries), rows, 2, 64, FP16, kv_heads=1), mask)


@everywhere("dim, value_dim", [(136, 40), (192, 128), (192, 192), (256, 256)])
def test_a_learned_bias_in_the_wide_backward(target, dim, value_dim):
    q, k, v = target.inputs(1, 70, 150, 1, dim, FP16)
    bias = target.randn(1, 1, 70, 150, dtype=FP16).requires_grad_()
    check(target, q, k, target.randn(*v.shape[:3], value_dim, dtype=FP16), bias)


@everywhere("dim", [(72,), (64,), (128,)])
def test_blocks_of_dq_that_no_key_tile_reaches_are_zeros(target, dim):
    """Their sums are never written. The first 130 queries see nothing."""
    check(target, *target.inputs(1, 400, 270, 1, dim, FP16), BANDS["bottom-right"])


@everywhere("dim", [(64,), (192,), (128,), (256,)], emulated=2)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_the_gradients_of_keys_that_no_query_sees_are_zeros(target, dim, packed):
    """They lie before a window or in a sequence without queries, and fill whole tiles."""
    documents = masks.BlockDiagonalMask.from_seqlens([20, 0, 20], [300, 200, 100])
    window = masks.LowerTriangularFromBottomRightLocalAttentionMask(20)
    mask = documents.make_local_attention_from_bottomright(20) if packed else window
    *_, dk, dv = check(target, *target.inputs(1, 40, 600, 2, dim, kv_heads=1), mask)
    hidden = slice(300, 500) if packed else slice(0, 540)
    assert not dk[:, hidden].any() and not dv[:, hidden].any()
