"""Decoding, paged prefill, merging and quantised inputs."""

import pytest
import torch

import fusedops
from fusedops import fmha
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, FP32, assert_close_to_plain, check, dense_bias, plain_attention
from tests.support.checks import FP8, check_forward, check_fp8, check_fp8_scales, check_negative_fp8_scales
from tests.support.masks import BANDS, Padded, paged
from tests.support.modifiers import extras, ours


@ours
@pytest.mark.parametrize(
    "tokens, heads, kv_heads, dim",
    [(1, 8, 2, 128), (1, 3, 3, 40), (4, 6, 1, 64), (8, 8, 1, 128), (16, 8, 1, 256), (16, 24, 2, 64), (1, 300, 300, 64)],
)
def test_ragged_decoding(target, tokens, heads, kv_heads, dim):
    if kv_heads > 100 and target.device == "cpu":
        pytest.skip("more heads than a GPU has room for blocks: needs a GPU")
    lengths = [1500, 16, 0, 700, 65, 1023]
    mask = Padded.from_seqlens([tokens, tokens, 1, max(tokens - 1, 1), 0, tokens], 1536, lengths)
    q, k, v = target.inputs(1, int(mask.q_seqinfo.seqstart[-1]), 6 * 1536, heads, dim, kv_heads=kv_heads)
    check_forward(target, q, k, v, mask)


@ours
@pytest.mark.parametrize("band", ["full", "causal", "bottom-right", "window"])
def test_dense_decoding(target, band):
    q, k, v = target.inputs(1 if target.interpreted else 70, 3, 600, 2, 64, kv_heads=1)
    check(target, q, k, v, BANDS[band], backward=False, **extras(target, 2))


@ours
def test_one_long_sequence(target):
    check(target, *target.inputs(1, 1, 40000, 8, 128, kv_heads=1), backward=False)


@ours
@pytest.mark.parametrize("page", [16, 48, 256, 5])
@pytest.mark.parametrize("q_lengths", [[1, 1, 1], [3, 16, 2], [200, 17, 300]], ids=str)
@pytest.mark.parametrize("starts", [None, [21, 0, 400]], ids=["whole", "gappy"])
def test_pages(target, page, q_lengths, starts):
    mask, rows = paged(q_lengths, [333, 17, 1024], page, target.device, starts)
    check_forward(target, *target.inputs(1, sum(q_lengths), rows, 4, 128, kv_heads=2), mask)


@ours
@pytest.mark.parametrize("kind", ["padded", "paged"])
def test_one_graph_serves_a_generation(target, kind):
    if target.device == "cpu":
        pytest.skip("needs an NVIDIA GPU")
    table = torch.randperm(3 * 64, dtype=torch.int32, device="cuda").view(3, 64)

    def build(lengths):
        if kind == "padded":
            return Padded.from_seqlens([1] * 3, 1024, lengths)
        return masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1] * 3, lengths, table, 16)

    mask, (q, k, v) = build([5, 1, 9]), target.inputs(1, 3, 3 * 1024, 8, 128, kv_heads=2)
    with fusedops.backend(target.backend):
        fusedops.memory_efficient_attention(q, k, v, mask)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = fusedops.memory_efficient_attention(q, k, v, mask)
    for lengths in ([6, 2, 10], [1024, 0, 333], [64, 65, 1]):
        mask.k_seqinfo.seqlen.copy_(torch.tensor(lengths))
        graph.replay()
        bias = dense_bias(build(lengths), q, k)
        exact, plain = (plain_attention(*(x.to(dtype) for x in (q, k, v)), bias)[0] for dtype in (torch.float64, BF16))
        assert_close_to_plain("out", out, exact, plain, 2)


@pytest.mark.parametrize("stacked", [False, True])
def test_the_merge_kernel(place, stacked):
    outs, lses = torch.randn(11, 2, 5, 3, 2, 24, device=place), torch.randn(11, 2, 3, 2, 5, device=place) * 30
    lses[:, 0, 0, 0, 0] = lses[3, 1] = -torch.inf
    chunks = (outs, lses) if stacked else ([outs[0].half(), *outs[1:3]], list(lses[:3].mT.contiguous().mT))
    with fusedops.backend("torch"):
        expected = fusedops.merge_attentions(*chunks, output_dtype=FP32)
    torch.testing.assert_close(fusedops.merge_attentions(*chunks, output_dtype=FP32), expected)
    assert fusedops.merge_attentions(*chunks, write_lse=False)[1] is None


def coefficient_words(*shape, device):
    pairs = torch.stack([torch.rand(shape, device=device) / 4 + 0.05, torch.randn(shape, device=device) - 1], -1).half()
    return pairs.view(torch.int32)[..., 0], pairs[..., :1].float(), pairs[..., 1:].float()


@ours
@pytest.mark.parametrize("groups", [1, 4, "fp8"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_quantised_caches(target, groups, tokens):
    q, mask, shape = (
        target.randn(1, 2 * tokens, 2, 2, 64, dtype=FP16),
        Padded.from_seqlens([tokens] * 2, 160, [150, 33]),
        (1, 320, 2, 1),
    )
    words, real, coefficients = [], [], []
    for _ in "kv":
        packed, scale, shift = coefficient_words(*shape, 1 if groups == "fp8" else groups, device=q.device)
        if groups == "fp8":
            codes = (torch.randn(*shape, 64, device=q.device) * 4).to(FP8)
            words.append(codes.view(torch.int32)), coefficients.append(packed[..., 0].expand(1, 320, 2, 2))
        else:
            codes = torch.randint(16, (*shape, 64), device=q.device)
            octets = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
            words.append(torch.cat([packed, octets.view(torch.int32)], -1))
        real.append((codes.float().view(*scale.shape[:-1], -1) * scale + shift).flatten(-2).half())
    k, v, *real = (x.expand(1, 320, 2, 2, -1) for x in (*words, *real))
    with fusedops.backend(target.backend):
        if coefficients:
            inputs = fmha.triton_splitk.InputsFp8(
                q, k, v, mask, k_fp8_scale_shift=coefficients[0], v_fp8_scale_shift=coefficients[1]
            )
            out = fmha.triton_splitk.FwOp.apply(inputs, False)[0]
        else:
            out = fusedops.memory_efficient_attention(q, k, v, mask)
    bias = dense_bias(mask, q, k)
    exact, plain = (plain_attention(*(x.to(dtype) for x in (q, *real)), bias)[0] for dtype in (torch.float64, FP16))
    assert_close_to_plain("out", out, exact, plain, 2)


@ours
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("band", ["full", "bottom-right", "window"])
def test_fp8(target, dim, band):
    q, k, v = target.inputs(2, 333, 700, 4, dim, FP32, kv_heads=2)
    k[:, 500] *= 60  # far enough above the first tile to make the kernel compute a tile again
    plain = [x.to(FP8) for x in (q, k, v)]
    check_fp8(target, plain, plain, BANDS[band])
    scaled = fusedops.quantize_fp8(q.bfloat16(), k.bfloat16(), v.bfloat16())
    check_fp8(target, scaled, [x.dequant_func(x.float(), x.scale) for x in scaled], BANDS[band])


@ours
def test_fp8_with_a_scale_for_each_sequence_and_key_head(target):
    check_fp8_scales(target)


@ours
@pytest.mark.parametrize("dim", [64, 256])
def test_fp8_with_negative_scales(target, dim):
    check_negative_fp8_scales(target, dim)


def test_a_scalar_scale_survives_three_dimensions():
    x = torch.randn(2, 9, 16).to(FP8)
    scaled = fmha.common.pack_fp8_tensorwise_per_head(x, 0.5, FP32)
    torch.testing.assert_close(scaled.dequantize(), x.float() / 2)
    out, exact = (fusedops.memory_efficient_attention(y, y, y) for y in (scaled, x.double() / 2))
    assert torch.equal(out, exact.bfloat16())


@pytest.mark.parametrize("dim", [64, 256])
def test_rotation_keeps_scores_and_tames_outliers(device, dim):
    q, k, v = torch.randn(3, 2, 300, 2, dim, device=device).bfloat16()
    q[..., 3] *= 8
    k[..., 3] = k[..., 3] + 30

    def error(rotate):
        scaled = fusedops.quantize_fp8(q, k, v, rotate=rotate)
        assert (scaled[2].dequantize() - v).norm() < 0.04 * v.norm()
        scores = [
            torch.einsum("bihd,bjhd->bhij", a.float(), b.float())
            for a, b in ([x.dequantize() for x in scaled[:2]], (q, k))
        ]
        return (scores[0] - scores[1]).norm() / scores[1].norm()

    assert error(True) < 0.6 * error(False) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("dim, length", [(16, 70), (64, 2100), (128, 2100), (256, 2100), (256, 9000)])
def test_the_quantising_kernel_agrees_with_plain_operations(dim, length):
    inputs = (torch.randn(3, 2, length, 8, dim, device="cuda") * torch.rand(length, 8, 1, device="cuda")).bfloat16()
    with fusedops.backend("torch"):
        expected = fusedops.quantize_fp8(*inputs)
    for got, want in zip(fusedops.quantize_fp8(*inputs), expected, strict=True):
        torch.testing.assert_close(got.scale, want.scale, atol=0, rtol=1e-5)
        codes = [x.unpack()[0].float() for x in (got, want)]
        torch.testing.assert_close(*codes, atol=2**-9, rtol=2**-3)  # one step, at a tie
        assert torch.ne(*codes).float().mean() < 0.01


def test_bad_quantised_inputs():
    q, words = torch.ones(1, 2, 2, 64).half(), torch.ones(1, 4, 2, 11, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"int4 codes.*\[9, 10, 12, 16\]"):
        fusedops.memory_efficient_attention(q, words, words)
    scaled = fmha.common.pack_fp8_tensorwise_per_head(q.to(FP8), torch.ones(1, 3), FP16)
    with pytest.raises(ValueError, match="the scale of query must be"):
        fusedops.memory_efficient_attention(scaled, scaled, scaled)
    with pytest.raises(ValueError, match="rotate needs"):
        fusedops.quantize_fp8(q[..., :40], q[..., :40], q)
